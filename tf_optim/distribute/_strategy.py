"""TensorFlow's strategy for several workers, with the answers that Keras 3 needs from it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_optim._base import compat, front_ends, replicas
from tf_optim._base.compat import Keras3Caller
from tf_optim.distribute import _inputs, _shares


class MultiWorkerMirroredStrategy(tf.distribute.MultiWorkerMirroredStrategy, replicas.Unanimous):
    """The stock strategy, under which Keras 3's `fit`, `evaluate` and `predict` equal one device.

    It takes the stock arguments, and works with any optimizer. Create it before any other use of
    TensorFlow. Custom loops and tf_keras behave as under the stock class, except that `reduce` also
    takes nests, and scalars along axis 0.
    """

    _whole_logs: Sequence[Any] = ()  # of the latest step, which need no more reducing

    @property
    def num_replicas_in_sync(self) -> Any:
        """The number of replicas over which gradients are summed."""
        return _shares.for_keras_loss() or super().num_replicas_in_sync

    def experimental_distribute_dataset(
        self, dataset: tf.data.Dataset, options: tf.distribute.InputOptions | None = None
    ) -> Any:
        """Divides each of the dataset's batches among the replicas."""
        distributed = super().experimental_distribute_dataset(dataset, options)
        if compat.keras3_caller() is not Keras3Caller.INPUT:
            return distributed
        if tuple(map(int, keras.__version__.split(".")[:2])) < (3, 8):
            raise RuntimeError(
                f"Keras {keras.__version__} does not scale the loss for a strategy, so its `fit` "
                "on several workers would not equal one device. Install Keras 3.8 or later."
            )
        steps = compat.keras3_steps_per_execution()
        return _inputs.Input(distributed, dataset.element_spec, self.num_replicas_in_sync, steps)

    def run(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        options: tf.distribute.RunOptions | None = None,
    ) -> Any:
        """Calls `fn` on each replica. A Keras 3 model's step counts by its share of the batch."""
        model = _model_of(fn)
        if model is None or len(args) != 1 or kwargs or self.num_replicas_in_sync == 1:
            return super().run(fn, args, kwargs, options)
        logs = super().run(_shares.weighted(fn, model), args, kwargs, options)
        if compat.keras3_caller() is not Keras3Caller.STEP or not isinstance(logs, dict):
            return logs
        # The mean of the replicas' results is not the result of all their samples.
        with self.scope():
            whole = model.get_metrics_result()
        if whole.keys() != logs.keys():
            return logs
        self._whole_logs = tf.nest.flatten(whole)
        return whole

    def reduce(self, reduce_op: Any, value: Any, axis: Any) -> Any:
        """Reduces each part of `value` over the replicas, and along `axis` if it has any."""
        caller = compat.keras3_caller()
        if caller is Keras3Caller.BUILD:  # which wants only dtypes and shapes
            first = self.experimental_local_results(value)[0]
            return tf.nest.map_structure(_inputs.to_build_from, first)
        if caller is Keras3Caller.LOGS:
            if any(value is whole for whole in self._whole_logs):
                return value
            axis = None  # a log has no batch axis
        return tf.nest.map_structure(lambda part: self._reduced(reduce_op, part, axis), value)

    def _reduced(self, reduce_op: Any, value: Any, axis: Any) -> Any:
        first = self.experimental_local_results(value)[0]
        if axis == 0 and tf.is_tensor(first) and first.shape.rank == 0:
            axis = None
        return super().reduce(reduce_op, value, axis)

    def experimental_local_results(self, value: Any) -> tuple[Any, ...]:
        """The parts of `value` that belong to this worker's replicas."""
        if compat.keras3_caller() is Keras3Caller.LOSS_SCALER:
            # It goes by the first part alone. A worker that skipped a step by itself would leave
            # the others waiting for its gradients.
            overflows = super().run(_as_overflow, (value,))
            return (tf.equal(super().reduce("SUM", overflows, None), 0),)
        return super().experimental_local_results(value)


@tf.autograph.experimental.do_not_convert
def _as_overflow(finite: tf.Tensor) -> tf.Tensor:
    return 1 - tf.cast(finite, tf.float32)


def _model_of(function: Any) -> Any:
    """The Keras 3 model whose training or test step this is, if it is one."""
    model: Any = getattr(function, "__self__", None)
    is_model = front_ends.has_keras3() and isinstance(model, keras.Model)
    return model if is_model and function in (model.train_step, model.test_step) else None
