"""`param_qspec`, `mean_qspec`, `var_qspec` and `ema_qspec`."""

import json

import numpy as np
import pytest
import tensorflow as tf

import tf_optim
from tests.quantization import reference
from tests.quantization.reference import assert_same_bits, read_log
from tf_optim import Group, QuantizeSpec

COARSE = QuantizeSpec(5, 2)
STOCHASTIC = {
    "param_qspec": "e4f11",
    "mean_qspec": "e5f10",
    "var_qspec": "e5f10",
    "ema_qspec": QuantizeSpec(5, 6, stochastic=2),
    "use_ema": True,
}


def normal(seed, shape=(6, 8)):
    return np.float32(np.random.default_rng(seed).normal(size=shape))


def tensors(optimizer, variable):
    found = {name: value.numpy() for name, value in optimizer.read_state(variable).items()}
    return found | {"weight": variable.numpy()}


def on_grid(x, fbits=2):
    return np.array_equal(x, reference.rounded(x, QuantizeSpec(8, fbits)))


def assert_same_tensors(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_same_bits(actual[name], expected[name])


@pytest.mark.parametrize("backend", ["native", "portable"])
def test_adam_rounds_after_the_constraint_and_before_the_average(front, front_end, backend):
    specs = [QuantizeSpec(4, 6), QuantizeSpec(4, 3), QuantizeSpec(5, 4), QuantizeSpec(4, 5)]
    options = dict(zip(["param_qspec", "mean_qspec", "var_qspec", "ema_qspec"], specs, strict=True))
    optimizer = front_end.Adam(
        0.1, 0.8, 0.9, use_ema=True, ema_momentum=0.7, backend=backend, **options
    )
    variable = tf.Variable(normal(0), constraint=lambda w: tf.minimum(w, 0.77))
    round_p, round_m, round_v, round_e = map(reference.Adaptive, specs)
    p, m, v, e = np.float64(normal(0)), 0, 0, None
    e = p if front == "keras2" else e
    for t in range(1, 9):
        g = np.float64(normal(t) * 3**t)
        optimizer.apply_gradients([(tf.constant(g, tf.float32), variable)])
        m, v = 0.8 * m + 0.2 * g, 0.9 * v + 0.1 * g * g
        p = p - 0.1 * np.sqrt(1 - 0.9**t) / (1 - 0.8**t) * m / (np.sqrt(v) + 1e-7)
        p, m, v = round_p(np.minimum(p, 0.77)), round_m(m), round_v(v)
        e = round_e(p if e is None else e + (p - e) * np.float32(0.3))
        expected = {"weight": p, "m": m, "v": v, "average": e}
        assert_same_tensors(tensors(optimizer, variable), expected)


@pytest.mark.parametrize(
    ("name", "arguments", "means", "variances"),
    [
        ("Adam", {"amsgrad": True}, ["m"], ["v", "vhat"]),
        ("SGD", {}, [], []),
        ("SGD", {"momentum": 0.9}, ["momentum"], []),
        ("Adafactor", {}, [], ["row_moment", "column_moment"]),
        ("Adafactor", {"beta_1": 0.9}, ["m"], ["row_moment", "column_moment"]),
        ("Adagrad", {}, [], ["accumulator"]),
        ("RMSprop", {"momentum": 0.9}, ["momentum"], ["v"]),
        ("RMSprop", {"centered": True}, [], []),
        ("Ftrl", {}, [], ["accumulator"]),
        ("Lion", {}, ["m"], []),
        ("YellowFin", {}, ["momentum"], []),
    ],
)
def test_each_option_rounds_its_own_tensors_or_is_refused(name, arguments, means, variances):
    targets = {"param": ["weight"], "ema": ["average"], "mean": means, "var": variances}
    for kind, expected in targets.items():
        options = arguments | {f"{kind}_qspec": COARSE, "use_ema": True, "backend": "native"}
        if not expected:
            with pytest.raises(ValueError, match=f"`{kind}_qspec` is given, but"):
                getattr(tf_optim, name)(**options)
            continue
        optimizer, variable = getattr(tf_optim, name)(**options), tf.Variable(normal(0))
        for seed in (1, 2):
            optimizer.apply_gradients([(tf.constant(normal(seed)), variable)])
        rounded = {key for key, x in tensors(optimizer, variable).items() if on_grid(x)}
        # An average of rounded weights may be round too.
        assert rounded - ({"average"} if kind == "param" else set()) == set(expected)


def test_a_moment_format_leaves_the_average_one_step_per_update():
    optimizer = tf_optim.legacy.Lion(1.0, use_ema=True, ema_momentum=0.5, mean_qspec=COARSE)
    variable = tf.Variable([0.0])
    for _ in range(2):
        optimizer.apply_gradients([(tf.ones(1), variable)])
    assert optimizer.read_state(variable)["average"] == -1.5


def test_stochastic_weights_follow_steps_that_nearest_rounding_loses():
    def train(stochastic):
        optimizer = tf_optim.SGD(1e-3, param_qspec=QuantizeSpec(stochastic=stochastic))
        variable = tf.Variable(tf.fill([10_000], 1.75))

        @tf.function
        def step():
            optimizer.apply_gradients([(tf.ones(10_000), variable)])

        for _ in range(100):
            step()
        return np.mean(variable)

    assert train(0) == 1.75
    assert train(2) == pytest.approx(1.65, abs=4 * np.sqrt(0.1 * 0.125 / 10_000))


def test_only_real_updates_round_and_count(front_end, tmp_path):
    spec = QuantizeSpec(5, 2, logfile=tmp_path / "log")
    optimizer = front_end.SGD(param_qspec=spec, gradient_accumulation_steps=2, skip_nonfinite=True)
    variable = tf.Variable(normal(0), name="w")

    @tf.function
    def step(gradient):
        optimizer.apply_gradients([(gradient, variable)])

    for gradient in (normal(1), normal(1) * np.nan):
        step(gradient)
        assert_same_bits(variable, normal(0))
    step(normal(1))
    assert on_grid(variable.numpy())
    assert [row[-2:] for row in read_log(tmp_path / "log")[1:]] == [["1", "w/weight"]]


def test_closed_blocks_and_rate_zero_keep_their_bits(front_end):
    gated, frozen = tf.Variable(normal(0), name="gated"), tf.Variable(normal(1), name="frozen")
    optimizer = front_end.Adam(
        0.1,
        groups=[Group("gated", gate_block=(3, 8)), Group("frozen", lr_scale=0.0)],
        backend="native",
        **STOCHASTIC,
    )
    pairs = [(tf.constant(normal(2)), gated), (tf.constant(normal(3)), frozen)]
    optimizer.apply_gradients(pairs)
    before = tensors(optimizer, gated)
    optimizer.gate(gated).assign([[0], [1]])
    optimizer.param_qspec = optimizer.mean_qspec = optimizer.var_qspec = COARSE
    optimizer.ema_qspec = COARSE
    optimizer.apply_gradients(pairs)
    for name, value in tensors(optimizer, gated).items():
        assert_same_bits(value[:3], before[name][:3])
        assert on_grid(value[3:]) and not on_grid(value[:3])
    assert_same_bits(frozen, normal(1))


def train(optimizer, variable, seeds, run=lambda step: step):
    def step(gradient):
        optimizer.apply_gradients([(gradient, variable)])

    step = run(step)
    for seed in seeds:
        step(tf.constant(normal(seed) * 2**seed))
    return tensors(optimizer, variable)


def test_config_and_checkpoint_resume_bit_for_bit(front_end, tmp_path):
    first, variable = front_end.Adam(0.1, seed=3, **STOCHASTIC), tf.Variable(normal(0))
    train(first, variable, range(6))
    path = tf.train.Checkpoint(o=first, v=variable).save(str(tmp_path / "ckpt"))
    second = front_end.Adam.from_config(json.loads(json.dumps(first.get_config())))
    assert second.param_qspec == QuantizeSpec(copy="e4f11")
    other = tf.Variable(normal(9))
    tf.train.Checkpoint(o=second, v=other).restore(path)
    assert_same_tensors(train(second, other, range(6, 9)), train(first, variable, range(6, 9)))

    plain = front_end.Adam(0.1, use_ema=True)
    plain.build([other])
    with pytest.warns(UserWarning, match="dropped.*weight_quantizer"):
        tf.train.Checkpoint(o=plain).restore(path)


def test_xla_and_replicas_give_the_same_bits(front_end, mirrored_strategy):
    def create():
        return front_end.Adam(0.1, **STOCHASTIC), tf.Variable(normal(0))

    def compiled(step):
        return tf.function(step, jit_compile=True)

    def mirrored(step):
        return tf.function(lambda g: mirrored_strategy.run(lambda: step(g / 2)))

    expected = train(*create(), range(3))
    assert_same_tensors(train(*create(), range(3), compiled), expected)
    with mirrored_strategy.scope():
        optimizer, variable = create()
    assert_same_tensors(train(optimizer, variable, range(3), mirrored), expected)
    for copies in (variable, *optimizer._get_state().variables.values()):
        np.testing.assert_array_equal(*copies.values)


def test_bfloat16_state_holds_a_narrower_format():
    optimizer = tf_optim.BlocksparseAdam(fp16=True, mean_qspec=COARSE, var_qspec="e6f7")
    variable = tf.Variable(normal(0, (64, 64)))
    optimizer.apply_gradients([(tf.constant(normal(1, (64, 64))), variable)])
    state = tensors(optimizer, variable)
    assert on_grid(state["m"]) and not on_grid(state["v"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ema_qspec": COARSE}, "needs `use_ema=True`"),
        ({"param_qspec": 8}, "`param_qspec` must be a QuantizeSpec"),
        ({"mean_qspec": COARSE, "state_dtype": "int8"}, "state_dtype='int8'"),
        ({"mean_qspec": COARSE, "groups": [Group("w", state_dtype="int8")]}, "'m' of 'w' is uint8"),
        ({"var_qspec": "e5f10", "state_dtype": "bfloat16"}, "'v' of 'w' is bfloat16"),
    ],
)
def test_a_format_that_cannot_be_held_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        tf_optim.Adam(**options).build([tf.Variable(tf.ones([64, 64]), name="w")])
