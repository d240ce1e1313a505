"""An optimizer's state, as people read it."""

import tensorflow as tf

from tf_optim._backends.call import Member
from tf_optim._base import scalars
from tf_optim._spec import grouping
from tf_optim._state import storage
from tf_optim._state.layout import AVERAGE, COLUMN_MOMENT, ROW_MOMENT, Layout
from tf_optim._step import state
from tf_optim._step.engine import Engine


def decoded_state(member: Member) -> dict[str, tf.Tensor]:
    values = {slot.name: storage.read_slot(member, slot) for slot in member.layout.kernel.slots}
    for name in (ROW_MOMENT, COLUMN_MOMENT, AVERAGE):
        if name in member.arrays:
            value = tf.convert_to_tensor(member.arrays[name])
            values[name] = tf.cast(value, member.layout.compute_dtype)
    return values


def _state_format(layout: Layout) -> str:
    words = [layout.state_dtype if layout.state_dtype != "float32" else layout.compute_dtype.name]
    words += ["factored"] * bool(layout.kernel.axes) + ["lazy"] * layout.lazy
    return ", ".join(words + ["gated"] * bool(layout.gate_block or layout.packed_gate))


def summary(engine: Engine) -> str:
    engine.positions([])
    layouts = [member.layout for member in engine.members]
    decay = engine.options.weight_decay
    decay = 0.0 if decay is None else float(scalars.read(decay))
    sizes = [sum(array.bytes for array in layout.arrays.values()) for layout in layouts]
    rows = [("Variable", "Shape", "Matched", "Rate", "Decay", "State", "Bytes")]
    rows += [
        (
            layout.path,
            str(layout.shape),
            "; ".join(layout.groups) or "-",
            f"{rate:.4g}",
            f"{layout.settings.get('weight_decay', decay):.4g}",
            _state_format(layout),
            f"{size:,}",
        )
        for layout, rate, size in zip(layouts, engine.next_rates(), sizes, strict=True)
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    parameters = sum(layout.tensor_shape.num_elements() for layout in layouts)
    total = (
        f"{parameters:,} parameters, {sum(sizes):,} bytes of state "
        f"({sum(sizes) / max(parameters, 1):.2f} each), {engine.backend_in_use} backend"
    )
    return "\n".join([*lines, total])


def logs(engine: Engine) -> dict[str, float]:
    """What a callback adds to the logs of `fit`. A group's rate is its variables' largest."""
    values = {
        name: float(engine.scalars[name].numpy()) for name in (state.GRAD_NORM, state.SKIPPED_STEPS)
    }
    if not engine.built:
        return values
    rates = engine.next_rates()
    for group in engine.options.all_groups:
        label = grouping.label_of(group)
        own = [rates[m.layout.index] for m in engine.members if label in m.layout.groups]
        if own:
            values[f"learning_rate/{label}"] = float(max(own))
    return values | engine.rule.logs(engine.replica().read_tuner())
