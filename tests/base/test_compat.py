"""The private names of TensorFlow and Keras: each still works, and only compat has any."""

import ast
import importlib
import inspect
import pathlib
import re

import numpy as np
import pytest
import tensorflow as tf

import tf_optim
from tests.harness import needs_xla, stock_family
from tf_optim._base import compat, front_ends
from tf_optim._keras import extension_points

PACKAGE = pathlib.Path(tf_optim.__file__).parent
TREES = {path: ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
COMPAT = PACKAGE / "_base" / "compat.py"
NAMED_TUPLES = {"_fields", "_make", "_replace", "_asdict"}
PYTORCH = {"_foreach_lerp_"}  # the benchmark's peer


def calls_of(tree, *names):
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    return [call for call in calls if getattr(call.func, "id", None) in names]


def defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.keyword):  # `__dict__.update`
            yield node.arg
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            if isinstance(node, ast.Name):
                yield node.id
            elif isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
                yield node.slice.value
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("self", "cls"):
                yield node.attr


def used_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.ImportFrom | ast.Import):
            text = ast.unparse(node)
            yield from ["_" + text] * bool(re.search(r"(tensorflow\.python|keras\.src)\b", text))
    for call in calls_of(tree, "getattr", "hasattr", "setattr"):
        yield from [call.args[1].value] if isinstance(call.args[1], ast.Constant) else []


def test_no_other_module_uses_a_private_name_of_another_package():
    others = {path: tree for path, tree in TREES.items() if path != COMPAT}
    known = {name for tree in others.values() for name in defined_in(tree)}
    known |= NAMED_TUPLES | PYTORCH | extension_points.KERAS3.all | extension_points.V2.all
    known |= extension_points.KERAS2.all
    found = {
        (path.name, name)
        for path, tree in others.items()
        for name in used_in(tree)
        if name == "__internal__" or (name[0] == "_" and name[-2:] != "__" and name not in known)
    }
    assert not found


def test_nothing_is_read_with_a_default():
    assert all(len(call.args) == 2 for call in calls_of(TREES[COMPAT], "getattr"))


def test_each_function_and_class_is_used_in_this_file():
    definitions = (n for n in TREES[COMPAT].body if isinstance(n, ast.FunctionDef | ast.ClassDef))
    used = set(re.findall(r"compat\.(\w+)", pathlib.Path(__file__).read_text()))
    assert {node.name for node in definitions if node.name[0] != "_"} <= used


def test_where_code_runs(tmp_path):
    seen = []

    class Module(tf.Module):
        @tf.function(input_signature=[tf.TensorSpec([])])
        def step(self, x):
            seen.append((compat.in_xla(), compat.in_export()))
            return x

    module = Module()
    tf.function(Module.step.python_function, jit_compile=True)(module, 1.0)
    tf.saved_model.save(module, tmp_path, {"go": module.step})
    assert seen[0] == (True, False) and (False, True) in seen


def test_a_function_runs_unoptimized():
    total = tf.Variable(1.0)
    tensors, kinds = compat.split_tensors([tf.constant(2.0), 0.5, total])
    assert kinds == [tf.float32.as_datatype_enum, (0.5,), id(total)]
    add = tf.function(lambda x: total.assign_add(x, read_value=False) and None, autograph=False)
    compat.unoptimized(add.get_concrete_function(*tensors))(tensors)
    assert float(total) == 3


def test_variables_can_be_made_in_any_trace():
    made = []

    @tf.function
    def make(x):
        with compat.outside_traces():
            made.append(tf.Variable(1.0))

    make(1), make(2)
    assert [float(variable) for variable in made] == [1.0, 1.0]


def test_kinds_of_tensors():
    assert compat.kinds_of([tf.zeros([2, 3])]) == ([(2, 3)], [tf.float32.as_datatype_enum])
    assert compat.kinds_of([np.zeros(2)]) is None


def test_a_hook_runs_before_each_call():
    calls = []

    @tf.function(jit_compile=True)
    def double(x):
        compat.before_each_call(0, lambda: calls.append(1))
        return 2 * x

    double(tf.ones([]))
    count = len(calls)
    assert float(double(tf.ones([]))) == 2 and len(calls) == count + 1 > 1


