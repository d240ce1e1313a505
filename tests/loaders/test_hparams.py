import collections
import re
import types

import numpy as np
import pytest
import tensorflow as tf

import tf_optim

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

v1 = tf.compat.v1.train
START = np.array([[1, 2, 3], [4, 5, 6]], np.float32)
GRADS = np.array(
    [[[0.1, -0.2, 0.3], [0.4, 0.5, -0.6]], [[0.3, 0.1, -0.1], [-0.2, 0.2, 0.4]]], np.float32
)
SPARSE = [
    tf.IndexedSlices(tf.constant(GRADS[k][:1]), tf.constant([k]), tf.constant([2, 3]))
    for k in (0, 1)
]


@pytest.fixture
def build(front_end):
    name = front_end.__name__.rpartition(".")[2]
    return lambda *args, **options: tf_optim.from_hparams(
        *args, front_end=name, backend="native", **options
    )


def trained(optimizer, grads=GRADS):
    variable = tf.Variable(START)
    for grad in grads:
        grad = grad if isinstance(grad, tf.IndexedSlices) else tf.constant(grad)
        optimizer.apply_gradients([(grad, variable)])
    return variable.numpy()


def adam(rate=0.1):
    return v1.AdamOptimizer(rate, 0.85, 0.997, 1e-6)


def test_every_name_in_both_spellings(front_end, build):
    for camel, snake, cls in [
        ("Adam", "adam", "LazyAdam"),
        ("TrueAdam", "true_adam", "Adam"),
        ("MultistepAdam", "multistep_adam", "MultistepAdam"),
        ("AdamW", "adam_w", "AdamW"),
        ("Momentum", "momentum", "SGD"),
        ("YellowFin", "yellow_fin", "YellowFin"),
        ("Adafactor", "adafactor", "Adafactor"),
        ("SGD", "sgd", "SGD"),
        ("Adagrad", "adagrad", "Adagrad"),
        ("RMSProp", "rms_prop", "RMSprop"),
        ("Ftrl", "ftrl", "Ftrl"),
    ]:
        first, second = (build(spelling, 0.1) for spelling in (camel, snake))
        assert type(first) is getattr(front_end, cls)
        assert first.get_config() | {"name": None} == second.get_config() | {"name": None}


@pytest.mark.parametrize("grads", [GRADS, SPARSE], ids=["dense", "sparse"])
@pytest.mark.parametrize(
    ("name", "hparams", "stock"),
    [
        ("true_adam", {}, adam),
        ("multistep_adam", {"optimizer_multistep_accumulate_steps": 0}, adam),
        (
            "true_adam",
            {"optimizer_adam_beta1": 0.5, "optimizer_adam_beta2": 0.6, "optimizer_adam_epsilon": 1},
            lambda: v1.AdamOptimizer(0.1, 0.5, 0.6, 1.0),
        ),
        ("momentum", {}, lambda: v1.MomentumOptimizer(0.1, 0.9)),
        (
            "momentum",
            {"optimizer_momentum_momentum": 0.5, "optimizer_momentum_nesterov": True},
            lambda: v1.MomentumOptimizer(0.1, 0.5, use_nesterov=True),
        ),
        ("sgd", {}, lambda: v1.GradientDescentOptimizer(0.1)),
        ("adagrad", {}, lambda: v1.AdagradOptimizer(0.1)),
        ("rms_prop", {}, lambda: v1.RMSPropOptimizer(0.1)),
        ("ftrl", {}, lambda: v1.FtrlOptimizer(0.1)),
    ],
)
def test_results_equal_those_of_tensorflow_1(build, name, hparams, stock, grads):
    ours = trained(build(name, 0.1, hparams), grads)
    np.testing.assert_allclose(ours, trained(stock(), grads), rtol=1e-6)


def test_adam_is_lazy(build):
    np.testing.assert_allclose(trained(build("adam", 0.1)), trained(adam()), rtol=1e-6)
    after_one = trained(adam(), SPARSE[:1])
    np.testing.assert_allclose(trained(build("adam", 0.1), SPARSE)[0], after_one[0], rtol=1e-6)


