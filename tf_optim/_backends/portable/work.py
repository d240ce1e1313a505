"""One variable's share of a call: its settings, and its gradient through each stage."""

import functools
from collections.abc import Callable

import tensorflow as tf

from tf_optim._backends.call import Batch, Call, Gradient, SparseRows
from tf_optim._base import scalars
from tf_optim._base.scalars import Scalar
from tf_optim._rules.base import Tensors, clamp, lerp
from tf_optim._state import random, storage
from tf_optim._state.spec import AVERAGE, GRADIENT_SUM, MARKS
from tf_optim._state.storage import Mask
from tf_optim._state.variable import VariableState


class Context:
    """A call's settings as one variable sees them."""

    def __init__(self, var_state: VariableState, batch: Batch, call: Call) -> None:
        self.var_state, self.spec, self.batch, self.call = var_state, var_state.spec, batch, call
        self.dtype = var_state.spec.compute_dtype
        self.open = storage.open_elements(var_state)

    def own(self, setting: Scalar) -> Scalar:
        """This variable's entry, still a float or a float64 tensor."""
        value = setting[self.var_state.row] if len(getattr(setting, "shape", ())) else setting
        return value if isinstance(value, tf.Tensor) else float(value)

    def value(self, setting: Scalar) -> tf.Tensor:
        """This variable's entry, in the dtype of the arithmetic."""
        value = self.own(setting)
        if isinstance(value, tf.Tensor):
            return tf.cast(value, self.dtype)
        return tf.constant(value, self.dtype)

    def noise(self, stream: int) -> storage.Noise:
        def draw() -> tf.Tensor:
            step, number = (scalars.tensor(self.own(x)) for x in (settings.step, settings.streams))
            return random.noise(seed, step, number, stream, self.spec.tensor_shape)

        settings, seed = self.call.settings, self.batch.options.seed
        return draw

    @property
    def moving(self) -> tf.Tensor:
        return tf.not_equal(scalars.tensor(self.own(self.call.settings.learning_rate)), 0)

    def advance_average(
        self, weights: tf.Tensor, rounded: Callable[[tf.Tensor], tf.Tensor] = lambda x: x
    ) -> None:
        """Moves the average towards the stored `weights`, and overwrites those if that is due."""
        settings, variable = self.call.settings, self.var_state.arrays[AVERAGE]
        weight, p = self.value(settings.average_weight), tf.cast(weights, self.dtype)
        average = tf.where(tf.equal(weight, 1), p, lerp(tf.cast(variable, self.dtype), p, weight))
        average = rounded(
            storage.encode(average, variable.dtype, self.noise(random.AVERAGE_STREAM))
        )
        first = tf.equal(scalars.tensor(self.own(settings.step)), 1)
        storage.write(variable, average, None if self.open is None else self.open | first)
        if not scalars.is_zero(settings.overwrite):
            due = tf.not_equal(scalars.tensor(self.own(settings.overwrite)), 0) & self.moving
            stored = storage.encode(average, self.spec.dtype, self.noise(random.WEIGHT_STREAM))
            storage.write(self.var_state.weight, stored, storage.both(due, self.open))


