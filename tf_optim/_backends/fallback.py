"""The native backend on a GPU, where each kernel is checked before its first use."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from tf_optim._backends.call import Backend, Batch, Call, Gradient, Runner, SparseRows, Unsupported
from tf_optim._backends.native import fuse_scalar_ops, kernel_self_test, library
from tf_optim._base import compat, replicas
from tf_optim._state.spec import AVERAGE

_HINT = "`tf-optim doctor` says more."
Trial: TypeAlias = Callable[[str, bool], str | None]  # like `KernelTest.fault`


def local_gpu(device: str) -> str | None:
    """The GPU of this process that stands for `device`, which may belong to another."""
    index = tf.DeviceSpec.from_string(device).device_index or 0
    find = tf.config.get_visible_devices if _uses_sessions() else tf.config.list_logical_devices
    return f"/GPU:{index}" if index < len(find("GPU")) else None


def _uses_sessions() -> bool:
    """Then an eager op would take the GPUs, before a session can choose its own."""
    return not tf.compat.v1.executing_eagerly_outside_functions()


def _find_tools(gpu: str, compiled: bool) -> None:
    """Runs no kernel, and raises if there is no NVRTC for a GPU."""
    core = library.load().core
    for architecture in core.architectures():
        core.toolchain(architecture)


@functools.cache
def _check(
    kernel_test: kernel_self_test.KernelTest | Trial, gpu: str, compiled: bool
) -> Unsupported | None:
    fault = kernel_test if callable(kernel_test) else kernel_test.fault
    try:
        found = replicas.in_new_thread(fault, gpu, compiled)
    except Exception as error:  # the program would have trained without this check
        text = error.message if isinstance(error, tf.errors.OpError) else repr(error)
        found = " ".join(text.split())
    return Unsupported(f"the GPU kernels failed their check ({found})", _HINT) if found else None


class FallbackBackend:
    """Serves one bucket. It is `native` until a check fails, and `portable` from then on.

    The kernels of a step depend on its gradients' kinds, so they are checked as those appear.
    """

    def __init__(
        self, gpu: str, native: Backend, portable: Backend, warn: Callable[[Unsupported], None]
    ) -> None:
        self._gpu, self._portable, self._warn = gpu, portable, warn
        self.current, self.name = native, native.name
        self.failure: Unsupported | None = None
        # This one also shows that the driver and NVRTC work.
        self.check(kernel_self_test.rounding_fault)

    def check(self, kernel_test: kernel_self_test.KernelTest | Trial) -> None:
        if self.failure is None:
            trial = _find_tools if _uses_sessions() else kernel_test
            self.failure = _check(trial, self._gpu, compat.in_xla())
            if self.failure:
                self.current, self.name = self._portable, self._portable.name
                self._warn(self.failure)

    def prepare(self, batch: Batch) -> "FallbackRunner":
        return FallbackRunner(self, batch)


class FallbackRunner:
    def __init__(self, backend: FallbackBackend, batch: Batch) -> None:
        self._backend, self._batch = backend, batch
        self._runners: dict[str, Runner] = {}  # by the name of their backend
        self._seen: set[tuple[int, tf.DType | None, bool, bool, bool]] = set()

    def measure(self, gradients: Sequence[Gradient], call: Call) -> tf.Tensor:
        return self._runner(gradients, call).measure(gradients, call)

    def apply(self, gradients: Sequence[Gradient], call: Call) -> tf.Tensor:
        return self._runner(gradients, call).apply(gradients, call)

    def fuse(self, values: Sequence[Any]) -> list[Any]:
        return self._current().fuse(values)

    def _runner(self, gradients: Sequence[Gradient], call: Call) -> Runner:
        for var_state, gradient in zip(self._batch.var_states, gradients, strict=True):
            values = gradient.values if isinstance(gradient, SparseRows) else gradient
            dtype, sparse = None if values is None else values.dtype, values is not gradient
            averaged = AVERAGE in var_state.arrays and var_state.row not in call.post_updated
            form = dtype, sparse, averaged, var_state.row in call.row_masks
            kind, spec = (var_state.row, *form), var_state.spec
            if kind not in self._seen:
                if 0 not in spec.shape and (dtype is not None or spec.accumulates):
                    self._backend.check(kernel_self_test.KernelTest.like(spec, *form))
                self._seen.add(kind)
        return self._current()

    def _current(self) -> Runner:
        if fuse_scalar_ops.is_due():
            self._backend.check(kernel_self_test.scalars_fault)
        backend = self._backend.current
        if backend.name not in self._runners:
            self._runners[backend.name] = backend.prepare(self._batch)
        return self._runners[backend.name]
