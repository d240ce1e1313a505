"""Drives an optimizer on plain variables, and compares it with the oracle or with another run."""

import contextlib
import dataclasses
import operator
import os
import pathlib
import re
import subprocess
import sys
import textwrap
import warnings

import numpy as np
import pytest
import tensorflow as tf

import tf_optim
from tests.oracle import Oracle, Rows
from tf_optim._backends.native import library
from tf_optim._base import front_ends
from tf_optim._state import storage

ROOT = pathlib.Path(__file__).parent.parent
TF_VERSION = tuple(map(int, tf.__version__.split(".")[:2]))
FRONT_ENDS = ["keras3", "keras2", "legacy"][0 if front_ends.has_keras3() else 1 :]
BACKENDS = ["native", "portable"]
FORMATS = ["float32", "bfloat16", "int8"]

needs_keras3 = pytest.mark.skipif(not front_ends.has_keras3(), reason="needs Keras 3")
needs_xla = pytest.mark.skipif(not library.load().has_xla, reason="needs the handler for XLA")

# Each 16-bit format's fraction bits and least exponent.
NARROW = {"float16": (10, -14), "bfloat16": (7, -126)}


def draw(seed, shapes, scale=1.0):
    """Normal float32 arrays, in a dict or a list as `shapes` is."""
    random = np.random.default_rng(seed)
    values = shapes.values() if isinstance(shapes, dict) else shapes
    arrays = [np.asarray(random.normal(0, scale, shape), np.float32) for shape in values]
    return dict(zip(shapes, arrays, strict=True)) if isinstance(shapes, dict) else arrays


def to_tensor(gradient):
    if isinstance(gradient, Rows):
        return tf.IndexedSlices(tf.constant(gradient.values), tf.constant(gradient.indices))
    return None if gradient is None else tf.constant(gradient)


def state_of(optimizer):
    variables = optimizer.variables
    return variables() if callable(variables) else variables


def bits(variables):
    """A snapshot that is equal to another only if every bit is."""
    return [np.asarray(variable.numpy()).tobytes() for variable in variables]


def changed(before, after):
    """The positions at which two snapshots differ, which read better than the bytes."""
    return [k for k, (old, new) in enumerate(zip(before, after, strict=True)) if old != new]


def as_float64(value):
    return np.asarray(value.numpy() if hasattr(value, "numpy") else value).astype(np.float64)


def along_rows(moment, shape):
    """A row-wise moment at its variable's shape, as the oracle keeps it."""
    moment = as_float64(moment)
    return np.broadcast_to(moment.reshape(moment.shape + (1,) * (len(shape) - moment.ndim)), shape)


def assert_close(actual, expected, tolerance=2e-5, slack=0.0, label=""):
    """Within `tolerance` of the array's largest element, plus `slack` for each element."""
    actual, expected = as_float64(actual), as_float64(expected)
    assert actual.shape == expected.shape, label
    limit = tolerance * np.max(np.abs(expected), initial=0) + slack
    wrong = ~(np.abs(actual - expected) <= limit)
    assert not wrong.any(), (
        f"{label}: {wrong.sum()} of {wrong.size} differ, first at {np.argwhere(wrong)[0]}: "
        f"{actual[wrong][:4]} against {expected[wrong][:4]}"
    )


def assert_same_update(actual, expected, start, tolerance=2e-5, slack=0.0, label=""):
    """Within `tolerance` of the largest change since `start`, plus the rounding of float32 sums."""
    actual, expected, start = map(as_float64, (actual, expected, start))
    rounding = 2 * 2.0**-23 * np.maximum(np.abs(expected), np.abs(start))
    assert_close(actual - start, expected - start, tolerance, slack + rounding, label)


def gap(values, dtype):
    """The distance between the neighbours of each value in a 16-bit format, and otherwise 0."""
    if tf.as_dtype(dtype).name not in NARROW:
        return 0.0
    fraction_bits, least = NARROW[tf.as_dtype(dtype).name]
    exponents = np.frexp(np.maximum(np.abs(values) * (1 + 1e-5), 2.0**least))[1] - 1
    return 2.0 ** (exponents - fraction_bits)


