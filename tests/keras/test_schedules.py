import json
import math
import types

import numpy as np
import pytest
import tensorflow as tf

import tf_optim

W, D, T, H, R = 10, 49, 200, 64, 0.5
STEPS = [0, 1, 9, 10, 11, 20, 21, 35, 58, 59, 60, 108, 151, 199, 200, 333]
HPARAMS = {
    "optimizer": "Momentum",
    "learning_rate": 0.3,
    "learning_rate_constant": 2,
    "learning_rate_warmup_steps": W,
    "learning_rate_decay_steps": D,
    "learning_rate_decay_rate": R,
    "learning_rate_cosine_cycle_steps": 70,
    "learning_rate_boundaries": [20, 60],
    "learning_rate_multiples": [0.5, 0.1],
    "train_steps": T,
    "hidden_size": H,
    "optimizer_multistep_accumulate_steps": 4,
}


def wave(x):
    return 0.5 * (1 + math.cos(math.pi * x))


def warmed(curve):
    return lambda s: 0.3 * (0.01 ** ((W - s) / W) if s < W else curve(s))


FACTORS = {
    "constant": lambda s: 2,
    "linear_warmup": lambda s: min(1, s / W),
    "linear_decay": lambda s: min(1, max(0, (T - s) / D)),
    "cosdecay": lambda s: 1 if s <= W else wave(s / D),
    "single_cycle_cos_decay": lambda s: wave(max(s - W, 0) / (T - W)),
    "multi_cycle_cos_decay": lambda s: wave(max(s - W, 0) / D),
    "rsqrt_decay": lambda s: max(s, W) ** -0.5,
    "rsqrt_normalized_decay": lambda s: (W / max(s, W)) ** 0.5,
    "rsqrt_hidden_size": lambda s: 0.125,
    "exp_decay": lambda s: R ** (max(s - W, 0) / D),
    "constant * linear_warmup*rsqrt_decay": lambda s: 2 * min(1, s / W) / max(s, W) ** 0.5,
}
SCHEMES = {
    "none": warmed(lambda s: 1),
    "noam": lambda s: 0.3 * 5000 / 8 * min((s + 1) * W**-1.5, (s + 1) ** -0.5),
    "exp": warmed(lambda s: R ** ((s - W) / D)),
    "sqrt": warmed(lambda s: 500 / max(s - W, 1) ** 0.5),
    "cosine": warmed(lambda s: wave(s / 70)),
    "cyclelinear10x": warmed(lambda s: 3 * (1.1 - abs(s % (2 * W) - W) / W)),
    "piecewise": warmed(lambda s: 1 if s <= 20 else 0.5 if s <= 60 else 0.1),
}
CASES = [
    *(({"learning_rate_schedule": name}, formula) for name, formula in FACTORS.items()),
    *(({"learning_rate_decay_scheme": name}, formula) for name, formula in SCHEMES.items()),
    (
        {"learning_rate_schedule": "exp_decay", "learning_rate_decay_staircase": True},
        lambda s: R ** (max(s - W, 0) // D),
    ),
]


@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
def test_every_factor_follows_its_formula(mode):
    schedules = [tf_optim.schedules.FactorSchedule.from_hparams(HPARAMS | c) for c, _ in CASES]

    def rates(step):
        return tf.stack([schedule(step) for schedule in schedules])

    if mode != "eager":
        rates = tf.function(rates, jit_compile=mode == "xla", autograph=False)
    for s in STEPS:
        expected = [formula(s) for _, formula in CASES]
        np.testing.assert_allclose(rates(tf.constant(s, tf.int64)), expected, 2e-7, 1e-15)


@pytest.mark.parametrize("name", ["adam", "Adam", "TrueAdam", "multistep_adam"])
def test_the_legacy_rate_of_adam_does_not_depend_on_its_spelling(name):
    hparams = types.SimpleNamespace(optimizer=name)
    assert float(tf_optim.schedules.FactorSchedule.from_hparams(hparams)(100)) == pytest.approx(
        2e-4
    )


def test_no_warmup_is_finite_from_the_first_step():
    schedule = tf_optim.schedules.FactorSchedule("linear_warmup*rsqrt_decay*legacy", warmup_steps=0)
    assert [float(schedule(s)) for s in (0, 4)] == pytest.approx([2e-4, 1e-4])


def test_it_survives_the_config_of_its_optimizer(front_end, keras):
    cls = front_end.schedules.FactorSchedule
    schedule = cls.from_hparams(HPARAMS | {"learning_rate_decay_scheme": "piecewise"})
    assert isinstance(schedule, keras.optimizers.schedules.LearningRateSchedule)
    config = json.loads(json.dumps(front_end.SGD(schedule).get_config()))
    revived = front_end.SGD.from_config(config)._lr_source()
    assert type(revived) is cls
    assert revived.get_config() == schedule.get_config()
    assert float(revived(61)) == pytest.approx(0.03)


@pytest.mark.filterwarnings("ignore:.*schedule")
@pytest.mark.parametrize("jit_compile", [False, True])
def test_it_counts_updates_and_not_batches(front_end, jit_compile):
    schedule = front_end.schedules.FactorSchedule("linear_warmup", warmup_steps=4)
    optimizer = front_end.SGD(schedule, gradient_accumulation_steps=2, backend="native")
    variable = tf.Variable([0.0])
    optimizer.build([variable])

    @tf.function(jit_compile=jit_compile, autograph=False)
    def step():
        optimizer.apply_gradients([(tf.ones([1]), variable)])

    for _ in range(6):
        step()
    assert float(variable[0]) == -(0 + 0.25 + 0.5)


@pytest.mark.parametrize(
    ("factors", "arguments", "message"),
    [
        ("constant*linear_warmpu", {}, "'linear_warmpu'. Did you mean `linear_warmup`"),
        ("", {}, "unknown factor ''"),
        (0.1, {}, "`factors` must be a string"),
        ("rsqrt_hidden_size", {}, "needs `hidden_size`"),
        ("constant", {"warmup_steps": 5}, "No factor of 'constant' uses `warmup_steps`"),
        ("constant", {"constant": -1}, "constant=-1"),
        ("constant", {"warmup_steps": None}, "`warmup_steps` must be an integer"),
        ("exp_decay", {"decay_steps": 0}, "decay_steps=0"),
        ("single_cycle_cos_decay", {"train_steps": 100}, "`train_steps` above `warmup_steps`"),
        ("rsqrt_normalized_decay", {"warmup_steps": 0}, "at least 1"),
        ("legacy", {"decay_scheme": "naom"}, "decay_scheme='naom'"),
        ("legacy", {"decay_scheme": "piecewise", "boundaries": [1]}, "equally long"),
        ("legacy", {"decay_scheme": "piecewise", "boundaries": [2, 1]}, "must increase"),
    ],
)
def test_bad_arguments(factors, arguments, message):
    with pytest.raises(ValueError, match=message):
        tf_optim.schedules.FactorSchedule(factors, **arguments)


def test_bad_hparams_are_named():
    from_hparams = tf_optim.schedules.FactorSchedule.from_hparams
    with pytest.raises(ValueError, match="hparam `learning_rate_warmup_steps`"):
        from_hparams({"learning_rate_warmup_steps": -1})
    with pytest.warns(UserWarning, match="Did you mean `learning_rate_warmup_steps`"):
        from_hparams({"learning_rate_warmup_step": 1})