def test_momentum_keeps_the_rate_outside_the_velocity(keras, build):
    rate = keras.optimizers.schedules.PiecewiseConstantDecay([0], [1.0, 0.1])
    expected = START - GRADS[0] - 0.1 * (0.9 * GRADS[0] + GRADS[1])
    np.testing.assert_allclose(trained(build("momentum", rate)), expected, rtol=1e-6)


def test_multistep_adam_updates_with_the_mean(build):
    optimizer = build("multistep_adam", 0.1, {"optimizer_multistep_accumulate_steps": 2})
    np.testing.assert_allclose(trained(optimizer), trained(adam(), [GRADS.mean(0)]), rtol=1e-6)


@pytest.mark.parametrize(("hparams", "shrink"), [({}, 0.01 * 0.1), ({"weight_decay": 0.2}, 0.2)])
def test_adam_w_decays_once(build, hparams, shrink):
    expected = trained(adam(), GRADS[:1]) - shrink * START
    np.testing.assert_allclose(trained(build("AdamW", 0.1, hparams), GRADS[:1]), expected, 1e-6)


def test_adam_w_with_a_schedule_says_how_it_decays(build):
    with pytest.warns(UserWarning, match="at a learning rate of 0.0002, and the decay follows"):
        optimizer = build("AdamW", None, {"weight_decay": 1e-6})
    assert optimizer.weight_decay == pytest.approx(1e-6 / 2e-4)


def test_adafactor_gives_the_values_of_tensor2tensor(build):
    expected = [0.9093718, 2.0150697, 2.9714131, 3.9817085, 4.938297, 6.0053797]
    np.testing.assert_allclose(trained(build("adafactor", 0.01)).ravel(), expected, rtol=1e-6)
    hparams = types.SimpleNamespace(
        optimizer_adafactor_beta1=0.9, optimizer_adafactor_multiply_by_parameter_scale=False
    )
    expected = [0.9711236, 2.0123782, 2.9824076, 3.985825, 4.9750586, 6.0101132]
    np.testing.assert_allclose(trained(build("adafactor", 0.1, hparams)).ravel(), expected, 1e-6)


@pytest.mark.parametrize(("kind", "decay"), [("pow", 1 - 2**-0.5), ("adam", 0.6 * 0.4 / 0.64)])
def test_adafactor_decays_and_a_rate_above_one(build, kind, decay):
    hparams = {
        "decay_type": kind,
        "beta2": 0.6,
        "memory_exponent": 0.5,
        "factored": False,
        "clipping_threshold": None,
        "multiply_by_parameter_scale": False,
    }
    optimizer = build("adafactor", 2, {f"optimizer_adafactor_{k}": v for k, v in hparams.items()})
    root = np.sqrt(decay * GRADS[0] ** 2 + (1 - decay) * GRADS[1] ** 2)
    expected = START - 2 * np.sign(GRADS[0]) - 2 * GRADS[1] / root
    np.testing.assert_allclose(trained(optimizer), expected, atol=2e-6)


def test_yellowfin_starts_from_the_rate_and_the_momentum(keras, build):
    expected = trained(v1.MomentumOptimizer(0.1, 0.9))  # its tuning acts one update later
    np.testing.assert_allclose(trained(build("yellow_fin", 0.1)), expected, rtol=1e-6)
    with pytest.warns(UserWarning, match="only the first one, 0.1, is used"):
        optimizer = build("yellow_fin", keras.optimizers.schedules.CosineDecay(0.1, 2))
    np.testing.assert_allclose(trained(optimizer), expected, rtol=1e-6)


def test_clipping_and_options(build):
    hparams = collections.namedtuple("HParams", "clip_grad_norm")(0.5)
    step = START - trained(build("sgd", 1.0, hparams), GRADS[:1])
    assert np.linalg.norm(step) == pytest.approx(0.5)
    assert build("sgd", 1.0, {"clip_grad_norm": 0.0}).global_clipnorm is None
    assert build("sgd", 1.0, hparams, global_clipnorm=3).global_clipnorm == 3


