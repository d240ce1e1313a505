import collections
import importlib
import os
import sys
import zlib

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# Otherwise the first process takes a GPU's memory from the other worker, its children and PyTorch.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")  # for children, as the call below is for us

import pytest
import tensorflow as tf

import tf_optim
from tests.harness import FRONT_ENDS, TF_VERSION
from tf_optim._backends.native import library
from tf_optim._base import front_ends

tf.config.experimental.enable_tensor_float_32_execution(False)
if not library.load().has_cuda:  # tests ask for the native backend wherever their variables land
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)

# Clusters, installs, whole programs, and files in which every test traces several models.
SLOW_FILES = (
    *("distribute/test_fit", "distribute/test_multi_worker", "distribute/test_parameter_server"),
    *("tools/test_install", "tools/test_doctor", "tools/test_docs", "tools/test_demo_scripts"),
    *("tools/test_worker_scripts", "tools/test_train_command", "state/test_new_processes"),
    *("backends/test_export", "base/test_typing", "distribute/test_backup"),
    *("quantization/test_layers", "step/test_local_accumulation", "tools/test_range_test"),
)
QUICK_SHARE = 12  # `make test` takes one in so many of each test's cases, and at least one
CI_SHARES = {1: 1, 6: 2, 15: 3, 40: 4}  # of a test with so many cases, CI adds one in so many


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    cases = collections.defaultdict(list)
    for item in items:
        starts_python = "run_python" in item.function.__code__.co_names
        if starts_python or any(f"{name}.py" in item.nodeid for name in SLOW_FILES):
            item.add_marker(pytest.mark.slow)
        elif not item.get_closest_marker("slow"):
            cases[item.nodeid.partition("[")[0]].append(item)
    for name, own in cases.items():
        first = zlib.crc32(name.encode()) % min(len(own), QUICK_SHARE)
        for k, item in enumerate(own):
            if k % QUICK_SHARE != first:
                item.add_marker(pytest.mark.slow)
    counts = collections.Counter(item.nodeid.partition("[")[0] for item in items)
    for item in filter(lambda item: item.get_closest_marker("slow"), items):
        count = counts[item.nodeid.partition("[")[0]]
        if zlib.crc32(item.nodeid.encode()) % max(n for at, n in CI_SHARES.items() if count >= at):
            item.add_marker(pytest.mark.exhaustive)


def keras_of(front):
    return importlib.import_module(front_ends.legacy_package() if front != "keras3" else "keras")


@pytest.fixture(autouse=True)
def seeded():
    """So that tests repeat in any order. Each Keras has its own generator for first weights."""
    for front in FRONT_ENDS:
        keras_of(front).utils.set_random_seed(0)


@pytest.fixture(params=FRONT_ENDS)
def front(request):
    return request.param


@pytest.fixture
def front_end(front):
    return getattr(tf_optim, front)


@pytest.fixture
def keras(front_end):
    """The Keras package that goes with `front_end`."""
    return keras_of(front_end.__name__.rpartition(".")[2])


@pytest.fixture(params=["native", "portable"])
def any_backend(request):
    return request.param


@pytest.fixture
def on_cpu():
    """For tests of bad sparse ids, which a GPU ignores."""
    with tf.device("/CPU:0"):
        yield


@pytest.fixture(scope="session")
def mirrored_strategy():
    """Shared, because two strategies in one process can collide on collective keys."""
    return tf.distribute.MirroredStrategy(["/CPU:0", "/CPU:1"])


@pytest.fixture(autouse=True, scope="session")
def no_equality_operators_on_traced_tensors():
    """They would silently give False in a TensorFlow 1 graph, where few tests run."""
    package = os.path.dirname(tf_optim.__file__) + os.sep

    def guarded(operator):
        def compare(tensor, other):
            caller = sys._getframe(1)
            if not tf.executing_eagerly() and caller.f_code.co_filename.startswith(package):
                pytest.fail(f"{caller} needs `scalars.equal` or `tf.equal`, not `==` or `!=`.")
            return operator(tensor, other)

        return compare

    with pytest.MonkeyPatch.context() as patch:
        for name in ("__eq__", "__ne__"):
            patch.setattr(tf.Tensor, name, guarded(getattr(tf.Tensor, name)))
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Skips a test that asks for the native backend under XLA, where TensorFlow is too old."""
    try:
        return (yield)
    except RuntimeError as error:
        if TF_VERSION < (2, 17) and "cannot be compiled by XLA" in str(error):
            pytest.skip("the native backend under XLA needs TensorFlow 2.17")
        raise
