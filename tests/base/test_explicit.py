"""Nothing reads the call stack or patches Keras: the lint, and what it cannot see."""

import pytest

from scripts import check_explicit
from tests.harness import FRONT_ENDS, run_python


@pytest.mark.parametrize(
    "source",
    [
        "import sys; sys._getframe(1)",
        "from inspect import stack",
        "error.__traceback__.tb_frame",
        "import threading\nclass Running(threading.local): ...",
        "from contextvars import ContextVar",
        "import tf_keras; tf_keras.Model.fit = fit",
        "from keras import Model as M; setattr(M, 'fit', fit)",
        "import tensorflow as tf; Stock = tf.keras.Model; del Stock.fit",
        "type(model).fit = fit",
        "callback.__class__ = Ours",
    ],
)
def test_the_lint_finds(source):
    assert len(list(check_explicit.faults(source))) == 1


def test_the_lint_allows_changes_to_instances():
    assert not list(check_explicit.faults("import keras; x = keras.Model(); x.history = None"))


@pytest.mark.slow
@pytest.mark.parametrize("front", FRONT_ENDS)
def test_a_job_leaves_every_class_of_keras_as_it_was(front):
    code = """
        import functools, importlib, sys
        import numpy as np, tensorflow as tf

        is_v2 = sys.argv[1] != "keras3" and hasattr(tf.keras, "version")
        keras = importlib.import_module("tf_keras" if is_v2 else "keras")
        fit = keras.Model.fit  # as another library might wrap it
        keras.Model.fit = lambda *args, **kwargs: fit(*args, **kwargs)

        def methods():
            modules = [m for n, m in sys.modules.items() if n.startswith(keras.__name__ + ".")]
            classes = {c for m in modules for c in vars(m).values() if type(c) is type}
            return {(c, n): x for c in classes for n, x in vars(c).items() if callable(x)}

        def job(optimizer, *callbacks):
            model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
            model.compile(optimizer, "mse")
            x = np.ones((4, 2))
            stop = keras.callbacks.EarlyStopping(restore_best_weights=True)
            model.fit(x, x[:, 0], verbose=0, validation_split=0.5, callbacks=[stop, *callbacks])
            assert not [name for name, value in vars(stop).items() if name.startswith("on_")]

        job("sgd")
        before = methods()
        front_end = importlib.import_module("tf_optim." + sys.argv[1])
        job(front_end.ScheduleFreeAdamW(), front_end.callbacks.SwapEMAWeights())
        after = methods()
        print([key for key in before if after.get(key) is not before[key]])
    """
    assert run_python(code, front).strip() == "[]"