def int8_gap(member, name):
    """The distance from each stored value to the farther of the codes beside it."""
    slot = next(slot for slot in member.spec.kernel.slots if slot.name == name)
    top = 127 if slot.signed else 255
    codes = member.arrays[name].numpy().astype(int) & top

    def decoded(codes):
        arrays = {**member.arrays, name: np.clip(codes, 0, top).astype(np.uint8)}
        return as_float64(storage.decode_slot(arrays, slot, member.spec.geometry))

    return np.maximum(decoded(codes + 1) - decoded(codes), decoded(codes) - decoded(codes - 1))


@contextlib.contextmanager
def warnings_of(pattern):
    """Gives a list that ends up with the texts of the matching UserWarnings."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    found = (str(each.message) for each in caught if each.category is UserWarning)
    texts += [text for text in found if re.search(pattern, text)]


def run_python(code, *args, **environment):
    """Runs `code` in a new process that can import this tree, and returns what it prints."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, args)],
        env=os.environ | {"PYTHONPATH": path} | environment,
        capture_output=True,
        text=True,
        timeout=500,
    )
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


def class_of(front_end, name):
    """`name` may be dotted, as "addons.LAMB" is."""
    return operator.attrgetter(f"{front_end}.{name}")(tf_optim)


def stock_family(front):
    """The module of stock optimizers that a front end stands in for."""
    optimizers = class_of(front, "Optimizer")._keras.optimizers
    return optimizers.legacy if front == "legacy" else optimizers


def new_variable(front_end, name, value):
    if front_end != "keras3":
        return tf.Variable(value, name=name)
    import keras

    return keras.Variable(value, dtype=value.dtype.name, name=name)


def first_average(front, before, after):
    """The default EMA after one update. That of `keras2` starts from the weights before it."""
    after = tf.convert_to_tensor(after)
    return before + (after - before) * (1 - 0.99) if front == "keras2" else after


class Run:
    """An optimizer and its variables. `mode` is "eager", "graph" or "xla"."""

    def __init__(self, name, weights, front_end=FRONT_ENDS[0], mode="eager", **options):
        options.setdefault("backend", "native")
        if mode == "xla" and options["backend"] == "native" and not library.load().has_xla:
            pytest.skip("needs the native XLA lowering")
        if not isinstance(weights, dict):
            weights = {f"w{k}": value for k, value in enumerate(weights)}
        self.name, self.front_end, self.options = name, front_end, options
        self.weights = {key: np.asarray(value) for key, value in weights.items()}
        self.variables = [new_variable(front_end, *item) for item in self.weights.items()]
        self.optimizer = class_of(front_end, name)(**options)
        self.function = self.apply
        if mode != "eager":
            self.function = tf.function(self.apply, jit_compile=mode == "xla", autograph=False)

    def apply(self, gradients):
        self.optimizer.apply_gradients(zip(gradients, self.variables, strict=True))

    def build(self):
        self.optimizer.build(self.variables)
        return self

    def step(self, gradients):
        self.function([to_tensor(gradient) for gradient in gradients])

    def train(self, batches):
        for gradients in batches:
            self.step(gradients)
        return self

    def bits(self):
        return bits([*self.variables, *state_of(self.optimizer)])

    def checkpoint(self):
        variables = [getattr(v, "_value", v) for v in self.variables]
        return tf.train.Checkpoint(optimizer=self.optimizer, variables=variables)

    def tuner(self):
        return {name: v.value() for name, v in self.optimizer._get_state().tuner(0).items()}

    def arrays(self, index):
        """A variable's state as it is stored."""
        return self.optimizer._get_state().of(self.variables[index]).arrays


