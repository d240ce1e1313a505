"""What happens once in a process, so that each test needs a new one."""

import os
import re
import subprocess
import sys
import textwrap

from tests.simulated_gpu import build
from tests.simulated_gpu.scenarios.common import needs_keras3


def run(script, **variables):
    """Returns what the script prints to stderr."""
    command, environment = [sys.executable, "-c", textwrap.dedent(script)], os.environ | variables
    done = subprocess.run(command, cwd=build.ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stderr


@needs_keras3
def test_a_quantize_layer_falls_back_without_nvrtc(tmp_path):
    script = """
        import keras, numpy as np, tf_optim

        x = np.random.default_rng(0).normal(size=(8, 8)).astype("f")
        dense = keras.layers.Dense(4, kernel_initializer="zeros")
        quantize = tf_optim.layers.Quantize("e4f3", "e6f7")
        model = keras.Sequential([keras.Input([8]), quantize, dense])
        model.compile(tf_optim.Adam(0.05), "mse")
        losses = model.fit(x, x[:, :4], epochs=4, verbose=0).history["loss"]
        assert model.jit_compile
        assert model.optimizer.active_backend == "portable", model.optimizer.active_backend
        assert losses[-1] < 0.9 * losses[0], losses
    """
    missing = {"TF_OPTIM_NVRTC": str(tmp_path / "missing.so"), "TF_OPTIM_CACHE": str(tmp_path)}
    stderr = run(script, **missing, PYTHONWARNINGS="default::UserWarning")
    assert re.search("UserWarning.*NVRTC", stderr), "it fell back without saying why"


def test_a_tf1_session_chooses_its_own_gpu():
    """Horovod's recipe. Either backend will do."""
    script = """
        import numpy as np, tensorflow as tf, tf_optim
        from tests.simulated_gpu.controls import count

        tf.compat.v1.disable_eager_execution()
        v = tf.Variable([1.0, 2.0])
        step = tf_optim.legacy.Adam(0.1).apply_gradients([(v * 2, v)])
        config = tf.compat.v1.ConfigProto()
        config.gpu_options.visible_device_list = "1"
        with tf.compat.v1.Session(config=config) as session:
            session.run(tf.compat.v1.global_variables_initializer())
            session.run(step)
            np.testing.assert_allclose(session.run(v), [0.9, 1.9], atol=1e-5)
        assert count("launch on GPU 1") and not count("launch on GPU 0")
    """
    run(script, TF_USE_LEGACY_KERAS="1")


@needs_keras3
def test_a_default_fit_does_not_warn_of_retracing():
    script = """
        import keras, numpy as np, tf_optim
        from keras.layers import Dense, Embedding, Flatten

        layers = [Embedding(50, 8, "ones"), Flatten()]
        layers += [Dense(units, kernel_initializer="ones") for units in (30, 1)]
        model = keras.Sequential([keras.Input([3], dtype="int32"), *layers])
        model.compile(tf_optim.AdamW(0.01), "mse")
        model.fit(np.ones((8, 3), "int32"), np.ones((8, 1), "f"), verbose=0)
        assert model.jit_compile
        assert model.optimizer.active_backend == "native", model.optimizer.active_backend
    """
    assert [line for line in run(script).splitlines() if "retracing" in line] == []
