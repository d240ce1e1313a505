"""Chooses a backend for a bucket."""

import dataclasses
import warnings
from collections.abc import Callable, Hashable
from typing import NamedTuple

import tensorflow as tf

from tf_optim._backends import descent, fallback, muon
from tf_optim._backends.call import Backend, Batch, Runner, Unsupported
from tf_optim._backends.native.backend import NativeBackend, device_type
from tf_optim._backends.portable.backend import PortableBackend
from tf_optim._base import compat
from tf_optim._config.options import Options
from tf_optim._rules.custom import CustomRule
from tf_optim._state.bucket import Bucket, backend_dtype
from tf_optim._state.spec import StateSpec
from tf_optim._state.variable import VariableState

NATIVE, PORTABLE = NativeBackend(), PortableBackend()
_LATEST = "latest"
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


def for_variable(device: str, spec: StateSpec) -> Choice:
    if isinstance(spec.config.rule, CustomRule):
        return Choice(PORTABLE)
    return choose(spec.config.options.backend, device, backend_dtype(spec))


def batch_of(bucket: Bucket) -> Batch:
    config = bucket.config
    return Batch(bucket.var_states, bucket.size, config.rule, config.options, bucket.device)


def runner_of(bucket: Bucket) -> Runner:
    """For where this is called: XLA and an export may each need another backend."""
    chosen, runner = _prepared(bucket, None, lambda: batch_of(bucket))
    if not compat.in_export():
        bucket.runners[_LATEST] = chosen
    return runner


def latest_for(bucket: Bucket) -> Choice:
    """That of the bucket's latest step, or else of its first."""
    own = bucket.local()
    return own.runners.get(_LATEST) or for_variable(own.device, own.var_states[0].spec)


def rule_runner_of(bucket: Bucket, var_state: VariableState) -> Runner:
    """One that applies only the rule, to one variable."""

    def batch() -> Batch:
        spec = dataclasses.replace(var_state.spec, accumulates=False, average_dtype=None)
        arrays = {name: var_state.arrays[name] for name in var_state.arrays.keys() & spec.arrays}
        bare = dataclasses.replace(var_state, spec=spec, arrays=arrays)
        options = Options(seed=bucket.config.options.seed)
        return batch_of(bucket)._replace(var_states=[bare], options=options)

    return _prepared(bucket, var_state.row, batch)[1]


def descent_runner_of(bucket: Bucket) -> Runner:
    return _prepared(bucket, "descent", lambda: descent.batch_for(batch_of(bucket)))[1]


def _prepared(bucket: Bucket, part: Hashable, batch: Callable[[], Batch]) -> tuple[Choice, Runner]:
    key = part, compat.in_xla(), compat.in_export()
    if key not in bucket.runners:
        chosen = for_variable(bucket.device, bucket.var_states[0].spec)
        bucket.runners[key] = chosen, muon.prepare(chosen.backend, batch())
    return bucket.runners[key]
