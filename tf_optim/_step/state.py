"""Creates an optimizer's variables, and gives each replica its view of them."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_optim._backends.call import Member
from tf_optim._base import views
from tf_optim._rules.base import Slot, Tensors
from tf_optim._state import quantizer as quantizer_state
from tf_optim._state import storage
from tf_optim._state.layout import GATE, Layout, quantizer_of
from tf_optim._step import replicas
from tf_optim._step.manifest import FORMAT_VERSION
from tf_optim._step.store import Initial, Store

# Names in a checkpoint. A variable's own arrays are "<position>_<name>".
ITERATIONS, MICRO_STEP = "iterations", "micro_step"
SKIPPED_STEPS, GRAD_NORM = "skipped_steps", "grad_norm"
VERSION, LR_SCALES = "format_version", "lr_scales"
TUNER = "tuner_"

COUNTERS = {
    VERSION: np.int64(FORMAT_VERSION),
    MICRO_STEP: np.int64(0),
    SKIPPED_STEPS: np.int64(0),
    GRAD_NORM: np.float32(0),
}

# A front end's way to make a variable: (name, initial value, shape, dtype).
Factory = Callable[[str, Initial, tuple[int, ...], tf.DType], tf.Variable]


class Replica(NamedTuple):
    members: list[Member]
    scalars: dict[str, tf.Variable]  # all that belongs to no one variable

    def read(self, name: str) -> tf.Tensor:
        return tf.convert_to_tensor(self.scalars[name])

    def read_tuner(self) -> Tensors:
        names = [name for name in self.scalars if name.startswith(TUNER)]
        return {name.removeprefix(TUNER): self.read(name) for name in names}

    def local(self) -> "Replica":
        """The copies that belong to the replica that is running."""

        def own(variables: Mapping[str, tf.Variable]) -> dict[str, tf.Variable]:
            return {name: views.local(variable) for name, variable in variables.items()}

        members = [
            Member(
                m.layout,
                views.local(m.weight),
                own(m.arrays),
                views.local(m.gate),
                m.source,
            )
            for m in self.members
        ]
        return Replica(members, own(self.scalars))


def _beside(variable: tf.Variable) -> Any:
    """Places new variables with `variable`, which also keeps a partitioner from cutting them."""
    return tf.distribute.get_strategy().extended.colocate_vars_with(variable)


def create_scalars(
    store: Store, factory: Factory, values: Mapping[str, Any], anchor: tf.Variable
) -> dict[str, tf.Variable]:
    created = {}
    with _beside(anchor):
        for name, value in values.items():
            initial = functools.partial(tf.constant, value)
            variable = factory(name, initial, value.shape, tf.as_dtype(value.dtype))
            created[name] = store.add(name, variable, initial)
    return created


def create_member(store: Store, factory: Factory, source: Any, layout: Layout) -> Member:
    weight = views.unwrap(source)
    filled = {slot.name: slot for slot in layout.kernel.slots if slot.fill}
    specs = {quantizer_of(name): spec for name, spec in layout.qspecs.items()}
    arrays = {}
    with _beside(weight):
        for name, (shape, dtype) in layout.arrays.items():
            slot = filled.get(name.removesuffix("_ranges"))
            initial = functools.partial(tf.ones if name == GATE else tf.zeros, shape, dtype)
            if slot:
                initial = functools.partial(_filled, slot, layout, name)
            if name in specs:
                initial = functools.partial(tf.constant, quantizer_state.initial(specs[name]))
            label = f"{layout.index}_{name}"
            with replicas.initialized_locally(weight, initial):
                arrays[name] = store.add(label, factory(label, initial, shape, dtype), initial)
    gate = views.unwrap(source.gate) if layout.packed_gate else arrays.get(GATE)
    return Member(layout, weight, arrays, gate, source)


def _filled(slot: Slot, layout: Layout, name: str) -> tf.Tensor:
    value = tf.fill(layout.shape, tf.constant(slot.fill, layout.compute_dtype))
    return storage.encode_slot(value, slot, layout, storage.nearest(layout))[name]
