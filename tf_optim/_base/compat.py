"""Every private name of TensorFlow and Keras that this package relies on.

Nothing here is read with a default, so a name that a release drops fails by name, and
tests/base/test_compat.py exercises each one. The adapters also override the underscored methods
that Keras documents for subclasses; `_keras/extension_points.py` lists those.
"""

import contextlib
import ctypes
import inspect
import itertools
import os
import posixpath
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.distribute import distribute_lib, input_lib, values, values_util
from tensorflow.python.eager import context, execute
from tensorflow.python.framework import auto_control_deps, func_graph
from tensorflow.python.framework.ops import EagerTensor
from tensorflow.python.saved_model import save_context
from tensorflow.python.util import function_utils

Trackable: Any = tf.__internal__.tracking.Trackable
if TYPE_CHECKING:  # mypy accepts any attribute on a class with an untyped base
    _BranchBase = object
else:
    _BranchBase = Trackable

# Where code runs


def in_xla() -> bool:
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


def in_export() -> bool:
    """Whether `tf.saved_model.save` is running."""
    return save_context.in_save_context()


@contextlib.contextmanager
def outside_traces(*, plain: bool = False) -> Iterator[None]:
    """A scope in which variables can be made, also while a function is traced a second time.

    `plain` also keeps a strategy from mirroring or placing them.
    """
    with tf.init_scope():
        graph = tf.compat.v1.get_default_graph()
        creators = graph._variable_creator_stack
        graph._variable_creator_stack = [
            entry
            for entry in creators
            if not plain and "polymorphic_function" not in str(entry[1].__module__)
        ]
        try:
            yield
        finally:
            graph._variable_creator_stack = creators


def kinds_of(values: Sequence[Any]) -> tuple[list[Any], list[int]] | None:
    """The shapes and dtype numbers of eager tensors, ten times as fast as their attributes."""
    if set(map(type, values)) != {EagerTensor}:
        return None
    return [*map(EagerTensor._shape_tuple, values)], [*map(EagerTensor._datatype_enum, values)]


def split_tensors(values: Sequence[Any]) -> tuple[list[tf.Tensor], list[Any]]:
    """The eager tensors among `values`, and for each value something hashable that tells its kind.

    That is a tensor's dtype, a float itself, and the identity of anything else.
    """
    dtype_of = EagerTensor._datatype_enum
    kinds = [
        dtype_of(x) if type(x) is EagerTensor else (x,) if type(x) is float else id(x)
        for x in values
    ]
    return [x for x in values if type(x) is EagerTensor], kinds


def unoptimized(function: Any) -> Callable[[Sequence[tf.Tensor]], None]:
    """A cheap way to call a concrete function that has no results. Grappler does not rewrite it."""
    captured, name = function.captured_inputs, function.name
    attributes = "config_proto", function_utils.get_disabled_rewriter_config(), "executor_type", ""

    def call(tensors: Sequence[tf.Tensor], keep_alive: Any = function) -> None:
        execute.execute(name, 0, [*tensors, *captured], attributes, context.context())

    return call


def capture_at_each_call(
    key: int, handle: Callable[[], tf.Tensor]
) -> list[tuple[tf.Graph, tf.Tensor]]:
    """Makes the function that is being traced call `handle` wherever it is itself called.

    Returns the resource's tensor in that function, and then in each open `cond` or `while`.
    """
    graphs, tensor = _call_time_value(key, handle, tf.TensorSpec([], tf.resource))
    return [(graph, graph.capture(tensor)) for graph in graphs]


def before_each_call(key: Hashable, hook: Callable[[], None]) -> None:
    """Makes the function that is being traced run `hook` in Python wherever it is called."""

    with tf.init_scope():
        unused = tf.constant(0.0)  # an export's signature counts on one tensor for each capture

    def value() -> tf.Tensor:
        hook()
        return unused

    _call_time_value(key, value, tf.TensorSpec([]))


def _call_time_value(
    key: Hashable, closure: Callable[[], Any], spec: Any
) -> tuple[list[tf.Graph], Any]:
    graphs = [tf.compat.v1.get_default_graph()]
    while graphs[0].is_control_flow_graph:  # which can only capture what its function has
        graphs.insert(0, graphs[0].outer_graph)
    with graphs[0].as_default(), tf.control_dependencies(None):
        value = graphs[0].capture_call_time_value(closure, spec, key)
    graphs[0].function_captures.by_ref_external[key] = closure  # the stock wrapper knows no export
    return graphs, value


