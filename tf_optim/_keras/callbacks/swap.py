"""Puts the averaged weights in the model whenever it is scored."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_optim._base import checks, replicas, views
from tf_optim._keras import batch_norm
from tf_optim._keras.callbacks.base import Logs, OptimizerCallback
from tf_optim._state.state import ITERATIONS
from tf_optim._state.variable import VariableState
from tf_optim._step import averaging


class _SwappedStatistics:
    """The batch statistics of the average, and meanwhile those of training."""

    def __init__(self, data: Any, batch_size: int | None, steps: int | None) -> None:
        if data is None and (batch_size, steps) != (None, None):
            raise ValueError("`bn_batch_size` and `bn_steps` need `bn_data`.")
        if isinstance(data, Iterator) and steps is None:
            raise ValueError("`bn_data` is read many times, so a generator needs `bn_steps`.")
        self._arguments = data, batch_size, steps
        self._source: batch_norm.Statistics | None = None
        self._layers: list[Any] = []  # which `_source` was traced for
        self._swapped: list[tuple[tf.Variable, tf.Tensor, tf.Tensor]] = []  # old and new values

    def check(self, model: Any) -> None:
        """Bad data should fail before the first epoch, and not after it."""
        if self._arguments[0] is not None and model.built:
            self._source_for(model)

    def _source_for(self, model: Any) -> batch_norm.Statistics:
        layers = [model, *batch_norm.norms_of(model)]
        if self._source is None or layers != self._layers:
            self._source, self._layers = batch_norm.Statistics(model, *self._arguments), layers
        return self._source

    def refresh(self, model: Any, is_new: bool) -> None:
        """`is_new` says whether the average has only just entered the model."""
        if self._swapped and not is_new:
            return
        if self._arguments[0] is None:
            if batch_norm.norms_of(model):
                warnings.warn(
                    "The model has BatchNormalization, whose statistics suit the training weights "
                    "and can make their average score far worse. Give some training inputs to "
                    "`SwapEMAWeights(bn_data=...)`.",
                    stacklevel=2,
                )
            return
        source = self._source_for(model)
        copies = replicas.copies_of(source.variables)
        old = list(map(views.stored_value, copies))
        source.update()
        self._swapped = list(zip(copies, old, map(views.stored_value, copies), strict=True))

    def _are_in_place(self) -> bool:
        return all(np.array_equal(views.stored_value(v), new) for v, _, new in self._swapped)

    def give_back(self) -> None:
        """Statistics that were loaded or trained meanwhile stay."""
        for variable, old, _ in self._swapped if self._are_in_place() else ():
            variable.assign(old, read_value=False)
        self._swapped = []


class SwapEMAWeights(OptimizerCallback):
    """Validates, evaluates and predicts with the averaged weights, such as their EMA.

    The optimizer needs `use_ema=True`, or is schedule-free or a wrapper from `addons`.

    In `fit`, the model holds the average from validation until training goes on, and at the end. So
    the weights that were scored are those that `ModelCheckpoint` saves and `EarlyStopping` keeps,
    in any order of callbacks. The optimizer keeps the training weights meanwhile and saves them,
    so that such a file resumes exactly. Frozen layers stay as they are.

    Args:
        swap_on_epoch: Also puts the average in the model after an epoch without validation, for
            the callbacks that are listed after this one.
        optimizer: The one with the average, if it is not `model.optimizer`.
        bn_data: Inputs for `update_bn`, which then gives BatchNormalization layers the statistics
            of the average whenever that is put in the model. Those of training come back with
            the training weights. A few dozen batches are enough.
        bn_batch_size: The `batch_size` of `update_bn`.
        bn_steps: Its `steps`.
        bn_model: Its `model`, if that is only a part of the one that trains, as a GAN's generator.

    Examples:
        >>> model.compile(tf_optim.AdamW(use_ema=True), "mse")
        >>> swap = tf_optim.callbacks.SwapEMAWeights()
        >>> history = model.fit(x, y, validation_split=0.25, callbacks=[swap], verbose=0)
    """

    def __init__(
        self,
        swap_on_epoch: bool = False,
        *,
        optimizer: Any = None,
        bn_data: Any = None,
        bn_batch_size: int | None = None,
        bn_steps: int | None = None,
        bn_model: Any = None,
    ) -> None:
        super().__init__(optimizer)
        self.swap_on_epoch = checks.flag("swap_on_epoch", swap_on_epoch)
        self._statistics = _SwappedStatistics(bn_data, bn_batch_size, bn_steps)
        self._bn_model = bn_model
        self._in_fit = False
        self._entered: list[VariableState] = []
        self._at_epoch_end: dict[VariableState, Any] = {}  # the weights, sharing their memory
        self._updates_at_epoch_end = 0

    def _trainable(self) -> list[VariableState]:
        optimizer = self._optimizer
        if optimizer._restore.pending and self.model.built:
            self._build()
        state = optimizer._get_state()
        return state.known(self.model.trainable_variables) if self.model.built else state.var_states

    def _enter(self, var_states: list[VariableState]) -> list[VariableState]:
        variables = [var_state.source for var_state in var_states]
        entered = self._optimizer._enter_eval_mode(variables, "SwapEMAWeights")
        state = self._optimizer._get_state()
        # `fit` may have put the average in the model before it tells the callbacks of its end.
        if entered or (
            self._in_fit and any(averaging.holds_average(state, v) for v in state.var_states)
        ):
            self._statistics.refresh(self._bn_model or self.model, bool(entered))
        return entered

    def on_train_begin(self, logs: Logs = None) -> None:
        averaging.check_enabled(self._optimizer._resolver)
        self._statistics.check(self._bn_model or self.model)
        self._in_fit = True
        self._optimizer._store(_keeps_training_weights=True)

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._at_epoch_end = {}
        averaging.resume(self._optimizer._get_state(), self._trainable())
        self._statistics.give_back()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if self.swap_on_epoch:
            self._enter(self._trainable())
        self._at_epoch_end = {each: averaging.weights_of(each) for each in self._trainable()}
        self._updates_at_epoch_end = self._optimizer._get_state().count(ITERATIONS)

    def on_train_end(self, logs: Logs = None) -> None:
        before, self._at_epoch_end = self._at_epoch_end, {}
        var_states = self._trainable()
        if self._updates_at_epoch_end == self._optimizer._get_state().count(ITERATIONS):
            # Weights that an earlier callback has restored, as EarlyStopping does, are to stay.
            var_states = [v for v in var_states if v not in before or averaging.holds(v, before[v])]
        self._enter(var_states)
        self._in_fit = False
        self._optimizer._store(_keeps_training_weights=False)

    def on_test_begin(self, logs: Logs = None) -> None:
        self._entered = self._enter(self._trainable())

    def on_test_end(self, logs: Logs = None) -> None:
        if not self._in_fit and self._entered:
            averaging.leave_eval_mode(self._optimizer._get_state(), self._entered)
            self._statistics.give_back()

    on_predict_begin, on_predict_end = on_test_begin, on_test_end
