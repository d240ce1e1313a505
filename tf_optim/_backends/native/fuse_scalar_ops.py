"""Replaces the small ops behind some tensors by one, since on a GPU each of them is a launch.

The decisions of a step are written once, in stock ops. This walks back through those that
`translation.py` knows, and writes them as a program for TfOptimScalars. Whatever else it meets
becomes an input. The ops themselves stay in the graph, and run only if something else needs them.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_optim._backends.native import library, translation
from tf_optim._backends.native.program import MAX_CELLS, MAX_COUNT, Cells, Program
from tf_optim._base import compat

# One block does all the work, so a longer array is better left to a kernel of its own.
_MAX_ELEMENTS = 1 << 14
_DTYPES = tf.float64, tf.float32, tf.int64, tf.bool


def is_due() -> bool:
    """XLA fuses small ops by itself, and an eager step has already run them."""
    return not tf.executing_eagerly() and not compat.in_xla()


def fuse(values: Sequence[Any]) -> list[Any]:
    """The same values, of which those that took small ops now come from one op."""
    if not is_due():
        return list(values)
    graph, walk = tf.compat.v1.get_default_graph(), _Walk()
    own = (x for x in values if tf.is_symbolic_tensor(x) and x.graph is graph and _fits(x))
    wanted = {x.name: x for x in own if walk.back_from(x)}
    if len(walk.steps) < 2:
        return list(values)

    program = Program([*translation.CONSTANTS, *walk.constants.values()])
    cells = {name: program.constant(value) for name, value in walk.constants.items()}
    cells |= {name: program.load(x.dtype.name, x.shape) for name, x in walk.inputs.items()}
    for op, operands in walk.steps.items():
        cells |= _written(program, op, [cells[x] if isinstance(x, str) else x for x in operands])
    for name, x in wanted.items():
        program.store(x.dtype.name, cells[name])
    if len(program.constants) > MAX_COUNT or program.filled > MAX_CELLS:
        return list(values)

    with tf.control_dependencies(list(walk.waits_for)):
        outputs = library.load().ops.tf_optim_scalars(
            inputs=[tf.constant(program.constants), *walk.inputs.values()],
            program=program.text,
            Tout=[x.dtype for x in wanted.values()],
            shapes=[x.shape for x in wanted.values()],
        )
    new = {id(x): output for x, output in zip(wanted.values(), outputs, strict=True)}
    return [new.get(id(x), x) for x in values]


def _written(program: Program, op: tf.Operation, operands: list[Any]) -> dict[str, Cells]:
    results = translation.TRANSLATIONS[op.type].write(program, op, *operands)
    results = results if isinstance(results, list) else [results]
    return {x.name: np.asarray(cells) for x, cells in zip(op.outputs, results, strict=True)}


def _fits(x: tf.Tensor) -> bool:
    return x.dtype in _DTYPES and 0 < (x.shape.num_elements() or 0) <= _MAX_ELEMENTS


def _operands(op: tf.Operation) -> list[Any] | None:
    """Its inputs, with values in place of the fixed ones. None if it must stay as it is."""
    how = translation.TRANSLATIONS.get(op.type)
    if how is None or not all(map(_fits, op.outputs)):
        return None
    if op.type == "Cast" and op.get_attr("Truncate"):
        return None
    operands = list(op.inputs)
    fixed = range(len(operands))[how.fixed]
    for k, x in enumerate(operands):
        if k in fixed:
            value = tf.get_static_value(x)
            if value is None:
                return None
            operands[k] = np.asarray(value)
        elif x.dtype not in how.dtypes or not _fits(x):
            return None
    return operands


class _Walk:
    """Tensors go by their names. Each dict keeps the order in which its entries were finished."""

    def __init__(self) -> None:
        self.constants: dict[str, np.ndarray] = {}
        self.inputs: dict[str, tf.Tensor] = {}
        self.steps: dict[tf.Operation, list[Any]] = {}  # each after those that it reads
        self.waits_for: dict[tf.Operation, None] = {}

    def back_from(self, end: tf.Tensor) -> bool:
        """Takes in what leads to `end`, unless the program would only hand that on."""
        operands = _operands(end.op)
        if operands is None:
            return False
        path = [(end.op, operands)]  # and no recursion, since a user's ops may form a long chain
        while path:
            op, operands = path[-1]
            x = next((x for x in operands if isinstance(x, tf.Tensor) and self._is_new(x)), None)
            if x is None:
                path.pop()
                self.steps[op] = [x.name if isinstance(x, tf.Tensor) else x for x in operands]
                self.waits_for |= dict.fromkeys(op.control_inputs)
            elif x.op.type == "Const":
                self.constants[x.name] = np.asarray(tf.get_static_value(x))
                self.waits_for |= dict.fromkeys(x.op.control_inputs)
            elif (earlier := _operands(x.op)) is not None:
                path.append((x.op, earlier))
            else:
                self.inputs[x.name] = x
        return True

    def _is_new(self, x: tf.Tensor) -> bool:
        return x.op not in self.steps and x.name not in self.constants and x.name not in self.inputs
