"""Chooses a backend for each variable."""

import warnings

import tensorflow as tf

from tf_optim._backends.call import Backend, Item
from tf_optim._backends.native import library, selfcheck
from tf_optim._backends.native.backend import NativeBackend
from tf_optim._backends.portable.backend import PortableBackend

NATIVE, PORTABLE = NativeBackend(), PortableBackend()
_warned: set[str] = set()


def in_xla() -> bool:
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


def _obstacle(device_type: str, dtype: tf.DType) -> tuple[str, str | None] | None:
    """Why the native backend cannot serve, and the cure if there is one."""
    native = library.load()
    if native.problem:
        return native.problem, library.CURE
    if dtype == tf.float64:
        return "the kernels do not take float64 weights", None
    if device_type not in ("CPU", "GPU"):
        return f"there are no kernels for a {device_type}", None
    if in_xla() and not native.has_xla:
        return f"the ops cannot be compiled by XLA under TensorFlow {tf.__version__}", None
    if device_type == "GPU" and not native.has_cuda:
        return "the op library was built without CUDA", f"Install nvcc. {library.CURE}"
    return None


def choose(wanted: str, device: str, dtype: tf.DType) -> Backend:
    if wanted == "portable":
        return PORTABLE
    spec = tf.DeviceSpec.from_string(device)
    # TensorFlow puts an op that names no device on a GPU if there is one.
    device_type = spec.device_type or ("GPU" if tf.config.list_logical_devices("GPU") else "CPU")
    obstacle = _obstacle(device_type, dtype)
    if obstacle is None and device_type == "GPU" and wanted == "auto":
        failure = selfcheck.failure_on_local_gpu(spec.device_index or 0, in_xla())
        if failure:
            obstacle = f"the GPU kernels failed their check ({failure})", "Run `tf-optim doctor`."
    if obstacle is None:
        return NATIVE
    cause, cure = obstacle
    if wanted == "native":
        raise RuntimeError(f'backend="native" is not available, because {cause}. {cure or ""}')
    if cure and cause not in _warned:
        _warned.add(cause)
        message = f"tf_optim is using its slower portable backend, because {cause}. {cure}"
        warnings.warn(message, stacklevel=2)
    return PORTABLE


def partition(wanted: str, items: list[Item]) -> dict[tuple[str, Backend], list[Item]]:
    """One batch for each device and backend."""
    chosen: dict[tuple[str, bool], list[Item]] = {}
    batches: dict[tuple[str, Backend], list[Item]] = {}
    for item in items:
        member = item.member
        kind = member.device, member.layout.dtype is tf.float64
        if kind not in chosen:
            backend = choose(wanted, member.device, member.layout.dtype)
            chosen[kind] = batches.setdefault((member.device, backend), [])
        chosen[kind].append(item)
    return batches
