"""The two calls of a step, as one op each. cc/host/plan.h describes the plan."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_optim._backends.call import (
    SKIP,
    Batch,
    Call,
    Gradient,
    SparseRows,
    Unsupported,
)
from tf_optim._backends.native import bundle, fuse_scalar_ops, library, xla_call
from tf_optim._base import compat, scalars
from tf_optim._state.spec import AVERAGE, StateSpec
from tf_optim._state.variable import VariableState


def device_type(device: str) -> str:
    """TensorFlow puts an op that names no device on a GPU if there is one."""
    named = tf.DeviceSpec.from_string(device).device_type
    return named or ("GPU" if tf.config.get_visible_devices("GPU") else "CPU")


class NativeBackend:
    name = "native"

    def unsupported(self, device: str, dtype: tf.DType) -> Unsupported | None:
        native, kind = library.load(), device_type(device)
        if native.problem:
            return Unsupported(native.problem, library.HINT)
        if dtype == tf.float64 or dtype.is_complex:
            return Unsupported(f"the kernels do not take {dtype.name} weights")
        if kind not in ("CPU", "GPU"):
            return Unsupported(f"there are no kernels for a {kind}")
        if compat.in_xla() and not native.has_xla:
            reason = f"the ops cannot be compiled by XLA under TensorFlow {tf.__version__}"
            return Unsupported(
                reason, "Pass `jit_compile=False` to `compile`, or use TensorFlow 2.17 or later."
            )
        if kind == "GPU" and not native.has_cuda:
            reason = f"the op library was built without CUDA ({native.why_no_cuda})"
            return Unsupported(reason, library.HINT)
        return None

    def prepare(self, batch: Batch) -> "NativeRunner":
        return NativeRunner(batch)


class _Form(NamedTuple):
    """All that a plan depends on beyond its batch, as sets of rows."""

    sparse: frozenset[int]
    post_updated: frozenset[int]
    masked: frozenset[int]


class NativeRunner:
    def __init__(self, batch: Batch) -> None:
        self._batch, options = batch, batch.options
        self._accumulates = options.micro_steps > 1
        words = [f"v2 variables={batch.size} seed={options.seed}"]
        words += ["accumulate"] * self._accumulates
        words += [name for name in ("zero_infs", "zero_nans") if getattr(options, name)]
        words.append("coefficients=" + ",".join(batch.var_states[0].spec.kernel.coefficients))
        self._header = " ".join(words)
        self._is_local_cpu = batch.device.startswith("/job:localhost/") and "CPU" in batch.device
        # TensorFlow keeps a kernel for each signature that an eager op has had. So a missing
        # gradient is an empty one of the kind that its variable had last, and the plan stays.
        self._latest = [(False, var_state.spec.dtype) for var_state in batch.var_states]
        self._bundles: dict[tuple[int, ...], bundle.Bundle] = {}  # by their variables' ids
        self._eager: tuple[_Form, str, list[tf.Tensor]] | None = None

    def measure(self, gradients: Sequence[Gradient], call: Call) -> tf.Tensor:
        return self._run("measure", gradients, call)

    def apply(self, gradients: Sequence[Gradient], call: Call) -> tf.Tensor:
        if call.live is not True and self._accumulates:
            given, settings = np.array([g is not None for g in gradients]), call.settings
            settings = settings._replace(
                action=scalars.select(call.live, settings.action, SKIP),
                average_weight=scalars.select(given, settings.average_weight, 0.0),
                overwrite=scalars.select(given, settings.overwrite, 0.0),
            )
            call = call._replace(settings=settings)
        return self._run("apply", gradients, call)

    def fuse(self, values: Sequence[Any]) -> list[Any]:
        return fuse_scalar_ops.fuse(values)

    def _run(self, phase: str, gradients: Sequence[Gradient], call: Call) -> tf.Tensor:
        is_eager = tf.executing_eagerly()
        optional = is_eager or self._accumulates
        var_states, inputs, sparse = self._inputs(gradients, call, optional)
        form = _Form(sparse, call.post_updated, frozenset(call.row_masks))
        settings = [scalars.tensor(x) for x in (*call.settings, *call.coefficients)]
        if compat.in_xla():
            plan, weights, arrays = self._plan(var_states, form, optional)
            return xla_call.run(phase, weights + arrays, inputs, settings, plan, self._batch.size)
        if is_eager:
            plan, state = self._eager_plan_and_state(form)
        else:
            plan, weights, arrays = self._plan(var_states, form, optional)
            # Other ops of a model's function use the weights, and are ordered by their handles.
            bundled = weights + arrays if call.is_whole_function else arrays
            if not (self._is_local_cpu and bundle.is_worthwhile(len(bundled))):
                bundled = []
            direct = (weights + arrays)[: len(weights) + len(arrays) - len(bundled)]
            state = [variable.handle for variable in direct]
            state += [self._bundle(bundled).handle()] if bundled else []
        if not call.is_whole_function:
            settings = self.fuse(settings)
        op = getattr(library.load().ops, f"tf_optim_{phase}")
        return op(state=state, inputs=inputs, settings=settings, plan=plan)

    def _bundle(self, variables: list[tf.Variable]) -> bundle.Bundle:
        key = tuple(map(id, variables))
        if key not in self._bundles:
            self._bundles[key] = bundle.Bundle(variables)
        return self._bundles[key]

    def _inputs(
        self, gradients: Sequence[Gradient], call: Call, optional: bool
    ) -> tuple[Sequence[VariableState], list[tf.Tensor], frozenset[int]]:
        """With `optional`, a variable without a gradient is in the plan too."""
        var_states, sparse, latest = [], [], self._latest
        inputs: list[tf.Tensor] = []
        empty = functools.cache(lambda dtype: tf.zeros([0, 0] if dtype.is_integer else [0], dtype))
        pairs = zip(self._batch.var_states, gradients, strict=True)
        is_compiled = compat.in_xla()
        for k, (var_state, gradient) in enumerate(pairs):
            if isinstance(gradient, SparseRows):
                latest[k] = True, gradient.values.dtype
                inputs += (
                    xla_call.fixed_rows(gradient, var_state.spec.shape) if is_compiled else gradient
                )
            elif gradient is not None:
                latest[k] = False, gradient.dtype
                inputs.append(
                    xla_call.fixed_dense(gradient, var_state.spec.shape)
                    if is_compiled
                    else gradient
                )
            elif optional:
                inputs += map(empty, (latest[k][1], *[tf.int64] * 2 * latest[k][0]))
            else:
                continue
            var_states.append(var_state)
            if latest[k][0]:
                sparse.append(var_state.row)
            if var_state.gate is not None:
                inputs.append(tf.convert_to_tensor(var_state.gate))
            if var_state.row in call.row_masks:
                inputs.append(call.row_masks[var_state.row])
                inputs[-1].set_shape(var_state.spec.shape[:1])
        return var_states, inputs, frozenset(sparse)

    def _plan(
        self, var_states: Sequence[VariableState], form: _Form, optional: bool
    ) -> tuple[str, list[tf.Variable], list[tf.Variable]]:
        """The plan, the weights, and the other arrays."""
        lines, arrays = [self._header + " optional" * optional], []
        for var_state in var_states:
            row, spec = var_state.row, var_state.spec
            averaged = AVERAGE in var_state.arrays and row not in form.post_updated
            lines.append(plan_line(spec, row, averaged, row in form.sparse, row in form.masked))
            arrays += [var_state.arrays[name] for name in spec.rule_arrays + (AVERAGE,) * averaged]
        return "\n".join(lines), [var_state.variable for var_state in var_states], arrays

    def _eager_plan_and_state(self, form: _Form) -> tuple[str, list[tf.Tensor]]:
        """TensorFlow spends microseconds on each input, so a CPU takes all handles as one."""
        eager = self._eager
        if eager is None or eager[0] != form:
            plan, weights, arrays = self._plan(self._batch.var_states, form, optional=True)
            state = [variable.handle for variable in weights + arrays]
            eager = self._eager = form, plan, [tf.stack(state)] if self._is_local_cpu else state
        return eager[1:]


def plan_line(spec: StateSpec, row: int, averaged: bool, sparse: bool, masked: bool) -> str:
    words = [spec.kernel.name, f"id={row}"]
    words += [name for name in ("lazy", "skip_zero_rows") if getattr(spec, name)]
    words += ["average"] * averaged + ["sparse"] * sparse + ["row_mask"] * masked
    if spec.packed_gate:
        words.append("gate=packed")
    for key, pair in (("gate", spec.gate_block), ("axes", spec.kernel.axes)):
        if pair:
            words.append(f"{key}={pair[0]}x{pair[1]}")
    return " ".join(words)