def test_a_handle_is_captured_at_each_call():
    current = [tf.Variable(1.0)]

    @tf.function
    def read():
        ((_, handle),) = compat.capture_at_each_call(0, lambda: current[0].handle)
        return tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32)

    first, current[0] = float(read()), tf.Variable(2.0)
    assert (first, float(read())) == (1.0, 2.0)


@needs_xla
def test_xla_runs_a_module_on_a_padded_operand():
    kind = "tensor<4xi32>"
    text = f"""module {{ func.func public @main(%x: {kind}) -> {kind} {{
        %y = stablehlo.negate %x : {kind}
        return %y : {kind} }} }}"""

    @tf.function(jit_compile=True)
    def run(x):
        padded = compat.xla_padded(tf.unique(x).y, 0)
        return compat.xla_call_module(text, [padded], [tf.TensorSpec([4], tf.int32)])[0]

    result = run(tf.constant([3, 3, 5, 3]))
    assert result.shape == [4] and result[:2].numpy().tolist() == [-3, -5]
    assert compat.xla_ffi_api().value


def test_cpu_replicas_merge(mirrored_strategy):
    with mirrored_strategy.scope():
        assert not compat.never_merges()


def test_inlined_ops_keep_their_order():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        weight = tf.Variable(1.0)
        op = compat.inlined_in_order(lambda: [weight.assign(weight * 2 + k) for k in range(3)])
        session.run(weight.initializer)
        session.run(op)
        assert session.run(weight) == 12


def test_a_trace_asks_about_the_resources_of_its_ops():
    variable, asked = tf.Variable(1.0), set()

    def note_the_types_of_ops(op, reads, writes):
        asked.add(op.type)
        return False

    compat.on_ordering(note_the_types_of_ops)
    tf.function(lambda: variable.assign_add(1.0))()
    assert "AssignAddVariableOp" in asked


def test_copies_of_a_mirrored_variable(mirrored_strategy):
    devices, merges = [], []

    def create(next_creator, **kwargs):
        copy = next_creator(**kwargs)
        devices.append(copy.device)
        return copy

    with mirrored_strategy.scope(), compat.for_each_copy(create):
        variable = tf.Variable(0.0)
    assert devices == [copy.device for copy in variable.values]
    assert len({compat.unique_key(each) for each in (variable, *variable.values)}) == 1
    assert compat.unique_key(variable) != compat.unique_key(tf.Variable(0.0))

    def step():
        number = int(tf.distribute.get_replica_context().replica_id_in_sync_group)
        assert compat.running_copy(variable) is variable.values[number]
        with compat.updating_own_copy():
            variable.assign(number + 1.0)
        compat.merged(lambda: merges.append(None))

    mirrored_strategy.run(step)
    assert [float(copy) for copy in variable.values] == [1.0, 2.0] and len(merges) == 1


def test_sharded_variables():
    shards = [tf.Variable([1.0]), tf.Variable([2.0])]
    assert compat.is_sharded(compat.sharded(shards, "table")) and not compat.is_sharded(shards[0])


def test_a_branch_reads_children_that_it_never_had(tmp_path):
    seen = {}

    class Text(tf.train.experimental.PythonState):
        def serialize(self):
            return ""

        def deserialize(self, text):
            self.restore = compat.Restore(receiver)  # the checkpoint holds its objects weakly
            seen.update(self.restore.read())
            self.restore.count_as_restored([spare])

    class Branch(compat.Branch):
        def __init__(self, **children):
            self.children = children

        def checkpoint_children(self, exporting):
            return self.children

        def restored_child(self, name, children):
            return probe if name == "count" else children.get(name)

    spare, receiver = tf.Variable(0.0), Branch(text=Text())
    probe = compat.RestoreProbe(lambda: seen.update(probed="array" in seen))
    saved = Branch(text=Text(), array=tf.Variable(3.0), count=tf.Variable(1, dtype=tf.int64))
    path = tf.train.Checkpoint(b=saved).save(tmp_path / "c")
    tf.train.Checkpoint(b=receiver).restore(path).assert_consumed()
    assert seen == {"probed": True, "count": 1, "array": 3.0, "text": b""}


