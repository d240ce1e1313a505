"""Bad settings, variables and gradients get an error that names the cause, and change nothing."""

import re
import warnings

import numpy as np
import pytest
import tensorflow as tf

import tf_optim
from tests.harness import BACKENDS, FRONT_ENDS, CheckedRun, Run, bits, changed, draw
from tests.oracle import Rows
from tf_optim import Group

NAN = float("nan")
INVALID = {
    "Adam": {
        "learning_rate": [-0.1, NAN, "0.1", None],
        "beta_1": [1.0, -0.1],
        "beta_2": [1.5],
        "epsilon": [-1e-08],
        "amsgrad": ["yes"],
        "clip_sigma": [-2],
        "weight_decay": [-0.01],
        "clipnorm": [-1.0],
        "clipvalue": [NAN],
        "global_clipnorm": [-1.0],
        "ema_momentum": [1.5],
        "ema_overwrite_frequency": [2.5, -1],
        "ema_dtype": ["int8", "bfloat16"],
        "ema_warmup": [True],
        "loss_scale_factor": [0],
        "gradient_accumulation_steps": [-2, 1.5],
        "decay": [-1.0],
        "saturate": [-1.0],
        "grad_scale": [NAN],
        "norm_scale": [-1.0],
        "skip_nonfinite": ["sometimes"],
        "state_dtype": ["int4"],
        "seed": [-1],
        "backend": ["cuda"],
        "lr_map": [["head"]],
        "groups": ["head"],
        "exclude_from_weight_decay": ["bias("],
    },
    "AdamW": {"weight_decay": [None]},
    "SGD": {"momentum": [-0.5, 1.5]},
    "Adafactor": {"beta_2_decay": [0.8], "clip_threshold": [0], "factored_axes": ["first"]},
    "Adagrad": {"initial_accumulator_value": [-0.1]},
    "RMSprop": {"rho": [1.5]},
    "Ftrl": {"learning_rate_power": [0.5], "l1_regularization_strength": [-1.0]},
    "Lion": {"beta_1": [1.5]},
    "YellowFin": {"curv_win_width": [0], "preset": ["delta"], "learning_rate": [0.0]},
}