def inlined_in_order(work: Callable[[], Any]) -> tf.Operation:
    """Adds ops to a TensorFlow 1 graph, ordered as in a function. Returns one that runs them all.

    A real `tf.function` would start the eager runtime, which takes the GPUs from a session.
    """

    def traced() -> None:
        work()

    graph = func_graph.func_graph_from_py_func("step", traced, (), {})
    captured = {inner.name: tf.convert_to_tensor(outer) for outer, inner in graph.captures}
    with tf.control_dependencies(list(captured.values())):
        ends = [op.name for op in graph.control_outputs]
        return tf.group(
            tf.graph_util.import_graph_def(graph.as_graph_def(), captured, ends, "step")
        )


def on_ordering(resolve: Callable[[tf.Operation, Any, Any], bool]) -> None:
    """`resolve` may add to the resources that an op of any trace reads and writes."""
    auto_control_deps.register_acd_resource_resolver(resolve)


# XLA


def xla_ffi_api() -> ctypes.c_void_p:
    """The address of XLA's C interface. tensorflow-cpu exports only its C++ getter."""
    library = ctypes.CDLL(os.path.join(tf.sysconfig.get_lib(), "libtensorflow_cc.so.2"))
    getter = library["_ZN3xla3ffi12GetXlaFfiApiEv"]
    getter.restype = ctypes.c_void_p
    return ctypes.c_void_p(getter())


def xla_call_module(
    text: str, operands: Sequence[tf.Tensor], results: Sequence[tf.TensorSpec]
) -> Sequence[tf.Tensor]:
    """Calls a module of StableHLO, on whatever device the function is compiled for."""
    return xla.call_module(
        operands,
        version=9,
        module=text,
        Tout=[result.dtype for result in results],
        Sout=[result.shape for result in results],
        platforms=["CPU"],
        disabled_checks=[xla.call_module_disable_check_platform()],
    )


def xla_padded(x: tf.Tensor, axis: int) -> tf.Tensor:
    """If the length of an axis depends on data, extends it to its bound with unspecified values."""
    padded = xla.remove_dynamic_dimension_size(x, axis)
    padded.set_shape([None if k == axis else length for k, length in enumerate(x.shape)])
    return padded


# Variables and replicas


def never_merges() -> bool:
    """Whether the active strategy runs its replicas apart, as it does GPUs under XLA."""
    return tf.__internal__.distribute.strategy_supports_no_merge_call()


def unique_key(variable: tf.Variable) -> str:
    """The same for a variable and for its copy on each replica."""
    holder = variable
    is_whole = isinstance(variable, tf.distribute.DistributedValues)
    if not is_whole and not hasattr(variable, "_distributed_container"):
        holder = variable.handle
    if hasattr(holder, "_distributed_container"):  # which only a replica's copy has
        variable = holder._distributed_container()
    return variable._unique_id


def running_copy(variable: tf.distribute.DistributedValues) -> tf.Variable:
    """The copy of the running replica, or outside a replica the first one."""
    return variable._get_on_device_or_primary()


def for_each_copy(create: Callable[..., tf.Variable]) -> contextlib.AbstractContextManager[Any]:
    """Like `tf.variable_creator_scope`, but `create` runs after the strategy, for each copy."""
    return tf.compat.v1.get_default_graph()._variable_creator_scope(create, priority=50)


def merged(function: Callable[[], Any]) -> Any:
    """Calls `function` once for all replicas, where the strategy has them merge."""
    strategy = tf.distribute.get_strategy()
    return tf.__internal__.distribute.interim.maybe_merge_call(lambda _: function(), strategy)


@contextlib.contextmanager
def updating_own_copy() -> Iterator[None]:
    """The context of `strategy.extended.update`, for the running replica alone."""
    if not tf.distribute.has_strategy() or tf.distribute.in_cross_replica_context():
        yield
        return
    replica = values_util.get_current_replica_id_as_int()
    mode = distribute_lib._CrossReplicaThreadMode(tf.distribute.get_strategy())
    distribute_lib._push_per_thread_mode(mode)
    try:
        with distribute_lib.UpdateContext(replica or 0):
            yield
    finally:
        distribute_lib._pop_per_thread_mode()


def replica_id() -> int:
    """Of the running replica, among those of this worker."""
    return values_util.get_current_replica_id_as_int()


