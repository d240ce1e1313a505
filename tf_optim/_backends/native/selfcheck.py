"""A quick comparison of the native backend with the portable one, for `tf-optim doctor`."""

import numpy as np
import tensorflow as tf

TOLERANCE = 1e-5


def _train(backend: str, device: str, compiled: bool) -> np.ndarray:
    import tf_optim  # the package imports this module

    random = np.random.default_rng(0)
    shapes = [(3,), (1025,), (300, 70)]
    with tf.device(device):
        optimizer = tf_optim.AdamW(0.01, global_clipnorm=1.0, use_ema=True, backend=backend)
        variables = [tf.Variable(random.normal(size=shape), dtype=tf.float32) for shape in shapes]
        optimizer.build(variables)

        def step(gradients: list[tf.Tensor]) -> None:
            rows = tf.IndexedSlices(gradients[-1][:4], tf.constant([7, 299, 7, 0]))
            optimizer.apply_gradients(zip([*gradients[:-1], rows], variables, strict=True))

        run = tf.function(step, jit_compile=True, autograph=False) if compiled else step
        for _ in range(3):
            run([tf.constant(random.normal(size=shape), tf.float32) for shape in shapes])
    averages = [optimizer.read_state(variable)["average"] for variable in variables]
    return np.concatenate([np.ravel(x) for x in variables + averages])


def largest_difference(device: str, compiled: bool = False) -> float:
    """Between the backends' weights and averages, after three clipped steps on `device`.

    `compiled` runs the native steps under XLA, which reaches the kernels through other glue.
    """
    native, portable = _train("native", device, compiled), _train("portable", device, False)
    return float(np.max(np.abs(native - portable)))
