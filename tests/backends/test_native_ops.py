"""The compiled ops: awkward sizes, malformed calls and concurrent ones."""

import concurrent.futures
import dataclasses
import os

import numpy as np
import pytest
import tensorflow as tf

import tf_optim
from tests.harness import BACKENDS, CheckedRun, bits, changed, draw
from tf_optim._backends.native import library

SIZES = [(), (0,), (1,), (7,), (31,), (1023,), (1024,), (1025,), (65537,)]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("dtype", "state_dtype"),
    [(tf.float32, "float32"), (tf.float16, "int8"), (tf.bfloat16, "bfloat16")],
)
def test_every_element_of_every_size_follows_the_oracle(dtype, state_dtype, backend):
    weights, *batches = ([x.astype(dtype.as_numpy_dtype) for x in draw(k, SIZES)] for k in range(3))
    options = {"learning_rate": 0.25, "global_clipnorm": 100.0, "state_dtype": state_dtype}
    CheckedRun("AdamW", weights, backend=backend, **options).train(batches)


@pytest.mark.skipif(not os.environ.get("TF_OPTIM_TEST_HUGE"), reason="needs 9 GB of memory")
def test_a_variable_beyond_32_bit_offsets():
    size, one = 2**31 + 17, tf.constant(1, tf.bfloat16)
    shape = tf.constant([size], tf.int64)
    variable = tf.Variable(tf.zeros(shape, tf.bfloat16))
    tf_optim.SGD(1.0, backend="native").apply_gradients([(tf.fill(shape, one), variable)])
    values = variable.read_value()._numpy()  # a view, where `numpy` would copy
    assert values[[0, 2**31 - 1, 2**31, size - 1]].tolist() == [-1] * 4


@dataclasses.dataclass
class RawCall:
    """A valid call that has every kind of operand. The first variable is plain Adam."""

    plan: str
    state: list
    inputs: list
    settings: list

    @classmethod
    def valid(cls):
        plan = "v2 variables=3 seed=1 accumulate\nadam id=0 average\nadam id=2 sparse lazy gate=2x3"
        dense = [tf.ones(5) for _ in range(5)]  # weights, m, v, accumulator, average
        codes, ranges = tf.zeros((4, 6), tf.uint8), tf.zeros(8, tf.int16)
        table = [tf.ones((4, 6)), codes, ranges, tf.ones((4, 6), tf.bfloat16), tf.zeros((4, 6))]
        state = [tf.Variable(value) for value in [dense[0], table[0], *dense[1:], *table[1:]]]
        state.append(tf.Variable(tf.zeros(4, tf.uint8)))
        ids, order = tf.constant([0, 3, 3], tf.int64), tf.constant([2, 0, 1], tf.int64)
        inputs = [tf.ones(5), tf.ones((3, 6)), ids, order, tf.ones((2, 2))]
        common = [2, 1, 1, 0, 0, 1, [0.1, 0.2, 0.3], 0, 0.5, 0, 2, 0]
        settings = [tf.constant(x, tf.float64) for x in [*common, 0.1, 0.1, 0.001, 1e-7, 0]]
        return cls(plan, state, inputs, settings)

    def run(self, op):
        handles = [getattr(variable, "handle", variable) for variable in self.state]
        return op(state=handles, inputs=self.inputs, settings=self.settings, plan=self.plan)


BAD_PLANS = [
    ("v2", "v1"),
    ("v2", "v3"),
    ("variables=3", "variables=2"),
    ("variables=3", "variables=-3"),
    ("variables=3", "variables=99999999999999999999"),
    ("seed=1", "seed=x"),
    (" accumulate", ""),
    ("accumulate", "accumulate=2"),
    (" lazy", " lazy row_mask"),
    ("adam id=0", "amsgrad id=0"),
    ("adam id=0", "madam id=0"),
    ("adam id=0", "adafactor id=0"),
    ("adam id=0", "adafactor axes=0x1 id=0"),
    ("adam id=0", "adam"),
    ("id=2", "id=0"),
    (" average", ""),
    (" average", " average gate=1x1"),
    (" average", " average skip_zero_rows"),
    (" average", ' average "\\'),
    (" sparse", ""),
    (" lazy", ""),
    ("2x3", "0x3"),
    ("2x3", "2x"),
    ("2x3", "4294967295x4294967295"),
    ("2x3", "packed"),
    ("2x3", "2x3 gate=packed"),
    ("2x3", "2x3\n\n"),
    ("2x3", "2x3\nadam id=1"),
]
BAD_ROWS = [
    (2, [0, 3, 4]),
    (2, [-1, 0, 3]),
    (2, [3, 0, 3]),
    (2, [0, 1, 2**62]),
    (3, [0, 1, 3]),
    (3, [0, -1, 2]),
]


