"""Shows the optimizer's state in the logs of `fit`, and in TensorBoard."""

import os
import warnings
from typing import Any

import tensorflow as tf

from tf_optim._base import checks, compat
from tf_optim._keras import loss_scale
from tf_optim._keras.callbacks.base import Logs, OptimizerCallback
from tf_optim._state.state import ITERATIONS, SKIPPED_STEPS
from tf_optim._step import report
from tf_optim._step.inputs import StepInputs

_PREFIXES = "tf_optim_logger_prefixes"


class OptimizerLogger(OptimizerCallback):
    """Adds the optimizer's state to the logs of `fit` after each epoch, and warns of its skips.

    List it before `TensorBoard` and `CSVLogger`, which only see what earlier callbacks add.

    | key | value |
    |---|---|
    | `grad_norm` | of the latest update, unscaled and before clipping |
    | `grad_norm_max` | the largest of the epoch's updates |
    | `grad_norm/<group>` | of a named group, in the latest update or skipped step |
    | `skipped_steps` | so far; the stock loss-scaling wrappers do not report those they skip |
    | `learning_rate` | for the next update, with any warm-up, before any group's setting |
    | `learning_rate/<group>` | the largest learning rate in that group, for the next update |
    | `loss_scale` | if the loss is scaled |
    | `tuned_rate`, `tuned_momentum` | under YellowFin |

    Args:
        optimizer: The one to show, if it is not `model.optimizer`.
        prefix: Goes before each key. The default is none, and "optimizer_2/" for a second logger.
        log_dir: Also writes the values to this folder during an epoch, for TensorBoard. Their step
            is the number of updates and skipped steps. The host then waits for each batch.
        update_freq: The steps from one such write to the next.

    Examples:
        >>> model.compile(tf_optim.AdamW(), "mse")
        >>> logger = tf_optim.callbacks.OptimizerLogger()
        >>> sorted(model.fit(x, y, callbacks=[logger], verbose=0).history)
        ['grad_norm', 'grad_norm_max', 'learning_rate', 'loss', 'skipped_steps']
    """

    def __init__(
        self,
        optimizer: Any = None,
        *,
        prefix: str | None = None,
        log_dir: str | os.PathLike[str] | None = None,
        update_freq: int = 1,
    ) -> None:
        super().__init__(optimizer)
        if not isinstance(prefix, str | None):
            raise ValueError(f"`prefix` must be text. Received: {prefix!r}")
        self._own_prefix, self._prefix = prefix, prefix or ""
        self._log_dir = None if log_dir is None else os.fsdecode(log_dir)
        self._update_freq = checks.integer("update_freq", update_freq, at_least=1)
        if log_dir is None and update_freq != 1:
            raise ValueError("`update_freq` needs a `log_dir` to write to.")
        if log_dir is not None:  # Keras waits for each batch of a callback that has this method
            compat.accept_tensor_logs(self)
            self.on_train_batch_end = self._write_step
        self._writer: Any = None
        self._skipped = self._written = 0

    def on_train_begin(self, logs: Logs = None) -> None:
        # Keras hands the same dict to each callback, and then drops it.
        earlier = ({} if logs is None else logs).setdefault(_PREFIXES, [])
        if self._own_prefix is None:
            self._prefix = f"optimizer_{len(earlier) + 1}/" if "" in earlier else ""
        if self._prefix in earlier:
            raise ValueError(f"Two OptimizerLoggers have the `prefix` {self._prefix!r}.")
        earlier.append(self._prefix)
        loss_scale.unwrapped(self._outer)
        if (
            self._log_dir is not None
            and self.model.distribute_strategy.extended.should_save_summary
        ):
            self._writer = tf.summary.create_file_writer(self._log_dir)

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._skipped, self._written = self._count(SKIPPED_STEPS), self._steps()
        stats = self._optimizer._get_state().stats
        if stats is not None:
            stats.forget_largest_norm()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        optimizer, skipped = self._optimizer, self._count(SKIPPED_STEPS) - self._skipped
        if skipped > 0:
            name = self._prefix.strip("/_ ") or "the optimizer"
            warnings.warn(f"In epoch {epoch + 1}, {name} skipped {skipped} steps.", stacklevel=2)
        if self._writer is not None:
            self._writer.flush()
        if logs is None:
            return
        # CSVLogger fixes its columns after the first epoch, even if every step in it was skipped.
        if not optimizer._is_built:
            self._build()
        stats = optimizer._get_state().stats
        largest = 0.0 if stats is None else stats.largest_norm
        logs.update(self._values() | {f"{self._prefix}grad_norm_max": largest})

    def on_train_end(self, logs: Logs = None) -> None:
        stats = self._optimizer._get_state().stats
        if stats is not None:
            stats.warn_of_skips()
        if self._writer is not None:
            self._writer.close()
            self._writer = None

    def _count(self, name: str) -> int:
        return self._optimizer._get_state().count(name)

    def _steps(self) -> int:
        return self._count(ITERATIONS) + self._count(SKIPPED_STEPS)

    def _values(self) -> dict[str, float]:
        optimizer = self._optimizer
        state, inputs = optimizer._get_state(), StepInputs(optimizer._hyperparameters())
        values = report.logs(state, optimizer._resolver, inputs)
        scale = loss_scale.current_scale(self._outer)
        if scale is not None:
            values["loss_scale"] = scale
        return {self._prefix + key: value for key, value in values.items()}

    def _write_step(self, batch: int, logs: Logs = None) -> None:
        if self._writer is None:
            return
        step = self._steps()
        if step // self._update_freq > self._written // self._update_freq:
            self._written, summary = step, tf.compat.v1.Summary()
            for key, value in self._values().items():
                summary.value.add(tag=key, simple_value=value)
            with self._writer.as_default(), tf.summary.record_if(True):
                tf.summary.experimental.write_raw_pb(summary.SerializeToString(), step)
