"""Optimizers as people write them for stock Keras, as functions of their base class."""

import numpy as np
import tensorflow as tf

from tests.harness import assert_same_update, draw, new_variable

SHAPES = {"table": (6, 4), "kernel": (3, 5), "bias": (5,)}


def variables_of(front, seed=0):
    return [new_variable(front, *item) for item in draw(seed, SHAPES).items()]


def gradients(step, sparse=True):
    """The table's has every row, in another order, so that lazy and dense rules agree."""
    table, *others = map(tf.constant, draw(100 + step, list(SHAPES.values())))
    rows = tf.IndexedSlices(table, tf.constant([5, 1, 0, 3, 2, 4]), tf.constant([6, 4]))
    return [rows if sparse else table, *others]


def trained(optimizer, variables, steps=range(3), mode="eager", sparse=True):
    def apply(grads):
        optimizer.apply_gradients(zip(grads, variables, strict=True))

    step = (
        apply if mode == "eager" else tf.function(apply, jit_compile=mode == "xla", autograph=False)
    )
    for k in steps:
        step(gradients(k, sparse))
    return [variable.numpy() for variable in variables]


def assert_same_training(actual, expected, tolerance=2e-5):
    for name, *values in zip(SHAPES, actual, expected, draw(0, SHAPES).values(), strict=True):
        assert not np.array_equal(*values[1:]), f"{name} has not moved"
        assert_same_update(*values, tolerance, label=name)


def assert_like_stock(front, make, ours, stock, tolerance=2e-5, **how):
    """`make` gives an optimizer for a base class. Returns ours, after its steps."""
    optimizer = make(ours)
    actual = trained(optimizer, variables_of(front), **how)
    expected = trained(make(stock), variables_of(front), sparse=how.get("sparse", True))
    assert_same_training(actual, expected, tolerance)
    return optimizer


def sign_momentum(front, base):
    """A whole rule in Python, with a slot per variable and a counter of its own."""
    return {"keras3": _for_keras3, "keras2": _for_keras2, "legacy": _for_v2}[front](base)


def _for_keras3(base):
    class SignMomentum(base):
        def __init__(self, learning_rate=0.1, beta=0.8, **kwargs):
            super().__init__(learning_rate=learning_rate, **kwargs)
            self.beta = beta

        def build(self, variables):
            if self.built:
                return
            super().build(variables)
            self.calls = self.add_variable((), name="calls")
            self.traces = [self.add_variable_from_reference(v, "trace") for v in variables]

        def update_step(self, gradient, variable, learning_rate):
            trace = self.traces[self._get_variable_index(variable)]
            self.assign(trace, self.beta * trace)
            self.assign_add(trace, gradient)
            self.assign_add(self.calls, 1.0)
            step = tf.cast(self.iterations + 1, trace.dtype)
            self.assign_sub(variable, learning_rate * tf.tanh(trace) / tf.sqrt(step))

        def trace_of(self, variable):
            return self.traces[self._get_variable_index(variable)]

        def get_config(self):
            return super().get_config() | {"beta": self.beta}

    return SignMomentum


def _for_keras2(base):
    class SignMomentum(base):
        def __init__(self, learning_rate=0.1, beta=0.8, name="SignMomentum", **kwargs):
            super().__init__(name=name, **kwargs)
            self._learning_rate = self._build_learning_rate(learning_rate)
            self.beta = beta

        def build(self, var_list):
            super().build(var_list)
            if getattr(self, "_built", False):
                return
            self._built = True
            self.calls = self.add_variable((), name="calls")
            self.traces = [self.add_variable_from_reference(v, "trace") for v in var_list]

        def update_step(self, gradient, variable):
            trace = self.trace_of(variable)
            trace.assign(self.beta * trace + tf.convert_to_tensor(gradient))
            self.calls.assign_add(1.0)
            step = tf.cast(self.iterations + 1, trace.dtype)
            variable.assign_sub(self.learning_rate * tf.tanh(trace) / tf.sqrt(step))

        def trace_of(self, variable):
            return self.traces[self._index_dict[self._var_key(variable)]]

        def get_config(self):
            learning_rate = self._serialize_hyperparameter(self._learning_rate)
            return super().get_config() | {"learning_rate": learning_rate, "beta": self.beta}

    return SignMomentum


def _for_v2(base):
    class SignMomentum(base):
        def __init__(self, learning_rate=0.1, beta=0.8, name="SignMomentum", **kwargs):
            super().__init__(name, **kwargs)
            self._set_hyper("learning_rate", learning_rate)
            self._set_hyper("beta", beta)
            self.calls = None

        def _create_slots(self, var_list):
            for variable in var_list:
                self.add_slot(variable, "trace")
            if self.calls is None:
                self.calls = self.add_weight("calls", (), trainable=False)

        def _resource_apply_dense(self, grad, var):
            trace = self.get_slot(var, "trace")
            new = trace.assign(self._get_hyper("beta", var.dtype) * trace + grad)
            step = tf.cast(self.iterations + 1, var.dtype)
            moved = var.assign_sub(self._decayed_lr(var.dtype) * tf.tanh(new) / tf.sqrt(step))
            return tf.group(moved, self.calls.assign_add(1.0))

        def _resource_apply_sparse(self, grad, var, indices):
            dense = tf.scatter_nd(indices[:, None], grad, var.shape)
            return self._resource_apply_dense(dense, var)

        def trace_of(self, variable):
            return self.get_slot(variable, "trace")

        def get_config(self):
            hypers = {n: self._serialize_hyperparameter(n) for n in ("learning_rate", "beta")}
            return super().get_config() | hypers

    return SignMomentum
