"""Prunes an ordinary model during `fit`."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_optim._base import checks, compat
from tf_optim._config import grouping
from tf_optim._keras.callbacks.base import OptimizerCallback
from tf_optim._sparsity import functions
from tf_optim._sparsity.blocks import Blocks, read
from tf_optim._state.spec import AVERAGE
from tf_optim._state.state import ITERATIONS
from tf_optim._state.variable import VariableState

DOC = """Closes the weakest blocks of each gated variable, and sets them to zero.

They are zeroed in the EMA of the weights too, and the optimizer leaves closed blocks alone, so the
model is sparse as it stands. A closed block never opens again. All counts are the optimizer's
`iterations`. The callback has no state of its own, so a run resumes from a checkpoint exactly.
Each epoch's logs get "sparsity", the share of the blocks that is closed.

Args:
    sparsity: The share of each variable's blocks to close. A number is reached at `end`, along
        `sparsity * (1 - (1 - progress)**3)`. A function or a Keras schedule is given the count.
    begin: The count of the first pruning.
    end: The count of the last one. Without it a number applies at `begin` all at once, and a
        function is followed for ever.
    frequency: Updates from one pruning to the next.
    norm: Ranks blocks by their largest magnitude ("max") or by "l2", which is lower for the
        smaller blocks at a ragged edge.
    match: As for `Group`. Limits pruning to these among the gated variables.
    optimizer: The one with the gates, if it is not `model.optimizer`.

Examples:
    >>> gated = tf_optim.Group("hidden/kernel", gate_block=(4, 4))
    >>> model.compile(tf_optim.AdamW(groups=[gated]), "mse")
    >>> pruning = tf_optim.sparsity.Pruning(0.75, end=2, frequency=1)
    >>> model.fit(x, y, callbacks=[pruning], verbose=0).history["sparsity"]
    [0.75]

References:
    - Zhu and Gupta 2017, To Prune, or Not to Prune, for the cubic schedule. arXiv:1710.01878
"""


class Pruning(OptimizerCallback):
    def __init__(
        self,
        sparsity: float | Callable[[int], Any],
        *,
        begin: int = 0,
        end: int | None = None,
        frequency: int = 100,
        norm: str = "max",
        match: Any = None,
        optimizer: Any = None,
    ) -> None:
        super().__init__(optimizer)
        compat.accept_tensor_logs(self)
        self._sparsity = sparsity if callable(sparsity) else _check_share(sparsity)
        self._begin = checks.integer("begin", begin, at_least=0)
        self._end = None if end is None else checks.integer("end", end, at_least=self._begin)
        if end is None and not callable(sparsity):
            self._end = self._begin
        self._frequency = checks.integer("frequency", frequency, at_least=1)
        self._norm = functions.check_norm(norm)
        self._match = None if match is None else grouping.Match(match)
        self._gated: list[VariableState] = []
        self._done: int | None = None  # only saves work: repeating a pruning changes nothing

    def on_train_begin(self, logs: Any = None) -> None:
        self._gated, self._done = [], None

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        # A checkpoint may have been written just before a pruning. Catching up waits until here,
        # because another callback may restore that checkpoint in its `on_train_begin`.
        if not self._gated and self.model.built:
            self._build()
            if self._optimizer._is_built:
                self._catch_up()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._catch_up()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if logs is not None and self._gated:
            closed = tf.concat(
                [tf.reshape(tf.equal(read(v.gate), 0), [-1]) for v in self._gated], 0
            )
            logs["sparsity"] = float(closed.numpy().mean())

    def _catch_up(self) -> None:
        self._gated = self._gated or self._select()
        due = self._latest_pruning(self._optimizer._get_state().count(ITERATIONS))
        if due is not None and due != self._done:
            sparsity = self._sparsity_at(due)
            for var_state in self._gated:
                _close_weakest(var_state, sparsity, self._norm)
            self._done = due

    def _select(self) -> list[VariableState]:
        state = self._optimizer._get_state()
        var_states = state.var_states
        if self._match is not None:
            chosen = sorted(self._match.selects(state.candidates))
            var_states = [var_states[index] for index in chosen]
        var_states = [var_state for var_state in var_states if var_state.gate is not None]
        if not var_states:
            among = "" if self._match is None else f" that matches '{self._match}'"
            raise ValueError(
                f"Nothing to prune: no variable{among} has a gate. Give the optimizer a "
                "`Group(..., gate_block=...)`, or `gated=True` for `BlockSparseDense` layers."
            )
        return var_states

    def _latest_pruning(self, updates: int) -> int | None:
        """`steps_per_execution` steps over counts, and micro-steps repeat them."""
        if updates < self._begin:
            return None
        if self._end is not None and updates >= self._end:
            return self._end
        return updates - (updates - self._begin) % self._frequency

    def _sparsity_at(self, updates: int) -> float:
        if callable(self._sparsity):
            return _check_share(float(self._sparsity(updates)))
        if self._end is None or updates == self._end:
            return self._sparsity
        return self._sparsity * (1 - ((self._end - updates) / (self._end - self._begin)) ** 3)


def _check_share(sparsity: Any) -> float:
    return checks.number("sparsity", sparsity, at_least=0, at_most=1)


def _close_weakest(var_state: VariableState, sparsity: float, norm: str) -> None:
    block, gate = var_state.spec.gate_block, read(var_state.gate)
    norms = functions.block_norms(var_state.weight, norm, block=block)
    was_open = tf.not_equal(gate, 0)
    ranked = tf.where(was_open, norms, -tf.ones_like(norms))
    stays_open = was_open & functions.strongest(ranked, tf.constant(sparsity, tf.float64))
    kept = Blocks(var_state.weight, block).spread(stays_open)
    for variable in (var_state.weight, var_state.arrays.get(AVERAGE)):
        if variable is not None:
            _zero_outside(variable, kept)
    _zero_outside(var_state.gate, stays_open)


def _zero_outside(variable: tf.Variable, kept: tf.Tensor) -> None:
    values = read(variable)
    variable.assign(tf.where(kept, values, tf.zeros_like(values)))