def spoil_operand(call, random):
    """Gives one operand a wrong shape or dtype, or drops or repeats it."""
    operands = getattr(call, random.choice(["state", "inputs", "settings"]))
    k = random.integers(len(operands))
    old = operands[k]
    shapes = [(*old.shape, 1, 1), (0, *old.shape), tuple(n + 1 for n in old.shape) or (2,)]
    dtypes = [tf.int32, tf.complex64, tf.string, tf.bool]
    choice = random.integers(3 if operands is call.settings else 9)
    if choice < 7:
        shape = shapes[choice] if choice < 3 else old.shape
        value = tf.zeros(shape, old.dtype if choice < 3 else dtypes[choice - 3])
        operands[k] = tf.Variable(value, trainable=False) if operands is call.state else value
    else:
        operands[k : k + 1] = [old, old] if choice == 7 else []


def malformed(valid):
    def copy(**changes):
        lists = {name: list(getattr(valid, name)) for name in ("state", "inputs", "settings")}
        return dataclasses.replace(valid, **(lists | changes))

    for old, new in BAD_PLANS:
        yield copy(plan=valid.plan.replace(old, new))
    for index, values in BAD_ROWS:
        call = copy()
        call.inputs[index] = tf.constant(values, tf.int64)
        yield call
    yield copy(plan="")
    yield copy(settings=valid.settings[:9])
    yield copy(settings=valid.settings * 3)
    uninitialised = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[5], shared_name="never_set")
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0).resource_handle
    for handle in (uninitialised, table, valid.state[0]):
        yield copy(state=[valid.state[0], handle, *valid.state[2:]])
    random = np.random.default_rng(0)
    for _ in range(300):
        spoil_operand(call := copy(), random)
        yield call


@pytest.mark.parametrize("name", ["tf_optim_measure", "tf_optim_apply"])
@pytest.mark.usefixtures("on_cpu")
def test_a_malformed_call_raises_and_changes_nothing(name):
    op, valid = getattr(library.load().ops, name), RawCall.valid()
    before = bits(valid.state)
    for call in malformed(valid):
        with pytest.raises((tf.errors.InvalidArgumentError, tf.errors.FailedPreconditionError)):
            call.run(op)
            pytest.fail(f"accepted {call}")
        assert not changed(before, bits(valid.state)), call
    assert valid.run(op).shape == (3, 6)
    assert bool(changed(before, bits(valid.state))) == (name == "tf_optim_apply")


@pytest.mark.parametrize("value", [np.nan, np.inf, -1e300])
def test_any_value_of_a_setting_leaves_idle_rows_alone(value):
    for k in range(len(RawCall.valid().settings)):
        call = RawCall.valid()
        call.settings[k] = tf.constant(value, tf.float64)
        call.run(library.load().ops.tf_optim_apply)
        np.testing.assert_array_equal(call.state[1].numpy()[1:3], 1)


def test_two_threads_step_overlapping_variables(front_end):
    variables = [tf.Variable(tf.zeros(40_000)) for _ in range(4)]

    def train(own):
        optimizer = front_end.SGD(1.0, backend="native")
        pairs = [(tf.ones(40_000), variable) for variable in own]
        for _ in range(100):
            optimizer.apply_gradients(pairs)
            assert len(np.unique(own[1].read_value())) == 1  # never half of an update

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(train, [variables[:3], variables[:0:-1]], timeout=300))
    assert [np.unique(v).tolist() for v in variables] == [[-100], [-200], [-200], [-100]]