class Work(Context):
    """Works on whole arrays, with masks for closed blocks and idle rows."""

    def __init__(
        self, var_state: VariableState, gradient: Gradient, batch: Batch, call: Call
    ) -> None:
        super().__init__(var_state, batch, call)
        self.gradient = gradient
        # Without a gradient, it takes part only if an earlier micro-step gave it one.
        self.present = (
            scalars.tensor(call.live[var_state.row], tf.bool) if gradient is None else None
        )
        mask = call.row_masks.get(var_state.row)
        self.row_mask = None if mask is None else tf.not_equal(mask, 0)
        self.raw = self._load_raw()
        self.cleaned = self._clean(self.raw)
        self.listed = self._find_listed_rows()
        self.live = self.listed
        if MARKS in var_state.arrays and self.listed is not None:
            self.live = self.listed | (
                tf.not_equal(tf.convert_to_tensor(var_state.arrays[MARKS]), 0)
            )
        self.active = storage.both(storage.both(self.open, self.by_row(self.live)), self.present)

    def _load_raw(self) -> tf.Tensor:
        if self.gradient is None:
            return tf.zeros(self.spec.shape, self.dtype)
        if not isinstance(self.gradient, SparseRows):
            return tf.cast(tf.ensure_shape(self.gradient, self.spec.shape), self.dtype)
        rows = tf.cast(tf.gather(self.gradient.values, self.gradient.order), self.dtype)
        summed = tf.math.unsorted_segment_sum(rows, self.gradient.ids, self.spec.shape[0])
        return tf.ensure_shape(summed, self.spec.shape)

    def _clean(self, g: tf.Tensor) -> tf.Tensor:
        options, limit = self.batch.options, self.call.settings.saturate
        if options.zero_infs:
            g = tf.where(tf.math.is_inf(g), tf.zeros_like(g), g)
        if options.zero_nans:
            g = tf.where(tf.math.is_nan(g), tf.zeros_like(g), g)
        return clamp(g, self.value(limit)) if limit else g

    def _find_listed_rows(self) -> Mask:
        if not self.spec.lazy:
            return None
        rows = self.spec.shape[0]
        if self.row_mask is not None:
            return self.row_mask
        if self.gradient is None:
            return tf.zeros([rows], tf.bool)
        if isinstance(self.gradient, SparseRows):
            ones = tf.ones_like(self.gradient.ids, tf.float32)
            return tf.math.unsorted_segment_sum(ones, self.gradient.ids, rows) > 0
        if self.spec.skip_zero_rows:
            return tf.reduce_any(tf.reshape(tf.not_equal(self.cleaned, 0), [rows, -1]), 1)
        return None

    def by_row(self, rows: Mask) -> Mask:
        return None if rows is None else storage.by_row(rows, len(self.spec.shape))

    def scaled(self, g: tf.Tensor, factor: Scalar) -> tf.Tensor:
        return g if isinstance(factor, float) and factor == 1 else g * self.value(factor)

    def accumulated(self) -> tf.Tensor:
        """The conditioned gradient plus the earlier micro-steps."""
        g = self.scaled(self.cleaned, self.call.settings.gradient_scale)
        return self.var_state.arrays[GRADIENT_SUM] + g if self.spec.accumulates else g

    def unclipped(self) -> tf.Tensor:
        """The mean gradient, with zeros where the step does not apply."""
        g = self.scaled(self.accumulated(), 1 / self.call.settings.micro_steps)
        return g if self.active is None else tf.where(self.active, g, tf.zeros_like(g))

    def clipped_by_value(self, g: tf.Tensor) -> tf.Tensor:
        limit = self.call.settings.clip_value
        return clamp(g, self.value(limit)) if limit else g

    def clipped(self, g: tf.Tensor) -> tf.Tensor:
        return self.scaled(self.clipped_by_value(g), self.call.settings.clip_scale)

    def decay(self) -> tf.Tensor:
        """The share of the weights that is taken off."""
        settings = self.call.settings
        return self.value(self.own(settings.learning_rate) * self.own(settings.weight_decay))

    def counted(self, x: tf.Tensor) -> tf.Tensor:
        """With zeros for the elements that no sum may count."""
        return x if self.active is None else tf.where(self.active, x, tf.zeros_like(x))

    def total(self, x: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(tf.cast(self.counted(x), tf.float64))

    def read_weights(self) -> tf.Tensor:
        return tf.cast(tf.convert_to_tensor(self.var_state.weight), self.dtype)

    def read_slots(self) -> Tensors:
        return {
            slot.name: storage.read_slot(self.var_state, slot) for slot in self.spec.kernel.slots
        }

    def write(self, weights: tf.Tensor, slots: Tensors) -> None:
        noise = functools.cache(self.noise(random.SLOT_STREAM))
        for slot in self.spec.kernel.slots:
            storage.write_slot(self.var_state, slot, slots[slot.name], self.active, noise)
        self.write_weights(weights)

    def write_weights(self, weights: tf.Tensor) -> None:
        stored = storage.encode(weights, self.spec.dtype, self.noise(random.WEIGHT_STREAM))
        storage.write(self.var_state.weight, stored, storage.both(self.moving, self.active))


class RowWork(Work):
    """Works on the listed rows alone, so that a lazy step costs no more than its gradient.

    Repeated ids all get the same sum and write the same result, which keeps every shape static.
    """

    gradient: SparseRows

    @staticmethod
    def suits(var_state: VariableState, gradient: Gradient) -> bool:
        spec = var_state.spec
        plain = var_state.gate is None and not spec.accumulates and not spec.kernel.axes
        exact = spec.dtype == spec.compute_dtype and spec.state_dtype == "float32"
        by_rows = isinstance(gradient, SparseRows) and spec.lazy and not spec.is_complex
        return by_rows and plain and exact

    def _load_raw(self) -> tf.Tensor:
        values, ids, order = self.gradient
        self.first = tf.not_equal(ids, tf.concat([tf.constant([-1], tf.int64), ids], 0)[:-1])
        # XLA drops the assertion on ids. Its scatter ignores a bad one, and so must the sums.
        self._counts = self.first & (ids >= 0) & (ids < self.spec.shape[0])
        segments = tf.cumsum(tf.cast(self.first, tf.int64)) - 1
        rows = tf.cast(tf.gather(values, order), self.dtype)
        rows = tf.ensure_shape(rows, (None, *self.spec.shape[1:]))
        return tf.gather(tf.math.unsorted_segment_sum(rows, segments, tf.size(ids)), segments)

    def _find_listed_rows(self) -> Mask:
        return None

    def counted(self, x: tf.Tensor) -> tf.Tensor:
        return super().counted(tf.where(self.by_row(self._counts), x, tf.zeros_like(x)))

    def read_weights(self) -> tf.Tensor:
        return tf.gather(self.var_state.weight, self.gradient.ids)

    def read_slots(self) -> Tensors:
        arrays, ids = self.var_state.arrays, self.gradient.ids
        return {slot.name: tf.gather(arrays[slot.name], ids) for slot in self.spec.kernel.slots}

    def write(self, weights: tf.Tensor, slots: Tensors) -> None:
        ids = self.gradient.ids
        for name, rows in slots.items():
            self.var_state.arrays[name].scatter_update(tf.IndexedSlices(rows, ids))
        rows = tf.where(self.moving, weights, self.read_weights())
        self.var_state.weight.scatter_update(tf.IndexedSlices(rows, ids))
