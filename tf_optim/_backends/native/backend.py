"""The two calls of a step, as one op each. cc/host/plan.h describes the plan."""

from typing import Any

import tensorflow as tf

from tf_optim._backends.call import Call, Item, SparseRows
from tf_optim._backends.native import library
from tf_optim._base import scalars
from tf_optim._state.layout import AVERAGE, Layout


class NativeBackend:
    name = "native"

    def measure(self, items: list[Item], call: Call) -> tf.Tensor:
        return library.load().ops.tf_optim_measure(**_arguments(items, call))

    def apply(self, items: list[Item], call: Call) -> tf.Tensor:
        return library.load().ops.tf_optim_apply(**_arguments(items, call))


def _header(call: Call) -> str:
    options = call.options
    words = [f"v1 variables={call.variable_count} seed={options.seed}"]
    words += [f"accumulate={options.micro_steps}"]
    words += [name for name in ("zero_infs", "zero_nans") if getattr(options, name)]
    return " ".join(words)


def _line(layout: Layout) -> str:
    words = [layout.kernel.name, f"id={layout.index}"]
    words += [name for name in ("lazy", "skip_zero_rows") if getattr(layout, name)]
    if layout.packed_gate:
        words.append("gate=packed")
    for key, pair in (("gate", layout.gate_block), ("axes", layout.kernel.axes)):
        if pair:
            words.append(f"{key}={pair[0]}x{pair[1]}")
    return " ".join(words)


def _plan_and_state(items: list[Item], call: Call) -> tuple[str, list[tf.Tensor]]:
    lines, state = [_header(call)], []
    for member, gradient, averaged in items:
        sparse = isinstance(gradient, SparseRows)
        lines.append(_line(member.layout) + " average" * averaged + " sparse" * sparse)
        names = member.layout.rule_arrays + (AVERAGE,) * averaged
        state += [member.weight.handle, *(member.arrays[name].handle for name in names)]
    return "\n".join(lines), state


def _eager_plan_and_state(items: list[Item], call: Call) -> tuple[str, list[tf.Tensor]]:
    """The same, kept from call to call, and with the handles as one input.

    TensorFlow spends about 5 microseconds on each input. A graph cannot be spared that, since it
    needs the separate handles to order reads and writes, and so does XLA.
    """
    device = items[0].member.device
    key = [(id(member), type(gradient), averaged) for member, gradient, averaged in items]
    if device not in call.cache or call.cache[device][0] != key:
        plan, state = _plan_and_state(items, call)
        if device.startswith("/job:localhost/") and "CPU" in device:
            state = [tf.stack(state)]
        call.cache[device] = key, plan, state
    return call.cache[device][1:]


def _arguments(items: list[Item], call: Call) -> dict[str, Any]:
    inputs: list[tf.Tensor] = []
    for member, gradient, _ in items:
        inputs += gradient if type(gradient) is SparseRows else (gradient,)
        if member.gate is not None:
            inputs.append(tf.convert_to_tensor(member.gate))
    plan, state = (_eager_plan_and_state if tf.executing_eagerly() else _plan_and_state)(
        items, call
    )
    settings = [scalars.tensor(value) for value in (*call.settings, *call.coefficients)]
    return {"state": state, "inputs": inputs, "settings": settings, "plan": plan}