def test_exported_text(tmp_path):
    module = tf.Module()
    module.text = compat.ExportedText(lambda: "words")
    assert compat.tracked(module)["text"] is module.text
    tf.saved_model.save(module, tmp_path)
    key = "text/.ATTRIBUTES/py_state"
    assert tf.train.load_variable(str(tmp_path / "variables" / "variables"), key) == b"words"


def test_a_shuffle_is_found():
    rows = tf.data.Dataset.range(4)
    assert compat.is_shuffled(rows.shuffle(2).batch(2)) and not compat.is_shuffled(rows.batch(2))


def test_layers_and_callbacks(keras, front):
    inner = keras.layers.Dense(1, activity_regularizer="l2")
    inputs = keras.Input((2,))
    model = keras.Model(inputs, keras.Sequential([inner])(inputs))
    assert inner in compat.sublayers(model) and inner not in compat.child_layers(model)
    inner.trainable = False
    assert len(compat.own_parameters(inner)) == 2 and not compat.own_parameters(model)
    assert compat.is_functional(model) and not compat.is_functional(inner)
    if front != "keras3":
        wrapper, callback = keras.layers.Layer(), keras.callbacks.Callback()
        compat.take_over_activity_loss(wrapper, inner)
        assert wrapper.activity_regularizer is inner.activity_regularizer and not inner.losses
        compat.accept_tensor_logs(callback)
        assert keras.callbacks.CallbackList([callback])._supports_tf_logs


def test_the_fields_of_a_stock_optimizer(keras, front, mirrored_strategy):
    classes = stock_family(front)
    with mirrored_strategy.scope():
        assert compat.strategy_of(classes.SGD()) is mirrored_strategy
    optimizer, variable = classes.Adam(0.5), tf.Variable([1.0])
    optimizer.apply_gradients([(tf.ones([1]), variable)])
    scaler = keras.mixed_precision.LossScaleOptimizer(optimizer)
    fields = {
        "keras3": compat.Keras3Fields,
        "keras2": compat.Keras2Fields,
        "legacy": compat.V2Fields,
    }[front](optimizer)
    names = [name for name, value in vars(type(fields)).items() if isinstance(value, property)]
    assert all(getattr(fields, name) is not None for name in names) and int(fields.counter) == 1
    if front == "keras3":
        assert fields.indices == {fields.key(variable): 0}
        fields.track(keras.Variable(7.0))
        assert float(optimizer.variables[-1]) == 7.0
    elif front == "keras2":
        assert fields.without_default_strategy().keys() & vars(optimizer).keys()
        assert fields.for_saved_model().keys() <= vars(optimizer).keys()
        not_in_2_15 = {"_sharded_variable_builders"}
        assert (
            fields.count_indexed() == 1
            and {*fields.TRACKED} - not_in_2_15 <= vars(optimizer).keys()
        )
        assert fields.loss_scale_variables().keys() == {"current_loss_scale", "good_steps"}
    else:
        assert "beta_1" in fields.hypers_so_far()
        assert fields.without_slots([]).keys() <= vars(optimizer).keys()
        assert compat.V2_ATTRIBUTES.keys() <= vars(classes.Ftrl()).keys()
        wrapper = compat.V2WrapperFields(scaler)
        assert [*map(float, wrapper.scale_and_count())] == [2**15, 0]
        assert int(wrapper.add_counter("n")) == 0
        with tf.Graph().as_default():
            fields.track_in_session(keras, in_graph := tf.Variable(2.0))
            assert fields.session(keras).run(in_graph) == 2.0


def test_each_array_of_each_stock_class_is_found(keras, front):
    classes = stock_family(front)
    everything = {"amsgrad": True, "momentum": 0.5, "centered": True}
    for name, arrays in compat.STOCK_ARRAYS.items():
        if not hasattr(classes, name):
            continue
        cls, ones = getattr(classes, name), tf.ones([2, 2, 2])  # Muon keeps two moments of these
        variable = keras.Variable(ones) if front == "keras3" else tf.Variable(ones)
        takes = inspect.signature(cls.__init__).parameters
        optimizer = cls(**{key: value for key, value in everything.items() if key in takes})
        optimizer.apply_gradients([(ones, variable)])
        wanted = {pair[front == "legacy"] for pair in arrays.values()}
        state = compat.read_stock(optimizer, front, wanted)
        assert isinstance(state, compat.StockState) and state.calls == 1
        (found,) = state.arrays.values()
        assert {key for key, array in found.items() if array is not None} == wanted, name


