"""What only another process can show: loading, exports, and settings read at start-up."""

import importlib
import pathlib
import platform

import numpy as np
import pytest

import tf_optim
from tests import models
from tests.harness import FRONT_ENDS, needs_keras3, run_python
from tests.state.test_saving import compiled, train
from tf_optim._base import front_ends

pytestmark = pytest.mark.filterwarnings("ignore:.*HDF5")
PACKAGES = {"keras3": "keras", **dict.fromkeys(("keras2", "legacy"), front_ends.legacy_package())}


def trained(front):
    keras = importlib.import_module(PACKAGES[front])
    return train(compiled(getattr(tf_optim, front), keras), range(7))


def test_load_model_needs_only_a_plain_import(tmp_path):
    expected, arguments = [], []
    for front in FRONT_ENDS:
        model, path = trained(front), tmp_path / f"{front}.{'h5' if front == 'legacy' else 'keras'}"
        model.save(str(path))
        expected += train(model, range(7, 9)).get_weights()
        arguments += [PACKAGES[front], path]
    code = """
        import importlib, sys
        import numpy as np
        import tf_optim

        output, *arguments = sys.argv[1:]
        loaded = [
            importlib.import_module(package).models.load_model(path)
            for package, path in zip(arguments[::2], arguments[1::2])
        ]
        from tests.state.test_saving import train

        np.savez(output, *(w for m in loaded for w in train(m, range(7, 9)).get_weights()))
    """
    run_python(code, tmp_path / "weights.npz", *arguments)
    for actual, weights in zip(np.load(tmp_path / "weights.npz").values(), expected, strict=True):
        np.testing.assert_array_equal(actual, weights)


def test_exports_load_without_the_package(tmp_path):
    x, expected = models.data(2)[0].astype(np.int32), {}
    for front in FRONT_ENDS:
        model = trained(front)
        with model.optimizer.averaged_weights():
            model.export(str(tmp_path / front))
            expected[front] = model(x).numpy()
        assert not np.allclose(model(x), expected[front])
        stored = sum(file.stat().st_size for file in (tmp_path / front / "variables").iterdir())
        assert stored < 2.5 * 4 * model.count_params()  # Keras 3 stores the weights twice
    model.save(str(tmp_path / "saved_model"))  # Keras 2's own format, with the optimizer
    expected["saved_model"] = model(x).numpy()
    code = """
        import sys
        import numpy as np
        import tensorflow as tf

        sys.modules["tf_optim"] = None  # makes importing it fail
        folder, *names = sys.argv[1:]
        x = tf.constant(np.load(f"{folder}/x.npy"))
        for name in names:
            loaded = tf.saved_model.load(f"{folder}/{name}")
            (y,) = loaded.signatures["serving_default"](x).values()
            np.save(f"{folder}/{name}.npy", y)
    """
    np.save(tmp_path / "x.npy", x)
    run_python(code, tmp_path, *expected)
    for name, y in expected.items():
        assert b"TfOptim" not in (tmp_path / name / "saved_model.pb").read_bytes()
        np.testing.assert_allclose(np.load(tmp_path / f"{name}.npy"), y, 1e-5, 1e-6)


@needs_keras3
def test_the_top_level_names_follow_tf_use_legacy_keras():
    assert tf_optim.Adam is tf_optim.keras3.Adam
    code = """
        import tensorflow as tf
        import tf_optim
        from tests import models

        assert tf_optim.Adam is tf_optim.keras2.Adam
        assert issubclass(tf_optim.Adam, tf.keras.optimizers.Optimizer)
        assert all(hasattr(tf_optim, name) for name in tf_optim.__all__)
        model = models.fit(models.model(tf.keras, tf_optim.Adam(backend="native")))
        print(model.optimizer.iterations.numpy())
    """
    assert run_python(code, TF_USE_LEGACY_KERAS="1").split() == ["4"]


def has_instruction_set(name):
    needed = {"baseline": set(), "avx2": {"avx2", "fma"}}.get(
        name, {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
    )
    cpuinfo = pathlib.Path("/proc/cpuinfo")
    is_readable = platform.machine() == "x86_64" and cpuinfo.exists()
    return needed <= set(cpuinfo.read_text().split() if is_readable else [])


@pytest.mark.parametrize("name", ["baseline", "avx2", "avx512"])
def test_each_instruction_set_follows_the_oracle(name):
    if not has_instruction_set(name):
        pytest.skip(f"this machine lacks {name}")
    code = """
        from tests import table
        from tests.harness import FORMATS, CheckedRun

        for k, name in enumerate(table.OPTIMIZERS):
            options = table.options_for(name, state_dtype=FORMATS[k % 3])
            CheckedRun(name, table.weights(), **options).train(table.batches(6))
    """
    run_python(code, TF_OPTIM_ISA=name)


def test_an_unknown_instruction_set_is_refused():
    code = """
        import tensorflow as tf
        import tf_optim

        variable = tf.Variable([1.0])
        try:
            tf_optim.SGD(backend="native").apply_gradients([(tf.ones(1), variable)])
        except tf.errors.InvalidArgumentError as error:
            print(variable.numpy(), error.message)
    """
    output = run_python(code, TF_OPTIM_ISA="mmx")
    assert output.startswith("[1.]") and "'mmx'; TF_OPTIM_ISA may be: baseline" in output
