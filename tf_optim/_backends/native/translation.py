"""The stock ops that a scalar program can stand in for, and how."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_optim._backends.native.program import Cells, Program

# The translations use these, so every program must have them.
ZERO, ONE, MINUS_ONE = CONSTANTS = np.array(0.0), np.array(1.0), np.array(-1.0)

_ANY = frozenset({tf.float64, tf.float32, tf.int64, tf.bool})
_REAL = frozenset({tf.float64, tf.float32})
# TensorFlow only approximates these in float32, and a program would not give the same results.
_WIDE = frozenset({tf.float64})


class Translation(NamedTuple):
    # Takes the program, the op, and then its inputs: cells, or the values of the `fixed` ones.
    write: Callable[..., Any]
    dtypes: frozenset[tf.DType] = _ANY
    fixed: slice = slice(0)  # the inputs that must be known while tracing, such as axes


def _dtype(op: tf.Operation) -> str:
    return op.inputs[-1].dtype.name


def _each(operation: str, dtypes: frozenset[tf.DType] = _ANY, order: int = 1) -> Translation:
    return Translation(lambda p, op, *x: p.each(operation, _dtype(op), *x[::order]), dtypes)


def _with(operation: str, constant: np.ndarray, dtypes: frozenset[tf.DType]) -> Translation:
    return Translation(
        lambda p, op, x: p.each(operation, _dtype(op), x, p.constant(constant)), dtypes
    )


def _fold(operation: str, dtypes: frozenset[tf.DType] = _ANY) -> Translation:
    def write(p: Program, op: tf.Operation, x: Cells, axes: np.ndarray) -> Cells:
        result, gone = op.outputs[0], axes.ravel().tolist()
        rows = np.moveaxis(x, gone, range(-len(gone), 0)).reshape(result.shape.num_elements(), -1)
        return p.fold(operation, result.dtype.name, rows).reshape(result.shape)

    return Translation(write, dtypes, slice(1, None))


def _cast(p: Program, op: tf.Operation, x: Cells) -> Cells:
    source, target = op.inputs[0].dtype, op.outputs[0].dtype
    if target == tf.bool:
        return p.each("not_equal", source.name, x, p.constant(ZERO))
    if source.is_floating == target.is_floating:
        return p.each("copy", target.name, x) if target == tf.float32 else x
    if target.is_floating:
        return p.each("from_integer", target.name, x)
    return p.each("to_integer", source.name, x)


def _power(p: Program, op: tf.Operation, x: Cells, y: Cells) -> Cells:
    """Roots and squares are exact, as Grappler and NumPy make them."""
    exponent = tf.get_static_value(op.inputs[1]) if not y.shape else None
    if exponent == 0.5:
        return p.each("sqrt", _dtype(op), x)
    if exponent == 2:
        return p.each("multiply", _dtype(op), x, x)
    return p.each("power", _dtype(op), x, y)


def _inverse_root(p: Program, op: tf.Operation, x: Cells) -> Cells:
    return p.each("divide", _dtype(op), p.constant(ONE), p.each("sqrt", _dtype(op), x))


def _slice(p: Program, op: tf.Operation, x: Cells, *bounds: np.ndarray) -> Cells:
    names = "ellipsis", "new_axis", "shrink_axis", "begin", "end"
    masks = [op.get_attr(f"{name}_mask") for name in names]
    index: list[Any] = []
    for k, (begin, end, stride) in enumerate(zip(*bounds, strict=True)):
        ellipsis, new, shrunk, from_start, to_end = (mask >> k & 1 for mask in masks)
        span = slice(None if from_start else begin, None if to_end else end, stride)
        index.append(... if ellipsis else None if new else begin if shrunk else span)
    return x[tuple(index)]


def _reshape(p: Program, op: tf.Operation, x: Cells, *_: Any) -> Cells:
    return x.reshape(op.outputs[0].shape)


def _unpack(p: Program, op: tf.Operation, x: Cells) -> Sequence[Cells]:
    return list(np.moveaxis(x, op.get_attr("axis"), 0))


_REST = slice(1, None)
TRANSLATIONS = {
    "AddV2": _each("add"),
    "Sub": _each("subtract"),
    "Mul": _each("multiply"),
    "RealDiv": _each("divide", _REAL),
    "FloorMod": _each("modulo", _REAL),
    "Minimum": _each("minimum"),
    "Maximum": _each("maximum"),
    "Neg": _with("multiply", MINUS_ONE, _REAL),
    "Abs": _each("abs", _REAL),
    "Floor": _each("floor", _REAL),
    "Square": Translation(lambda p, op, x: p.each("multiply", _dtype(op), x, x)),
    "Pow": Translation(_power, _WIDE),
    "Rsqrt": Translation(_inverse_root, _WIDE),
    **{name: _each(name.lower(), _WIDE) for name in ("Sqrt", "Exp", "Log", "Cos", "Sinh", "Asinh")},
    "IsFinite": _each("is_finite", _REAL),
    "Equal": _each("equal"),
    "NotEqual": _each("not_equal"),
    "Less": _each("less"),
    "LessEqual": _each("less_equal"),
    "Greater": _each("less", order=-1),
    "GreaterEqual": _each("less_equal", order=-1),
    "LogicalAnd": _each("minimum"),
    "LogicalOr": _each("maximum"),
    "LogicalNot": _with("equal", ZERO, _ANY),
    "SelectV2": _each("select"),
    "Cast": Translation(_cast),
    "Sum": _fold("sum", _WIDE),
    "Min": _fold("least"),
    "Max": _fold("greatest"),
    "Identity": Translation(_reshape),
    "Reshape": Translation(_reshape, fixed=_REST),
    "ExpandDims": Translation(_reshape, fixed=_REST),
    "BroadcastTo": Translation(lambda p, op, x, shape: np.broadcast_to(x, shape), fixed=_REST),
    "Fill": Translation(lambda p, op, shape, x: np.broadcast_to(x, shape), fixed=slice(1)),
    "StridedSlice": Translation(_slice, fixed=_REST),
    "Pack": Translation(lambda p, op, *x: np.stack(x, op.get_attr("axis"))),
    "Unpack": Translation(_unpack),
    "ConcatV2": Translation(lambda p, op, *x: np.concatenate(x[:-1], x[-1]), fixed=slice(-1, None)),
}