@pytest.mark.skipif(not front_ends.has_keras3(), reason="needs Keras 3")
def test_reading_beside_an_entry_of_a_keras3_file(tmp_path):
    import keras

    seen = []

    class Reader(keras.layers.Identity):
        def load_own_variables(self, store):
            assert compat.is_keras3_file(store) and not compat.is_keras3_file({})
            assert "layers" in compat.keras3_hdf5(store) and compat.keras3_hdf5({}) is None
            if compat.can_read_beside(store):
                seen.append(compat.entry_beside(store, "../dense")["0"][()])

    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1), Reader()])
    model.save_weights(tmp_path / "x.weights.h5")
    model.load_weights(tmp_path / "x.weights.h5")
    if tuple(map(int, keras.__version__.split(".")[:2])) >= (3, 10):
        np.testing.assert_array_equal(seen, [model.get_weights()[0]])


def small_keras3_model(**options):
    import keras

    ids = keras.Input((3,), dtype="int32")
    rows = keras.layers.Embedding(4, 2, mask_zero=True, embeddings_regularizer="l2")(ids)
    model = keras.Model(ids, [rows, keras.layers.Embedding(4, 2)(ids)])
    losses = ["mse", keras.losses.MeanSquaredError("mean_with_sample_weight")]
    model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()), losses, **options)
    return model


@pytest.mark.skipif(not front_ends.has_keras3(), reason="needs Keras 3")
def test_the_losses_of_a_keras3_model():
    model, seen = small_keras3_model(), []
    ids, targets = np.int32([[1, 2, 0]]), [np.ones((1, 3, 2))] * 2

    class Wrapped:
        def __init__(self, loss, is_logged):
            self.__wrapped__ = loss

        def __call__(self, y_true, y_pred, sample_weight):
            seen.append(compat.mask_of(y_pred) is not None)
            return self.__wrapped__(y_true, y_pred, sample_weight)

    with compat.compiled_losses_wrapped(model, Wrapped):
        model.compute_loss(ids, targets, model(ids))
    compat.build_for_training(model, (tf.TensorSpec([1, 3], tf.int32), targets))
    model.compute_loss(ids, targets, model(ids))
    assert seen == [True, False] and model.optimizer.built
    assert float(getattr(model, compat.ADDED_LOSS)(tf.ones([2]))) == 2
    assert compat.mask_of(compat.masked(tf.ones([1]), "mask")) == "mask"


def test_stand_ins_for_distributed_input(mirrored_strategy):
    dataset = mirrored_strategy.experimental_distribute_dataset(tf.data.Dataset.range(4).batch(2))
    assert isinstance(dataset, compat.DistributedDataset)

    class Batches(compat.IteratorStandIn):
        _stock = iter(dataset)

        def stock(self):
            return self._stock

    class Lazy(compat.LazyPerReplica):
        def __init__(self):
            pass

        def read(self):
            return tf.constant([5], tf.int64), tf.constant([7], tf.int64)

    @tf.function
    def step(batches, more):
        return mirrored_strategy.run(
            lambda x, y: x + y * compat.replica_id(), (next(batches), more)
        )

    assert [int(part[0]) for part in step(Batches(), Lazy()).values] == [0, 8]


def test_the_group_behind_a_tf_keras_store(tmp_path):
    keras, seen = importlib.import_module(front_ends.legacy_package()), []

    class Reader(keras.layers.Layer):
        def load_own_variables(self, store):
            seen.append(compat.keras2_group(store).name)

    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1), Reader()])
    model.save_weights(tmp_path / "x.weights.h5")
    model.load_weights(tmp_path / "x.weights.h5")
    assert seen[0].endswith("reader/vars") and compat.keras2_group({}) is None