def is_shuffled(dataset: tf.data.Dataset) -> bool:
    return "Shuffle" in type(dataset).__name__ or any(map(is_shuffled, dataset._inputs()))


DistributedDataset: Any = input_lib.DistributedDataset
_PerReplica: Any = values.PerReplica
_CompositeTensor: Any = tf.__internal__.CompositeTensor


class LazyPerReplica(_PerReplica):
    """A value for each replica, which `read` gives when they are first needed."""

    def read(self) -> tuple[Any, ...]:
        raise NotImplementedError

    @property
    def _values(self) -> tuple[Any, ...]:
        return self.read()


class IteratorStandIn(_CompositeTensor):
    """Stands for a distributed iterator, which it becomes as the argument of a `tf.function`."""

    _stock: Any

    def stock(self) -> Any:
        """The iterator, ready to be read."""
        raise NotImplementedError

    def get_next(self, name: str | None = None) -> Any:
        return self.stock().get_next(name)

    def get_next_as_optional(self) -> Any:
        return self.stock().get_next_as_optional()

    element_spec = property(lambda self: self._stock.element_spec)
    _type_spec = property(lambda self: self._stock._type_spec)
    _iterators = property(lambda self: self.stock()._iterators)


def sharded(shards: Sequence[tf.Variable], name: str) -> Any:
    return tf.__internal__.distribute.ShardedVariable(list(shards), name=name)


def is_sharded(variable: Any) -> bool:
    return isinstance(variable, tf.__internal__.distribute.ShardedVariable)


# Checkpoints