def test_zero_grads_keeps_momentum_moving(build):
    optimizer = build("momentum", 1.0, {"optimizer_zero_grads": True})
    first, second = tf.Variable([0.0]), tf.Variable([0.0])
    for grad in (tf.ones([1]), None):
        optimizer.apply_gradients([(tf.ones([1]), first), (grad, second)])
    assert float(second[0]) == pytest.approx(-1.9)


def test_the_loss_scaler_backs_off_at_every_second_overflow(front_end, build):
    hparams = {"activation_dtype": "float16", "mixed_precision_optimizer_init_loss_scale": 1024}
    optimizer, variable, scales = build("sgd", 0.1, hparams), tf.Variable([0.0]), []
    for _ in range(4):
        optimizer.apply_gradients([(tf.constant([np.inf]), variable)])
        scale = getattr(optimizer, "get_scaled_loss", None) or optimizer.scale_loss
        scales.append(float(scale(tf.constant(1.0))))
    assert scales == [1024, 512, 512, 256]
    assert build("sgd", 0.1, {"activation_dtype": tf.float16}).initial_scale == 2**15
    assert type(build("sgd", 0.1, hparams | {"weight_dtype": "float16"})) is front_end.SGD
    with pytest.warns(UserWarning, match="may underflow"):
        bare = build("sgd", 0.1, hparams | {"mixed_precision_optimizer_loss_scaler": ""})
    assert type(bare) is front_end.SGD


def test_the_schedule_comes_from_hparams_and_the_given_name(build):
    hparams = {"optimizer": "adam", "learning_rate": 0.5, "learning_rate_warmup_steps": 0}
    np.testing.assert_allclose(
        trained(build("SGD", None, hparams)), START - 0.5 * GRADS.sum(0), rtol=1e-6
    )


def test_mlperf_lines_appear_only_when_asked_for(capsys):
    assert type(tf_optim.from_hparams("SGD", 0.1)) is tf_optim.SGD
    assert capsys.readouterr().out == ""
    tf_optim.from_hparams("SGD", 0.1, {"mlperf_mode": True, "optimizer_adam_beta1": 0.9})
    line = r"^:::MLPv0\.5\.0 transformer \d+\.\d{9} \(\S+:\d+\) (\w+): (.*)$"
    assert re.findall(line, capsys.readouterr().out, re.M) == [
        ("opt_name", '"SGD"'),
        ("opt_hp_Adam_beta1", "0.9"),
        ("opt_hp_Adam_beta2", "0.997"),
        ("opt_hp_Adam_epsilon", "1e-06"),
    ]


@pytest.mark.parametrize(
    ("hparam", "value"),
    [
        ("weight_decay", 1e-6),
        ("weight_noise", 0.1),
        ("grad_noise_scale", 0.1),
        ("optimizer_multistep_accumulate_steps", 4),
        ("weight_dtype", "bfloat16"),
        ("optimizer_adam_beta_1", 0.5),
    ],
)
def test_what_is_not_honoured_warns(hparam, value):
    with pytest.warns(UserWarning, match=f"`{hparam}.*no effect"):
        tf_optim.from_hparams("adafactor", 0.1, types.SimpleNamespace(**{hparam: value}))


@pytest.mark.parametrize(
    ("name", "hparams", "message"),
    [
        ("TrueAdan", {}, "Did you mean `true_adam`"),
        ("adam", "a=1", "must be a mapping"),
        ("adam", {"optimizer_adam_beta1": 1.5}, "hparam `optimizer_adam_beta1`"),
        ("adam", {"clip_grad_norm": -1}, "clip_grad_norm=-1"),
        ("adafactor", {"optimizer_adafactor_decay_type": "exp"}, "decay_type='exp'"),
        ("adafactor", {"simulated_parameter_quantize_bits": 8}, "not supported"),
        (
            "adam",
            {"activation_dtype": "float16", "mixed_precision_optimizer_loss_scaler": "fixed"},
            "loss_scaler='fixed'",
        ),
    ],
)
def test_bad_hparams(name, hparams, message):
    with pytest.raises(ValueError, match=message):
        tf_optim.from_hparams(name, 0.1, hparams)
