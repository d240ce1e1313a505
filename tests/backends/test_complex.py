"""A complex variable trains as the pairs of reals that it is."""

import numpy as np
import pytest
import tensorflow as tf

from tests.harness import assert_same_update, draw

OPTIONS = {"weight_decay": 0.1, "global_clipnorm": 2.0, "use_ema": True, "ema_momentum": 0.5}


def as_complex(pairs, dtype):
    return tf.cast(tf.complex(pairs[..., 0], pairs[..., 1]), dtype)


@pytest.mark.parametrize(
    "name, dtype, mode",
    [
        ("Adam", "complex64", "eager"),
        ("Adam", "complex64", "xla"),
        ("SGD", "complex128", "graph"),
        ("RMSprop", "complex64", "graph"),
        ("Lion", "complex64", "eager"),
    ],
)
def test_it_follows_a_real_variable_of_pairs(front_end, name, dtype, mode, tmp_path):
    starts = draw(0, [(5, 3, 2), (4, 2)])
    reals = [tf.Variable(start) for start in starts]
    variables = [tf.Variable(as_complex(start, dtype)) for start in starts]
    reference, optimizer = (getattr(front_end, name)(0.1, **OPTIONS) for _ in range(2))

    def apply(optimizer, variables, rows, dense):
        grads = [tf.IndexedSlices(rows, tf.constant([4, 0, 4])), dense]
        optimizer.apply_gradients(zip(grads, variables, strict=True))

    step = apply if mode == "eager" else tf.function(apply, jit_compile=mode == "xla")
    for k in (1, 2, 3):
        grads = [tf.constant(g) for g in draw(k, [(3, 3, 2), (4, 2)])]
        apply(reference, reals, *grads)
        if k == 3:
            path = tf.train.Checkpoint(optimizer, v=variables).write(tmp_path / "run")
            optimizer = getattr(front_end, name)(0.1, **OPTIONS)
            tf.train.Checkpoint(optimizer, v=variables).read(path)
        step(optimizer, variables, *(as_complex(g, dtype) for g in grads))
    optimizer.finalize_variable_values(variables), reference.finalize_variable_values(reals)
    for variable, real, start in zip(variables, reals, starts, strict=True):
        pairs = np.stack([variable.numpy().real, variable.numpy().imag], -1)
        assert_same_update(pairs, real, start)
    assert optimizer.active_backend == "portable"


def test_the_native_backend_refuses_it_by_name(front_end):
    variable = tf.Variable([1j], dtype=tf.complex64)
    with pytest.raises((RuntimeError, ValueError), match="complex"):
        front_end.SGD(backend="native").apply_gradients([(variable.value(), variable)])
