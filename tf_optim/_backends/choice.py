"""Chooses a backend for a bucket."""

import warnings
from typing import NamedTuple

import tensorflow as tf

from tf_optim._backends import fallback
from tf_optim._backends.call import Backend, Unsupported
from tf_optim._backends.native.backend import NativeBackend, device_type
from tf_optim._backends.portable.backend import PortableBackend
from tf_optim._base import compat

NATIVE, PORTABLE = NativeBackend(), PortableBackend()
_warned: set[str] = set()


class Choice(NamedTuple):
    backend: Backend
    cause: str | None = None

    @property
    def reason(self) -> str | None:
        """Why the backend is not the native one. On a GPU, that can come to light at any step."""
        failure = (
            self.backend.failure if isinstance(self.backend, fallback.FallbackBackend) else None
        )
        return failure.reason if failure else self.cause

    @property
    def name(self) -> str:
        return self.backend.name


def choose(wanted: str, device: str, dtype: tf.DType) -> Choice:
    if wanted == "portable":
        return Choice(PORTABLE, 'backend="portable" was asked for')
    if compat.in_export():
        return Choice(PORTABLE, "a SavedModel holds stock ops only")
    unsupported, on_gpu = NATIVE.unsupported(device, dtype), device_type(device) == "GPU"
    if unsupported is None:
        gpu = fallback.local_gpu(device) if on_gpu and wanted == "auto" else None
        return Choice(fallback.FallbackBackend(gpu, NATIVE, PORTABLE, _warn) if gpu else NATIVE)
    reason, hint = unsupported
    if wanted == "native":
        raise RuntimeError(f'backend="native" is not available, because {reason}. {hint or ""}')
    if hint or on_gpu:
        _warn(unsupported)
    return Choice(PORTABLE, reason)


def _warn(unsupported: Unsupported) -> None:
    reason, hint = unsupported
    if reason not in _warned:
        _warned.add(reason)
        hint = hint or 'backend="portable" chooses it with no warning.'
        message = f"tf_optim is using its slower portable backend, because {reason}. {hint}"
        warnings.warn(message, stacklevel=3)


def warn_of_native_signatures() -> None:
    """An export traces each `tf.function` again, but takes a concrete one as it is."""
    for name, function in compat.signatures_being_saved().items():
        callees = function.graph.as_graph_def().library.function
        if any(node.op.startswith("TfOptim") for callee in callees for node in callee.node_def):
            warnings.warn(
                f"The signature '{name}' was traced before this export, so it holds tf_optim's "
                "ops, and loads only where tf_optim is imported. For stock ops, pass the "
                "`tf.function` itself, with an `input_signature`, in place of its concrete one.",
                stacklevel=2,
            )
