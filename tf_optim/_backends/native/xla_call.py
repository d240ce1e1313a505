"""A step's call inside a function that XLA compiles. cc/ops/xla_handler.cc is the other end.

It reads the state, hands it to a custom call whose results alias it, and assigns those. XLA then
updates each variable in place. The results are the sums, a scratch buffer, and the new state.
"""

from collections.abc import Sequence

import tensorflow as tf

from tf_optim._backends.call import SUM_COUNT, SparseRows
from tf_optim._backends.native import core, library
from tf_optim._base import compat

_TYPES = {
    tf.float32: "f32",
    tf.float16: "f16",
    tf.bfloat16: "bf16",
    tf.float64: "f64",
    tf.uint8: "ui8",
    tf.int16: "i16",
    tf.int64: "i64",
}
_PADDING_ROW = tf.int64.max  # kPaddingRow
_MOST_ROWS = 1 << 31  # stands in for a number of rows that the trace leaves open


def fixed_dense(gradient: tf.Tensor, shape: Sequence[int]) -> tf.Tensor:
    """With a shape that XLA knows when it compiles, and checks then."""
    if gradient.shape.is_fully_defined():
        return gradient
    gradient = tf.ensure_shape(gradient, [None] * len(shape))
    for axis in range(len(shape)):
        gradient = compat.xla_padded(gradient, axis)
    return tf.ensure_shape(gradient, shape)


def fixed_rows(rows: SparseRows, shape: Sequence[int]) -> SparseRows:
    """A custom call cannot take a number of rows that depends on data, such as `unique` leaves.

    So the rows are extended to their bound, with entries that stand for no row.
    """
    if all(x.shape.is_fully_defined() for x in rows):
        return rows
    ids, order = (compat.xla_padded(x, 0) for x in (rows.ids, rows.order))
    count = tf.size(ids)
    is_listed = tf.range(count) < tf.size(rows.ids)
    ids, order = (tf.where(is_listed, x, tf.constant(_PADDING_ROW, tf.int64)) for x in (ids, order))
    values = tf.reshape(compat.xla_padded(rows.values, 0), [count, *shape[1:]])
    ids, order = (tf.ensure_shape(x, values.shape[:1]) for x in (ids, order))
    return SparseRows(values, ids, order)


def run(
    phase: str,
    state: Sequence[tf.Variable],
    inputs: Sequence[tf.Tensor],
    settings: Sequence[tf.Tensor],
    plan: str,
    size: int,
) -> tf.Tensor:
    """`phase` is "measure" or "apply". Only a sparse gradient's number of rows may be open."""
    values = [tf.raw_ops.ReadVariableOp(resource=v.handle, dtype=v.dtype) for v in state]
    arrays = (map(_largest, tensors) for tensors in (values, inputs, settings))
    scratch_bytes = library.load().core.scratch_bytes(phase, core.call_texts(plan, *arrays))
    written = values if phase == "apply" else []
    results = [
        tf.TensorSpec([size, SUM_COUNT], tf.float64),
        tf.TensorSpec([scratch_bytes], tf.uint8),
    ]
    escaped = plan.replace("\n", "\\n")  # a plan that parses holds no quote or backslash
    attributes = (
        f'plan = "{escaped}", apply = {int(phase == "apply")} : i64, '
        f"state_count = {len(state)} : i64, setting_count = {len(settings)} : i64"
    )
    operands, results = [*values, *inputs, *settings], [*results, *written]
    module = _module(operands, results, attributes, len(written))
    sums, _, *updated = compat.xla_call_module(module, operands, results)
    for variable, value in zip(state, updated, strict=False):
        tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)
    return sums


def _largest(x: tf.Tensor) -> tuple[str, list[int]]:
    return x.dtype.name, [_MOST_ROWS if length is None else length for length in x.shape]


def _type(x: tf.Tensor | tf.TensorSpec) -> str:
    lengths = ["?" if length is None else str(length) for length in x.shape]
    return f"tensor<{'x'.join([*lengths, _TYPES[x.dtype]])}>"


def _row_major(x: tf.Tensor | tf.TensorSpec) -> str:
    """Without a layout, XLA may hand over a transposed gradient."""
    rank = x.shape.rank
    return f"dense<{[*reversed(range(rank))] if rank else ''}> : tensor<{rank}xindex>"


def _module(
    operands: Sequence[tf.Tensor], results: Sequence[tf.TensorSpec], attributes: str, aliased: int
) -> str:
    """StableHLO text. The last `aliased` results share the memory of the first operands."""
    join = ", ".join
    names = [f"%x{k}" for k in range(len(operands))]
    parameters = join(f"{name}: {_type(x)}" for name, x in zip(names, operands, strict=True))
    returned = join(map(_type, results))
    aliases = join(
        f"#stablehlo.output_operand_alias<output_tuple_indices = [{len(results) - aliased + k}], "
        f"operand_index = {k}, operand_tuple_indices = []>"
        for k in range(aliased)
    )
    is_open = not all(x.shape.is_fully_defined() for x in operands)
    # XlaCallModule fills in open dimensions only for a module with JAX's attribute. And TensorFlow
    # 2.17 knows a typed call only by `mhlo.backend_config`, not yet by `api_version = 4`.
    return f"""
module @tf_optim attributes {{jax.uses_shape_polymorphism = {str(is_open).lower()}}} {{
  func.func public @main({parameters}) -> ({returned}) {{
    %y:{len(results)} = stablehlo.custom_call @tf_optim_step({join(names)}) {{
      mhlo.backend_config = {{{attributes}}},
      operand_layouts = [{join(map(_row_major, operands))}],
      result_layouts = [{join(map(_row_major, results))}],
      output_operand_aliases = [{aliases}]
    }} : ({join(map(_type, operands))}) -> ({returned})
    return {join(f"%y#{k}" for k in range(len(results)))} : {returned}
  }}
}}"""