class CheckedRun(Run):
    """Compares the update and all the state with the oracle's after every step.

    What is stored in fewer than 32 bits is rounded at random. It must be a neighbour of the
    oracle's value, and the oracle then continues from it, so that no tolerance has to cover drift.
    """

    def __init__(self, name, weights, *args, tolerance=2e-5, **options):
        super().__init__(name, weights, *args, **options)
        self.tolerance, self._peaks = tolerance, {}
        options.pop("front_end", None), options.pop("mode", None), options.pop("gated", None)
        self.oracle = Oracle(name, self.weights, family=self.front_end, **options)
        self.build()
        for index, parameter in enumerate(self.oracle.parameters):
            if parameter.average is not None:  # it starts as the weights, rounded to nearest
                stored = self.arrays(index)["average"].dtype.as_numpy_dtype
                parameter.average = as_float64(parameter.average.astype(stored))
            for slot, value in self.optimizer.read_state(self.variables[index]).items():
                if slot != "average" and self.arrays(index)[slot].dtype.size < 4:
                    parameter.slots[slot] = as_float64(value)  # its initial value is rounded too

    def set_gate(self, index, gate):
        self.optimizer.gate(self.variables[index]).assign(np.asarray(gate, np.float32))
        self.oracle.parameters[index].gate = gate

    def step(self, gradients):
        before = [dataclasses.replace(p, slots=dict(p.slots)) for p in self.oracle.parameters]
        stored = [as_float64(variable) for variable in self.variables]
        super().step(gradients)
        self.oracle.apply(gradients)
        assert int(self.optimizer.iterations.numpy()) == self.oracle.iterations
        assert int(self.optimizer.skipped_steps.numpy()) == self.oracle.skipped_steps
        if self.oracle.grad_norm is not None:
            assert_close(
                self.optimizer.grad_norm,
                self.oracle.grad_norm,
                label="grad_norm",
            )
        for index, parameter in enumerate(self.oracle.parameters):
            idle = parameter.weights == before[index].weights
            np.testing.assert_array_equal(
                as_float64(self.variables[index])[idle], stored[index][idle], parameter.path
            )
            self._compare(index, parameter, before[index])

    def _compare(self, index, parameter, old):
        variable, arrays = self.variables[index], self.arrays(index)
        state = self.optimizer.read_state(variable)

        def label(name):
            return f"{parameter.path}'s {name} at update {self.oracle.iterations}"

        for name, expected in parameter.slots.items():
            slack = gap(expected, arrays[name].dtype)
            if arrays[name].dtype == tf.uint8:
                slack = int8_gap(self.optimizer._get_state().of(variable), name)
            actual = along_rows(state[name], np.shape(expected))
            # A value near 0 keeps the rounding error of the larger ones that it came from.
            last = np.abs(old.slots.get(name, 0))
            peak = self._peaks[index, name] = np.maximum(self._peaks.get((index, name), 0), last)
            limit = slack + self.tolerance / 20 * peak
            assert_close(actual, expected, self.tolerance, limit, label(name))
            # Ftrl computes the weights from its slots, so the oracle goes on from both or neither.
            is_adopted = np.any(slack) or self.name == "Ftrl"
            parameter.slots[name] = as_float64(actual) if is_adopted else expected

        slack, start = gap(parameter.weights, variable.dtype), old.weights
        if parameter.average is not None:
            # It may be taken of the rounded weights, and may then be copied back to them.
            first = start if old.average is None else old.average
            size = np.maximum(abs(parameter.average), abs(first))
            own = slack + gap(size, arrays["average"].dtype) + gap(size, variable.dtype)
            own += self.tolerance * np.max(np.abs(parameter.weights - start), initial=0)
            assert_same_update(
                state["average"], parameter.average, first, self.tolerance, own, label("average")
            )
            slack = slack + own * (parameter.weights == parameter.average)
            parameter.average = as_float64(state["average"])
        assert_same_update(
            variable, parameter.weights, start, self.tolerance, slack, label("update")
        )
        parameter.weights = as_float64(variable)
