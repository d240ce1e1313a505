"""Puts the averaged weights in the model whenever it is scored."""

from typing import Any

from tf_optim._base import checks
from tf_optim._keras.callbacks.base import OptimizerCallback
from tf_optim._state.state import ITERATIONS
from tf_optim._state.variable import VariableState
from tf_optim._step import averaging

Logs = dict[str, Any] | None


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
    """

    def __init__(self, swap_on_epoch: bool = False, *, optimizer: Any = None) -> None:
        super().__init__(optimizer)
        self.swap_on_epoch = checks.flag("swap_on_epoch", swap_on_epoch)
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
        return self._optimizer._enter_eval_mode(variables, "SwapEMAWeights")

    def on_train_begin(self, logs: Logs = None) -> None:
        averaging.check_enabled(self._optimizer._resolver)
        self._in_fit = True
        self._optimizer._store(_keeps_training_weights=True)

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._at_epoch_end = {}
        averaging.resume(self._optimizer._get_state(), self._trainable())

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if self.swap_on_epoch:
            self._enter(self._trainable())
        self._at_epoch_end = {each: averaging.weights_of(each) for each in self._trainable()}
        self._updates_at_epoch_end = self._optimizer._get_state().count(ITERATIONS)

    def on_train_end(self, logs: Logs = None) -> None:
        before, self._at_epoch_end, self._in_fit = self._at_epoch_end, {}, False
        var_states = self._trainable()
        if self._updates_at_epoch_end == self._optimizer._get_state().count(ITERATIONS):
            # Weights that an earlier callback has restored, as EarlyStopping does, are to stay.
            var_states = [v for v in var_states if v not in before or averaging.holds(v, before[v])]
        self._enter(var_states)
        self._optimizer._store(_keeps_training_weights=False)

    def on_test_begin(self, logs: Logs = None) -> None:
        self._entered = self._enter(self._trainable())

    def on_test_end(self, logs: Logs = None) -> None:
        if not self._in_fit:
            averaging.leave_eval_mode(self._optimizer._get_state(), self._entered)

    on_predict_begin, on_predict_end = on_test_begin, on_test_end
