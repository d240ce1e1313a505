"""The kernel that rounds to simulated formats."""

import numpy as np
import pytest
import tensorflow as tf

import tf_optim
from tests.simulated_gpu.scenarios.common import launches_on, on_cpu


@pytest.mark.parametrize("xla", [False, True], ids=["graph", "xla"])
def test_it_gives_the_bits_of_the_cpu(xla):
    values = np.random.default_rng(0).normal(size=1025).astype("f")
    spec = tf_optim.QuantizeSpec(ebits=4, fbits=3, emax=3, frequency=0)
    x = tf.Variable(values)
    rounded = tf.function(lambda: tf_optim.quantize(x, spec), jit_compile=xla)
    rounded()  # its launches include those of the check before first use
    with launches_on([] if xla else [0], "tf_optim_quantize"):  # XLA fuses stock ops
        actual = rounded().numpy()
    with on_cpu():
        expected = tf_optim.quantize(tf.constant(values), spec).numpy()
    assert (expected != values).any()
    np.testing.assert_array_equal(actual, expected)