class Branch(_BranchBase):
    """An object in a checkpoint whose children are worked out whenever they are asked for."""

    def checkpoint_children(self, exporting: bool) -> dict[str, Any]:
        raise NotImplementedError

    def restored_child(self, name: str, children: Mapping[str, Any]) -> Any:
        """What a checkpoint's child of this name is restored into, or None."""
        return children.get(name)

    def _trackable_children(self, save_type: Any = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        Trackable._maybe_initialize_trackable(self)
        return self.checkpoint_children(save_type == "savedmodel")

    def _lookup_dependency(self, name: str, cached_dependencies: Any = None) -> Any:
        if cached_dependencies is None:  # only a restore passes the children
            return Trackable._lookup_dependency(self, name)
        return self.restored_child(name, cached_dependencies)

    def _create_or_restore_slot_variable(self, *args: Any, **kwargs: Any) -> None:
        """A checkpoint offers its slots here. Ours are empty, and a stock optimizer's not ours."""


class ExportedText(Trackable):
    """Saved as a `PythonState` is, which a SavedModel would warn of when saved and when loaded."""

    def __init__(self, write: Callable[[], str]) -> None:
        self._write = tf.autograph.experimental.do_not_convert(write)

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        return {"py_state": tf.constant(self._write())}

    def _restore_from_tensors(self, restored_tensors: Any) -> tf.Operation:
        return tf.no_op()


class RestoreProbe(Trackable):
    """Takes the place of a saved variable, and calls `callback` after Python state is restored."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        return {"VARIABLE_VALUE": tf.constant(0, tf.int64)}

    def _restore_from_tensors(self, restored_tensors: Any) -> tf.Operation:
        self._callback()
        return tf.no_op()


def tracked(trackable: Any) -> dict[str, Any]:
    """What was attached to an object in the usual ways."""
    return Trackable._trackable_children(trackable)


class Restore:
    """A restore that has reached `branch`, and has left that branch's children to it.

    It can be made once every object is bound, which holds when Python state is deserialized.
    """

    def __init__(self, branch: Any) -> None:
        position = next(itertools.chain(*branch._deferred_dependencies.values()))
        branch._deferred_dependencies.clear()
        checkpoint = position.checkpoint
        self._checkpoint = weakref.ref(checkpoint)
        self.objects: Mapping[int, Any] = checkpoint.object_by_proto_id  # which goes on filling
        nodes = checkpoint.object_graph_proto.nodes
        node = nodes[next(k for k, bound in self.objects.items() if bound is branch)]
        self.slot_owners = [slot.original_variable_node_id for slot in node.slot_variables]
        self._path = checkpoint.save_path_string
        self._keys = {
            child.local_name: nodes[child.node_id].attributes[0].checkpoint_key
            for child in node.children
            if nodes[child.node_id].attributes
        }
        self._kept = [branch]
        for child in node.children:
            self._kept.append(Trackable())
            if child.node_id not in self.objects:
                position.create_child_position(child.node_id).bind_object(self._kept[-1])
                self._kept[-1]._maybe_initialize_trackable()
                self._kept[-1]._update_uid = checkpoint.restore_uid

    def read(self) -> dict[str, np.ndarray]:
        reader = tf.train.load_checkpoint(self._path)
        return {name: np.asarray(reader.get_tensor(key)) for name, key in self._keys.items()}

    def count_as_restored(self, objects: Iterable[Any]) -> None:
        """Keeps the restore's `assert_consumed` from missing these."""
        checkpoint = self._checkpoint()
        if checkpoint is not None:
            checkpoint.object_by_proto_id.update({-id(each): each for each in objects})

    def add_ops(self, ops: list[tf.Operation]) -> bool:
        """In a TensorFlow 1 graph, hands ops to the restore's status, if that still exists."""
        checkpoint = self._checkpoint()
        if checkpoint is not None:
            checkpoint.new_restore_ops(ops)
        return checkpoint is not None


# Keras


def strategy_of(optimizer: Any) -> tf.distribute.Strategy | None:
    """The strategy in whose scope any stock optimizer was made."""
    return optimizer._distribution_strategy


def sublayers(layer: Any) -> list[Any]:
    return list(layer._flatten_layers())


def child_layers(layer: Any) -> list[Any]:
    return list(layer._flatten_layers(include_self=False, recursive=False))


def own_parameters(layer: Any) -> list[Any]:
    """The variables that a layer itself made to be trained, even if they are frozen now."""
    is_keras3 = "_trainable_variables" in vars(layer)
    return list(layer._trainable_variables if is_keras3 else layer._trainable_weights)


def is_functional(layer: Any) -> bool:
    """Neither Keras exports the class of a model that is a graph of layers."""
    return any(base.__name__ == "Functional" for base in type(layer).__mro__)


def take_over_activity_loss(wrapper: Any, layer: Any) -> None:
    """Keras 2 would go on reporting the symbolic loss of the model that first called `layer`."""
    wrapper._activity_regularizer = layer.activity_regularizer
    layer._losses.clear()


def accept_tensor_logs(callback: Any) -> None:
    """Spares Keras 2 a copy of the logs after each batch."""
    callback._supports_tf_logs = True


def entry_beside(store: Any, relative_path: str) -> dict[str, np.ndarray]:
    """The arrays of another object in the Keras 3 file that `store` is reading."""
    here = store._h5_entry_path
    there = posixpath.normpath(posixpath.join("/", here, relative_path)).lstrip("/")
    try:
        entry = store.get(there)
        return {name: entry[name] for name in entry.keys()}  # noqa: SIM118 (it cannot iterate)
    finally:
        store.get(here)


def keras2_group(store: Any) -> Any:
    """The HDF5 group behind tf_keras's `store`, or None if it is no file."""
    group = store._group if type(store).__name__ == "H5Entry" else store
    return group if type(group).__module__.startswith("h5py.") else None


def keras3_hdf5(store: Any) -> Any:
    """The HDF5 file behind Keras 3's `store`, or None if it has none."""
    return store.h5_file if is_keras3_file(store) and "H5" in type(store).__name__ else None


def is_keras3_file(store: Any) -> bool:
    return type(store).__module__.startswith("keras.")


def can_read_beside(store: Any) -> bool:
    """Older versions of Keras 3 hand over one entry, and not the file."""
    return type(store).__name__.endswith("H5IOStore")


def _field(name: str) -> Any:
    def write(self: Any, value: Any) -> None:
        object.__setattr__(self.optimizer, name, value)  # with no tracking

    return property(lambda self: getattr(self.optimizer, name), write)


class Keras3Fields:
    """What a Keras 3 optimizer keeps."""

    counter = _field("_iterations")
    learning_rate = _field("_learning_rate")
    own_variables = _field("_variables")
    trainable_variables = _field("_trainable_variables")
    indices = _field("_trainable_variables_indices")

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer

    def track(self, variable: Any) -> None:
        self.optimizer._track_variable(variable)

    def key(self, variable: Any) -> Any:
        return self.optimizer._var_key(variable)


# Keras 3's trainer

COMPILED_LOSS = "_compile_loss"
ADDED_LOSS = "_aggregate_additional_loss"  # the method that scales each result of `add_loss`


@contextlib.contextmanager
def compiled_losses_wrapped(model: Any, wrap: Callable[..., Any]) -> Iterator[None]:
    """Replaces each loss that `compile` was given by `wrap(loss, is_logged=...)`."""
    compiled = getattr(model, COMPILED_LOSS)

    def replace(new: Callable[[Any], Any]) -> None:
        if compiled is not None and compiled.built:
            compiled._flat_losses = [x._replace(loss=new(x.loss)) for x in compiled._flat_losses]

    def wrap_all() -> None:
        replace(lambda loss: wrap(loss, is_logged=bool(compiled.metrics)))

    def build(*args: Any) -> None:
        type(compiled).build(compiled, *args)
        wrap_all()

    held = {} if compiled is None else vars(compiled)
    held["build"] = build
    wrap_all()
    try:
        yield
    finally:
        del held["build"]
        replace(lambda loss: loss.__wrapped__)


def mask_of(tensor: Any) -> Any:
    return tensor._keras_mask if hasattr(tensor, "_keras_mask") else None


def masked(tensor: tf.Tensor, mask: Any) -> tf.Tensor:
    if mask is not None:
        tensor._keras_mask = mask
    return tensor


def build_for_training(model: Any, batch_spec: Any) -> None:
    """Without a strategy, `fit` leaves the optimizer and the metrics to its first step."""
    if model._distribute_strategy is None:
        model._symbolic_build(data_batch=batch_spec)


class Keras2Fields:
    """What an optimizer of tf_keras's default family keeps."""

    LEARNING_RATE = "_learning_rate"
    TRACKED = (
        *("_variables", "_iterations", LEARNING_RATE, "_index_dict", "_sharded_variable_builders"),
    )

    counter = _field("_iterations")
    learning_rate = _field(LEARNING_RATE)
    own_variables = _field("_variables")
    built = _field("_built")
    wrapped = _field("_is_wrapped_by_loss_scale_optimizer")

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer

    def without_default_strategy(self) -> dict[str, Any]:
        """Attributes for a copy. No strategy can be pickled."""
        is_default = strategy_of(self.optimizer) is distribute_lib._get_default_strategy()
        return {"_distribution_strategy": None} if is_default else {}

    def for_saved_model(self) -> dict[str, Any]:
        """A load makes a stock optimizer in its place, and needs values for all that that has."""
        listed = tf.__internal__.tracking.wrap([self.counter])
        return {"_iterations": self.counter, "_variables": listed}

    def count_indexed(self) -> int:
        return len(self.optimizer._index_dict) if "_index_dict" in vars(self.optimizer) else 0

    def loss_scale_variables(self) -> dict[str, tf.Variable]:
        """Those of a wrapper with a dynamic scale, which hangs them on the optimizer inside."""
        children = tracked(self.optimizer)
        return children["loss_scale"]._trackable_children() if "loss_scale" in children else {}


class V2Fields:
    """What an OptimizerV2 keeps."""

    COUNTER = "_iterations"
    COUNTERS_IN_CHECKPOINTS = ("iter", "_iterations")  # the second is the newer classes'

    counter = _field(COUNTER)
    name = _field("_name")
    hypers = _field("_hyper")
    hypers_created = _field("_hypers_created")
    own_variables = _field("_weights")
    initial_decay = _field("_initial_decay")
    wrapped = _field("_is_wrapped_by_loss_scale_optimizer")

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer

    def hypers_so_far(self) -> Mapping[str, Any]:
        """Also within the stock constructor."""
        return self.hypers if "_hyper" in vars(self.optimizer) else {}

    def without_slots(self, own_variables: list[tf.Variable]) -> dict[str, Any]:
        """Attributes for a copy that will create its slots again."""
        return {"_slots": {}, "_slot_names": [], "_weights": own_variables}

    def track_in_session(self, keras: Any, variable: tf.Variable) -> None:
        """Lets Keras initialize a variable of a TensorFlow 1 graph."""
        keras.__internal__.backend.track_variable(variable)

    def session(self, keras: Any) -> tf.compat.v1.Session:
        return inspect.getmodule(keras.backend.batch_get_value).get_session()  # type: ignore[union-attr]


# What the constructors of stock OptimizerV2 classes store for their own methods, by our setting.
V2_ATTRIBUTES = {
    "_initial_accumulator_value": "initial_accumulator_value",
    "_l2_shrinkage_regularization_strength": "l2_shrinkage_regularization_strength",
}


class V2WrapperFields:
    """What tf_keras's LossScaleOptimizer keeps."""

    INNER = "_optimizer"

    def __init__(self, wrapper: Any) -> None:
        self._scale = wrapper._loss_scale

    def scale_and_count(self) -> tuple[tf.Variable, tf.Variable]:
        return self._scale.current_loss_scale, self._scale.counter

    def add_counter(self, name: str) -> tf.Variable:
        return self._scale._add_weight(name, 0, tf.int64)


class StockState(NamedTuple):
    """What a stock optimizer of any Keras holds."""

    attributes: dict[str, Any]  # by their names without a leading underscore
    calls: int
    arrays: dict[str, dict[str, Any]]  # by a variable's key, and then by the name of a list or slot
    variables: list[Any]  # empty unless it records them
    undecayed_names: Any
    undecayed_keys: set[str]


def read_stock(optimizer: Any, kind: str, lists: Iterable[str]) -> StockState:
    """`kind` is the name of its family's front end.

    `lists` names the attributes that may hold one array per variable. Which of them exist depends
    on the settings, and on whether the optimizer is built, as do those for exclusions.
    """
    if kind == "legacy":
        optimizer._create_hypers()  # runs a checkpoint's deferred restore
    held = {name.lstrip("_"): value for name, value in vars(optimizer).items()}
    if kind == "legacy":
        calls = int(optimizer.iterations.numpy())
        return StockState(held | optimizer._hyper, calls, optimizer._slots, [], None, set())
    if kind == "keras3":
        indices, variables = optimizer._trainable_variables_indices, optimizer._trainable_variables
    else:
        indices, variables = optimizer._index_dict if "built" in held else {}, []
    arrays = {
        key: {name: held[name][index] for name in lists if held.get(name)}
        for key, index in indices.items()
    }
    patterns = "exclude_from_weight_decay_" + ("pattern" if kind == "keras3" else "names")
    has_exclusions = "exclude_from_weight_decay" in held
    return StockState(
        held,
        int(optimizer._iterations.numpy()),
        arrays,
        list(variables),
        held[patterns] if has_exclusions else None,
        set(held["exclude_from_weight_decay"]) if has_exclusions else set(),
    )


# For each stock class, our arrays: the list that holds them, and their slot in an OptimizerV2.
_MOMENTS = {"m": ("momentums", "m"), "v": ("velocities", "v")}
_ADAM = _MOMENTS | {"vhat": ("velocity_hats", "vhat")}
_ACCUMULATOR = {"accumulator": ("accumulators", "accumulator")}
STOCK_ARRAYS: dict[str, dict[str, tuple[str, str]]] = {
    "Adam": _ADAM,
    "AdamW": _ADAM,
    "SGD": {"momentum": ("momentums", "momentum")},
    "Adafactor": {"v": ("v", ""), "row_moment": ("r", ""), "column_moment": ("c", "")},
    "Adagrad": _ACCUMULATOR,
    "Ftrl": _ACCUMULATOR | {"linear": ("linears", "linear")},
    "Lion": {"m": ("momentums", "")},
    "RMSprop": {
        "v": ("velocities", "rms"),
        "mean": ("average_gradients", "mg"),
        "momentum": ("momentums", "momentum"),
    },
    "Adamax": {"m": ("m", "m"), "v": ("u", "v")},
    "Adadelta": {
        "v": ("accumulated_grads", "accum_grad"),
        "delta": ("accumulated_delta_vars", "accum_var"),
    },
    "Nadam": _MOMENTS,
    "Lamb": _MOMENTS,
    "Muon": {"m": ("momentums", ""), "v": ("adam_velocities", "")},
    "ScheduleFreeAdamW": {"lead": ("momentums", ""), "v": ("velocities", "")},
    "addons.SGDW": {"momentum": ("", "momentum")},
    "addons.LAMB": _MOMENTS,
    **{f"addons.{name}": _ADAM for name in ("AdamW", "RectifiedAdam", "AdaBelief", "LazyAdam")},
}
STOCK_SHARED_ARRAYS = {
    "average": ("model_variables_moving_average", ""),
    "gradient_sum": ("accumulated_gradients", ""),
}
# For each of Addons' averaging wrappers, the slot of its average.
ADDONS_AVERAGES = {"Lookahead": "slow", "SWA": "average", "MovingAverage": "average"}
