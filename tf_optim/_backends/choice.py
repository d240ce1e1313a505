"""Chooses a backend for a bucket."""

import warnings
from typing import NamedTuple

import tensorflow as tf

from tf_optim._backends.call import Backend, Obstacle
from tf_optim._backends.native import selfcheck
from tf_optim._backends.native.backend import NativeBackend, device_type
from tf_optim._backends.portable.backend import PortableBackend
from tf_optim._base import compat

NATIVE, PORTABLE = NativeBackend(), PortableBackend()
_warned: set[str] = set()


class Choice(NamedTuple):
    backend: Backend
    reason: str | None = None  # why it is not the native one

    @property
    def name(self) -> str:
        return self.backend.name


def choose(wanted: str, device: str, dtype: tf.DType) -> Choice:
    if wanted == "portable":
        return Choice(PORTABLE, 'backend="portable" was asked for')
    if compat.in_export():
        return Choice(PORTABLE, "a SavedModel holds stock ops only")
    obstacle = NATIVE.obstacle(device, dtype)
    if obstacle is None and wanted == "auto" and device_type(device) == "GPU":
        index = tf.DeviceSpec.from_string(device).device_index or 0
        failure = selfcheck.failure_on_local_gpu(index, compat.in_xla())
        if failure:
            reason = f"the GPU kernels failed their check ({failure})"
            obstacle = Obstacle(reason, "Run `tf-optim doctor`.")
    if obstacle is None:
        return Choice(NATIVE)
    reason, cure = obstacle
    if wanted == "native":
        raise RuntimeError(f'backend="native" is not available, because {reason}. {cure or ""}')
    if cure and reason not in _warned:
        _warned.add(reason)
        message = f"tf_optim is using its slower portable backend, because {reason}. {cure}"
        warnings.warn(message, stacklevel=2)
    return Choice(PORTABLE, reason)
