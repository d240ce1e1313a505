"""What is kept for each variable, and in which format."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import tensorflow as tf

from tf_optim._base import views
from tf_optim._config.formats import QuantizeSpec, check_container
from tf_optim._config.resolver import VariableConfig
from tf_optim._rules.base import COLUMN_MOMENT, ROW_MOMENT, Kernel, Slot
from tf_optim._state import quantizer as quantizer_state
from tf_optim._state.geometry import Geometry, geometry_of

# Smaller variables keep float32 state: they hold little memory, and are often the sensitive ones.
MIN_LOW_PRECISION_SIZE = 4096
# A group of int8 state that is any narrower would spend over a fifth of its bytes on its range.
MIN_INT8_RUN = 8

_WEIGHT_DTYPES = (tf.float32, tf.float16, tf.bfloat16, tf.float64, tf.complex64, tf.complex128)
_SLOT_DTYPES = {"bfloat16": tf.bfloat16, "int8": tf.uint8}

GRADIENT_SUM, MARKS, AVERAGE, GATE = "gradient_sum", "marks", "average", "gate"
WEIGHT, LISTED_ROWS = "weight", "listed_rows"
ACCUMULATED = (GRADIENT_SUM, MARKS, LISTED_ROWS)  # the arrays that micro-steps write


def ranges_of(slot_name: str) -> str:
    return f"{slot_name}_ranges"


def quantizer_of(tensor_name: str) -> str:
    return f"{tensor_name}_quantizer"


class ArraySpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: tf.DType

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.size


@dataclasses.dataclass(frozen=True)
class StateSpec:
    """Everything about one variable that is fixed when it arrives.

    A complex variable has the shape and dtype of its pairs of reals.
    """

    index: int
    path: str
    shape: tuple[int, ...]
    dtype: tf.DType
    kernel: Kernel
    config: VariableConfig
    is_complex: bool
    state_dtype: str
    lazy: bool
    skip_zero_rows: bool
    gate_block: tuple[int, int] | None
    packed_gate: bool
    accumulates: bool
    average_dtype: tf.DType | None
    takes_gradient: bool  # Keras's `overwrite_with_gradient`: the "gradient" is its next value
    qspecs: dict[str, QuantizeSpec]  # simulated formats, by the name of an array or WEIGHT

    @functools.cached_property
    def geometry(self) -> Geometry:
        return geometry_of(
            self.shape, self.gate_block, self.lazy or self.packed_gate or self.rowwise
        )

    @property
    def needs_row_mask(self) -> bool:
        """Whether its rule also runs on rows that a sparse gradient does not list, differently."""
        has_rows = bool(self.shape) and 0 not in self.shape and not self.takes_gradient
        return self.config.rule.skips_unlisted_rows and has_rows and not self.lazy

    @property
    def rowwise(self) -> bool:
        return any(slot.by_row for slot in self.kernel.slots)

    @functools.cached_property
    def tensor_shape(self) -> tf.TensorShape:
        return tf.TensorShape(self.shape)

    @property
    def compute_dtype(self) -> tf.DType:
        return tf.float64 if self.dtype == tf.float64 else tf.float32

    def slot_dtype(self, slot: Slot) -> tf.DType:
        exact = slot.exact or slot.by_row or self.state_dtype == "float32"
        return self.compute_dtype if exact else _SLOT_DTYPES[self.state_dtype]

    @functools.cached_property
    def arrays(self) -> dict[str, ArraySpec]:
        """The state, in the order in which the native ops take it."""
        arrays = {}
        for slot in self.kernel.slots:
            arrays[slot.name] = ArraySpec(
                self.shape[:1] if slot.by_row else self.shape, self.slot_dtype(slot)
            )
            if self.slot_dtype(slot) == tf.uint8:
                arrays[ranges_of(slot.name)] = ArraySpec((self.geometry.groups,), tf.int16)
        if self.kernel.axes:
            for name, axis in zip((ROW_MOMENT, COLUMN_MOMENT), self.kernel.axes[::-1], strict=True):
                kept = self.shape[:axis] + self.shape[axis + 1 :]
                arrays[name] = ArraySpec(kept, self.compute_dtype)
        if self.accumulates:
            arrays[GRADIENT_SUM] = ArraySpec(self.shape, self.compute_dtype)
            if self.lazy:
                arrays[MARKS] = ArraySpec(self.shape[:1], tf.uint8)
            elif self.needs_row_mask:
                arrays[LISTED_ROWS] = ArraySpec(self.shape[:1], tf.uint8)
        if self.average_dtype:
            arrays[AVERAGE] = ArraySpec(self.shape, self.average_dtype)
        if self.gate_block:
            arrays[GATE] = ArraySpec(self.geometry.gate_shape, tf.float32)
        for name in self.qspecs:
            arrays[quantizer_of(name)] = ArraySpec(quantizer_state.SHAPE, tf.int64)
        return arrays

    @property
    def cuts(self) -> dict[str, list[int]]:
        """What gives the arrays their meaning, beyond their shapes."""
        grouped = self.state_dtype == "int8" and bool(self.kernel.slots)
        cuts = {
            "gate_block": self.gate_block,
            "int8_runs": (self.geometry.cols, self.geometry.run) if grouped else None,
            "axes": self.kernel.axes,
        }
        return {name: list(pair) for name, pair in cuts.items() if pair}

    @functools.cached_property
    def rounds_at_random(self) -> bool:
        dtypes = [self.dtype, *(array.dtype for array in self.arrays.values())]
        return self.state_dtype != "float32" or tf.float16 in dtypes or tf.bfloat16 in dtypes

    @functools.cached_property
    def rule_arrays(self) -> tuple[str, ...]:
        """The names of the arrays that every call of a native op takes."""
        others = AVERAGE, GATE, LISTED_ROWS, *map(quantizer_of, self.qspecs)
        return tuple(name for name in self.arrays if name not in others)


def _with_qspecs(spec: StateSpec) -> StateSpec:
    options, averaging = spec.config.options, spec.config.averaging
    names = spec.kernel.qspec_options() | {WEIGHT: "param_qspec", AVERAGE: "ema_qspec"}
    qspecs = {}
    for name, option in names.items():
        qspec = (
            getattr(averaging or options, option) if name == AVERAGE else getattr(options, option)
        )
        if qspec is not None and not spec.takes_gradient:
            dtype = spec.dtype if name == WEIGHT else spec.arrays[name].dtype
            check_container(option, qspec, dtype, f"the '{name}' of '{spec.path}'")
            qspecs[name] = qspec
    return dataclasses.replace(spec, qspecs=qspecs) if qspecs else spec


def make_spec(index: int, variable: Any, config: VariableConfig) -> StateSpec:
    path, dtype = views.path_of(variable), tf.as_dtype(variable.dtype)
    if dtype not in _WEIGHT_DTYPES:
        raise ValueError(f"Variable '{path}' is {dtype.name}; only floats can be trained.")
    if not tf.TensorShape(variable.shape).is_fully_defined():
        raise ValueError(f"Variable '{path}' has no fixed shape: {variable.shape}.")
    is_complex, options, settings = dtype.is_complex, config.options, config.settings
    shape, dtype = tuple(variable.shape) + (2,) * is_complex, dtype.real_dtype
    takes_gradient = bool(getattr(variable, "overwrite_with_gradient", False))
    rank = 0 if takes_gradient or 0 in shape else len(shape)  # for the purpose of rows and blocks
    packed_gate = options.gated and rank > 0 and _has_packed_gate(variable, path)
    gate_block = settings.get("gate_block") if rank >= 2 else None
    if packed_gate and gate_block:
        raise ValueError(f"Variable '{path}' has both a `gate` attribute and a `gate_block`.")
    lazy = rank > 0 and settings.get("lazy", options.lazy)
    if not takes_gradient:
        real_shape = shape if rank and not is_complex else ()
        config = config._replace(rule=config.rule.for_variable(path, real_shape, settings))
    rowwise = rank >= 2 and settings.get("rowwise", options.rowwise)  # a vector's rows are weights
    rule = config.rule.with_group(settings)
    kernel = rule.rowwise_kernel(shape) if rowwise else rule.kernel(shape)

    state_dtype = settings.get("state_dtype", options.state_dtype)
    if rowwise and all(slot.by_row for slot in kernel.slots):
        state_dtype = "float32"
    narrow = geometry_of(shape, gate_block, lazy or packed_gate or rowwise).run < MIN_INT8_RUN
    if math.prod(shape) < MIN_LOW_PRECISION_SIZE or (state_dtype == "int8" and narrow):
        state_dtype = "float32"
    averaging = None if takes_gradient else config.averaging
    spec = StateSpec(
        index=index,
        path=path,
        shape=shape,
        dtype=dtype,
        kernel=Kernel("", (), ()) if takes_gradient else kernel,
        config=config,
        is_complex=is_complex,
        state_dtype=state_dtype,
        lazy=lazy,
        skip_zero_rows=lazy and "lazy" in settings,
        gate_block=gate_block,
        packed_gate=packed_gate,
        accumulates=options.micro_steps > 1,
        average_dtype=tf.as_dtype(averaging.ema_dtype or dtype) if averaging else None,
        takes_gradient=takes_gradient,
        qspecs={},
    )
    return _with_qspecs(spec)


def _has_packed_gate(variable: Any, path: str) -> bool:
    gate = getattr(variable, "gate", None)
    if gate is None:
        return False
    shape = tuple(variable.shape)
    if len(shape) != 3 or tuple(gate.shape) != shape[:1] or tf.as_dtype(gate.dtype) != tf.float32:
        raise ValueError(
            f"Variable '{path}' has a `gate`, so it must be [blocks, b, b] and the gate float32 "
            f"[blocks]. Got {list(shape)} and {tf.as_dtype(gate.dtype).name} {list(gate.shape)}."
        )
    return True