@pytest.mark.parametrize(
    ("name", "key"), [(name, key) for name, options in INVALID.items() for key in options]
)
def test_an_invalid_setting_is_refused_by_name_and_value(front_end, name, key):
    for value in INVALID[name][key]:
        with pytest.raises(ValueError, match=key) as error:
            getattr(front_end, name)(**{key: value})
        assert str(value) in str(error.value)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda f: f.Adam(lr_map={"head(": 1}), "head("),
        (lambda f: f.Adam(lr_map={"head": -1}), "-1"),
        (lambda f: f.Adam(beta1=0.9), "Did you mean `beta_1`"),
        (lambda f: f.Adam(clipnorm=1, global_clipnorm=2), "Only one"),
        (lambda f: f.Adam(groups=[Group("a", beta_1=1.0)]), "beta_1=1.0"),
        (lambda f: f.Adam(groups=[{"match": "a", "lr_scal": 1}]), "Did you mean `lr_scale`"),
        (lambda f: f.SGD(groups=[Group("a", beta_2=0.9)]), "beta_2"),
        (lambda f: f.YellowFin(groups=[Group("a", learning_rate=0.1)]), "lr_scale"),
        (lambda f: f.Adam().set_lr_scale("a", -2), "-2"),
        (lambda f: Group("[a"), "[a"),
        (lambda f: Group(3), "3"),
        (lambda f: Group("a", gate_block=(0, 4)), "gate_block=0"),
        (lambda f: tf_optim.layerwise_decay("layer", 0.5), "'layer'"),
    ],
)
def test_a_senseless_combination_is_refused(front_end, make, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        make(front_end)


def test_another_keras_backend_is_refused(front_end, keras, monkeypatch):
    if not front_end.__name__.endswith("keras3"):
        pytest.skip("Keras 2 has one backend")
    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
    with pytest.raises(RuntimeError, match="KERAS_BACKEND=tensorflow"):
        front_end.Adam()


@pytest.fixture(params=BACKENDS)
def run(request, front_end, on_cpu):
    front, weights = front_end.__name__.split(".")[-1], draw(0, [(3,), (5, 2)])
    run = Run("Adam", weights, front, backend=request.param, use_ema=True)
    return run.train([draw(1, [(3,), (5, 2)])])


def test_wrong_variables_are_refused(run):
    before, (first, _) = run.bits(), run.variables
    for other, message in [
        (first, "'w0' is listed twice"),
        (tf.ones(3), "only update variables"),
    ]:
        with pytest.raises(ValueError, match=message):
            run.optimizer.apply_gradients([(tf.ones(3), first), (tf.ones(3), other)])
    assert not changed(before, run.bits())


def test_a_failed_build_can_be_repeated(front_end):
    optimizer, variable = front_end.SGD(1.0, backend="native"), tf.Variable([1.0], name="x")
    with pytest.raises(ValueError, match="'x' is listed twice"):
        optimizer.build([variable, variable])
    with pytest.raises(ValueError, match="'count' is int32"):
        optimizer.build([variable, tf.Variable([1], name="count")])
    optimizer.apply_gradients([(tf.ones(1), variable)])
    assert variable.numpy() == 0


def test_wrong_gradients_are_refused(run):
    before, values = run.bits(), np.ones((2, 2), np.float32)
    for gradient, message in [
        (values, r"\(5, 2\).*\(2, 2\)"),
        (np.ones(10, np.float32), r"\(5, 2\).*\(10,\)"),
        (np.ones((5, 2), np.int32), "int32"),
        (Rows(np.int32([0]), values), r"ids of shape \(1,\)"),
        (Rows(np.int32([0, 5]), values), "out of range"),
        (Rows(np.int64([-1, 0]), values), "out of range"),
        (Rows(np.int64([0, -(2**63)]), values), "out of range"),
    ]:
        with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=message):
            run.step([np.ones(3, np.float32), gradient])
    assert not changed(before, run.bits())


def test_gradients_that_turn_out_wrong_in_a_graph_change_nothing(run):
    specs = [tf.TensorSpec(None), tf.TensorSpec([None], tf.int32)]

    @tf.function(input_signature=specs, autograph=False)
    def step(values, ids):
        run.apply([tf.ones(3), tf.IndexedSlices(values, ids)])

    before = run.bits()
    for shape, ids in [((2, 3), [0, 1]), ((2, 2), [0, 7]), ((2, 2), [0, 1, 2]), ((2, 2), [0])]:
        with pytest.raises(tf.errors.InvalidArgumentError):
            step(tf.ones(shape), ids)
        assert not changed(before, run.bits())
    step(tf.ones((2, 2)), [0, 4])
    assert run.optimizer.iterations.numpy() == 2


def test_a_variable_with_no_gradient_is_left_alone_with_one_warning(run):
    before = bits(run.variables)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run.train([[None, np.ones((5, 2), np.float32)]] * 2)
    assert ["['w0']" in str(warning.message) for warning in caught] == [True]
    assert changed(before, bits(run.variables)) == [1]
    with pytest.raises(ValueError, match="No gradients"):
        run.step([None, None])


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize("backend", BACKENDS)
def test_the_average_of_a_variable_with_no_gradient_advances(backend):
    shapes = [(3,), (4,)]
    run = CheckedRun("Adam", draw(0, shapes), use_ema=True, learning_rate=0.1, backend=backend)
    first, second = draw(1, shapes)
    run.train([[None, second], [first, second], [first, None]])


@pytest.mark.parametrize("front", FRONT_ENDS)
def test_a_wrong_packed_gate_is_refused(front):
    for shape, gate in [
        ((4, 8, 8), tf.ones(3)),
        ((4, 8, 8), tf.ones(4, tf.int32)),
        ((4, 8), tf.ones(4)),
    ]:
        run = Run("Adam", draw(0, [shape]), front, gated=True)
        run.variables[0].gate = gate
        with pytest.raises(ValueError, match="'w0' has a `gate`"):
            run.build()
