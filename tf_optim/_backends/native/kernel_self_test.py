"""Small calls that reach the same GPU kernels as real ones, and their comparison with the CPU's.

They use the ops alone, so that they need no Keras. Call them eagerly.
"""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_optim._backends.call import ACCUMULATE, SQUARES, UPDATE, Settings
from tf_optim._backends.native import backend, fuse_scalar_ops, library, xla_call
from tf_optim._state.spec import AVERAGE, WEIGHT, ArraySpec, StateSpec

CPU = "/CPU:0"
# With these a variable has several chunks, and both whole and partial tiles.
_ROWS, _COLUMNS, _LENGTH = 70, 260, 16644
_SETTINGS = Settings(
    gradient_scale=0.5,
    clip_value=1.0,
    clip_scale=0.9,
    learning_rate=0.1,
    weight_decay=0.1,
    average_weight=0.25,
)
_COEFFICIENT = 0.25  # the two devices need only agree, so any will do
_TOLERANCE = 1e-5  # of an array's largest element


def _small(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Beyond its rank, all that a shape does to the choice of kernel is through its 1s."""
    lengths = [_ROWS, *[2] * (len(shape) - 2), _COLUMNS] if len(shape) > 1 else [_LENGTH]
    return tuple(1 if real == 1 else small for real, small in zip(shape, lengths, strict=False))


def _on(device: str, compiled: bool, function: Callable[[], Any]) -> Any:
    with tf.device(device):
        if compiled:  # a concrete function does not count towards TensorFlow's warning of retracing
            function = tf.function(
                function, jit_compile=True, autograph=False
            ).get_concrete_function()
        return tf.nest.map_structure(np.asarray, function())


def _agree(actual: np.ndarray, expected: np.ndarray, rounded: bool) -> bool:
    """Sums differ in their last bits. In a narrow format, a few elements then round apart."""
    a, b = actual.astype(np.float64), expected.astype(np.float64)
    largest = np.max(np.abs(b), initial=0, where=np.isfinite(b))
    is_code = np.issubdtype(expected.dtype, np.integer)
    close = np.isclose(a, b, 0, 0 if is_code else _TOLERANCE * largest, equal_nan=True)
    near = np.isclose(a, b, 0, 1 if is_code else largest / 128, equal_nan=True)
    return bool(close.all() or (rounded and near.all() and close.mean() >= 0.99))


class KernelTest(NamedTuple):
    """One variable of a step. Equal ones use the same kernels."""

    plan: str
    state: tuple[tuple[str, ArraySpec], ...]
    gradient: tf.DType | None  # None if it is missing
    sparse: bool
    gate_shape: tuple[int, ...] | None
    coefficient_count: int
    accumulates: bool
    masked: bool

    @classmethod
    def like(
        cls, spec: StateSpec, gradient: tf.DType | None, sparse: bool, averaged: bool, masked: bool
    ) -> "KernelTest":
        small = dataclasses.replace(spec, shape=_small(spec.shape))
        header = "v2 variables=1 optional" + " accumulate" * small.accumulates
        line = backend.plan_line(small, 0, averaged, sparse, masked)
        state = [(name, small.arrays[name]) for name in small.rule_arrays + (AVERAGE,) * averaged]
        packed_gate = small.shape[:1] if small.packed_gate else None
        return cls(
            f"{header}\n{line}",
            ((WEIGHT, ArraySpec(small.shape, small.dtype)), *state),
            gradient,
            sparse,
            small.geometry.gate_shape if small.gate_block else packed_gate,
            len(small.kernel.coefficients),
            small.accumulates,
            masked,
        )

    def fresh_state(self) -> list[np.ndarray]:
        state = [np.zeros(array.shape, array.dtype.as_numpy_dtype) for _, array in self.state]
        state[0][...] = np.random.default_rng(0).normal(size=state[0].shape)
        return state

    def inputs(self, step: int) -> list[np.ndarray]:
        random, shape = np.random.default_rng(step), self.state[0][1].shape
        gates = [random.random(self.gate_shape) < 0.7] if self.gate_shape else []
        gates = [gate.astype(np.float32) for gate in gates]
        if self.masked:
            gates.append((random.random(shape[0]) < 0.7).astype(np.uint8))
        if self.gradient is None:
            return [np.zeros(0, np.float32), *gates]
        ids = np.append(random.integers(shape[0], size=40), [0] * 20) if self.sparse else None
        values = np.array(random.normal(size=shape if ids is None else (len(ids), *shape[1:])))
        if ids is None:
            values.flat[: values.size // 8] = 0  # for the rows that may be skipped
            return [values.astype(self.gradient.as_numpy_dtype), *gates]
        order = np.argsort(ids, kind="stable")
        return [values.astype(self.gradient.as_numpy_dtype), ids[order], order, *gates]

    def settings(self, action: float, step: int) -> list[np.ndarray]:
        common = _SETTINGS._replace(action=action, step=step)
        return [
            np.array(x, np.float64) for x in (*common, *[_COEFFICIENT] * self.coefficient_count)
        ]

    def update(self, start: list[np.ndarray], step: int, device: str, compiled: bool) -> list[Any]:
        """The state after one update, and then the sums of the two ops."""
        with tf.device(device):
            state = [tf.Variable(value) for value in start]

        def call(phase: str, action: float) -> tf.Tensor:
            inputs, settings = self.inputs(step), self.settings(action, step)
            inputs, settings = ([tf.constant(x) for x in xs] for xs in (inputs, settings))
            if compiled:
                return xla_call.run(phase, state, inputs, settings, self.plan, 1)
            op = getattr(library.load().ops, f"tf_optim_{phase}")
            handles = [variable.handle for variable in state]
            return op(state=handles, inputs=inputs, settings=settings, plan=self.plan)

        def calls() -> list[tf.Tensor]:
            if self.accumulates:
                call("apply", ACCUMULATE)
            return [call("measure", UPDATE), call("apply", UPDATE)]

        measured, applied = _on(device, compiled, calls)
        return [
            *(np.asarray(variable.numpy()) for variable in state),
            measured,
            applied[:, SQUARES],
        ]

    def fault(self, device: str, compiled: bool) -> str | None:
        """How the kernels on `device` differ from the CPU's, if they do."""
        start = self.update(self.fresh_state(), 1, CPU, False)[: len(self.state)]
        results = self.update(start, 2, device, compiled), self.update(start, 2, CPU, False)
        rounded = any(array.dtype != tf.float32 for _, array in self.state)
        names = [name for name, _ in self.state] + ["sums"] * 2
        for name, actual, expected in zip(names, *results, strict=True):
            if not _agree(actual, expected, rounded):
                return f"'{name}' differs from the CPU's under `{self.plan.splitlines()[1]}`"
        return None


def rounding_fault(device: str, compiled: bool) -> str | None:
    """The same for the one kernel of TfOptimQuantize, which XLA never runs."""
    values = np.random.default_rng(0).normal(size=_LENGTH)

    def calls() -> list[tf.Tensor]:
        quantize, number = library.load().ops.tf_optim_quantize, tf.constant(2, tf.int64)
        return [
            quantize(tf.constant(values, dtype), number, number, 3, 2, True, stochastic, 7)
            for dtype, stochastic in itertools.product((tf.float32, tf.bfloat16), (False, True))
        ]

    pairs = zip(_on(device, False, calls), _on(CPU, False, calls), strict=True)
    same = all(actual.tobytes() == expected.tobytes() for actual, expected in pairs)
    return None if same else "rounding to a simulated format differs from the CPU's"


def scalars_fault(device: str, compiled: bool) -> str | None:
    """The same for the kernel of TfOptimScalars, against the stock ops that it stands in for."""
    x, y = np.random.default_rng(0).uniform(0.5, 2, (2, 300))

    def results(x: tf.Tensor, y: tf.Tensor) -> list[tf.Tensor]:
        ops, whole, narrow = tf.raw_ops, tf.cast(x * 9, tf.int64), tf.cast(x, tf.float32)
        unary = "Sqrt Exp Log Cos Sinh Asinh Floor Abs IsFinite"
        binary = "AddV2 Sub Mul RealDiv FloorMod Pow Minimum Maximum Less LessEqual Equal NotEqual"
        values = [getattr(ops, name)(x=x) for name in unary.split()]
        values += [getattr(ops, name)(x=x, y=y) for name in binary.split()]
        values += [tf.reduce_sum(x), tf.reduce_min(x), tf.reduce_max(whole), narrow * 3]
        values += [tf.where(x < y, whole * whole, whole + 1), tf.cast(whole >= 9, tf.float64)]
        for _ in range(40):  # more than one launch holds
            y = y[::-1] * 0.5 + x
        return [*values, y]

    with tf.device(CPU):
        expected = results(tf.constant(x), tf.constant(y))

    @tf.function(autograph=False)
    def run(x: tf.Tensor, y: tf.Tensor) -> list[tf.Tensor]:
        with tf.device(device):
            return fuse_scalar_ops.fuse(results(x, y))

    with tf.device(device):
        pairs = zip(run(tf.constant(x), tf.constant(y)), expected, strict=True)
        same = all(np.allclose(actual, wanted, 1e-12, 1e-12) for actual, wanted in pairs)
    return None if same else "the arithmetic of a step's scalars differs from the CPU's"
