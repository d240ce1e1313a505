"""Variables that arrive after the first step, and gradients that come and go."""

import concurrent.futures

import numpy as np
import pytest
import tensorflow as tf

from tests import models
from tests.harness import BACKENDS, CheckedRun, Run, bits, changed, draw, run_python
from tests.oracle import Rows
from tf_optim import Group

pytestmark = pytest.mark.filterwarnings("ignore:Gradients do not exist")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("mode", ["eager", "graph", "xla", "mirrored"])
def test_a_late_variable_starts_like_any_other(front_end, mode, backend, mirrored_strategy):
    strategy = mirrored_strategy if mode == "mirrored" else tf.distribute.get_strategy()
    options = {"use_ema": True, "lr_map": {"late": 0.5}, "backend": backend}
    with strategy.scope():
        early, late, alone = (
            tf.Variable(draw(0, [(5,)])[0], name=n) for n in ("w", "late", "late")
        )
        shared, separate = front_end.AdamW(0.1, **options), front_end.AdamW(0.1, **options)

    def apply(optimizer, gradient, variables):
        strategy.run(lambda: optimizer.apply_gradients([(gradient + 0, v) for v in variables]))

    if mode != "eager":
        apply = tf.function(apply, jit_compile=mode == "xla", autograph=False)
    gradients = [tf.constant(g) for g in draw(1, [(5,)] * 6)]
    with pytest.warns(UserWarning, match="'late' matches none"):
        for gradient in gradients[:4]:
            apply(shared, gradient, [early])
    for gradient in gradients[4:]:
        apply(shared, gradient, [late, early])
        apply(separate, gradient, [alone])
    assert bits([late]) == bits([alone])
    assert bits(shared.read_state(late).values()) == bits(separate.read_state(alone).values())
    assert shared.iterations.numpy() == 6


def test_a_variable_starts_with_its_first_gradient_and_not_when_it_is_built(front_end):
    first, second, optimizer = tf.Variable([0.0]), tf.Variable([0.0]), front_end.Adam(0.1)

    @tf.function
    def both_in_turn():
        for variable in (first, first, first, second):
            optimizer.apply_gradients([(tf.ones(1), variable)])

    both_in_turn()
    np.testing.assert_allclose([first[0], second[0]], [-0.3, -0.1], 1e-5)


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_one_optimizer_trains_a_head_and_then_the_whole_model(front_end, keras, policy):
    keras.mixed_precision.set_global_policy(policy)
    try:
        model, optimizer = models.model(keras), front_end.Adam(0.01, epsilon=1e-9, backend="native")
        model.get_layer("body").trainable = model.get_layer("table").trainable = False
        model.compile(optimizer, "mse")
        models.fit(model, epochs=5)
        model.get_layer("body").trainable = model.get_layer("table").trainable = True
        before = model.get_layer("body").get_weights()[1]
        model.compile(model.optimizer, "mse")
        models.fit(model, count=8)
    finally:
        keras.mixed_precision.set_global_policy("float32")
    np.testing.assert_allclose(
        np.abs(model.get_layer("body").get_weights()[1] - before), 0.01, 1e-3
    )


@pytest.mark.filterwarnings("error:.*holds none")
def test_a_group_may_wait_for_a_frozen_layer(front_end, keras):
    model = models.model(keras)
    body = model.get_layer("body")
    optimizer, body.trainable = front_end.SGD(groups=[Group(body, name="late")]), False
    optimizer.build(model.trainable_variables)
    body.trainable = True
    optimizer.build(model.trainable_variables)
    assert [v.spec.config.names for v in optimizer._get_state().var_states][-2:] == [("late",)] * 2


def test_a_scale_that_was_set_earlier_reaches_a_late_variable(front_end):
    head, body = tf.Variable([0.0], name="head"), tf.Variable([0.0], name="body")
    optimizer = front_end.SGD(1.0, groups=[Group(body, lr_scale=4.0)])
    with pytest.warns(UserWarning, match="holds none"):
        optimizer.build([head]), optimizer.set_lr_scale(body, 0.25)
    optimizer.apply_gradients([(tf.ones(1), body)])
    optimizer.set_lr_scale(body, None)
    optimizer.apply_gradients([(tf.ones(1), body)])
    assert body.numpy() == -4.25


def test_a_second_optimizer_can_start_in_a_function_that_has_run(front_end):
    variable = tf.Variable([0.0])
    step = tf.function(lambda optimizer: optimizer.apply_gradients([(tf.ones(1), variable)]))
    for optimizer in (front_end.SGD(1.0), front_end.SGD(2.0), front_end.Adam(4.0)):
        step(optimizer)
    np.testing.assert_allclose(variable, -7, 1e-5)


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_a_bad_gradient_in_one_bucket_changes_no_other(front, mode):
    run = Run("Adam", draw(0, [(3,), (5, 2)]), front, mode)
    run.optimizer.build(run.variables[:1])
    before = run.build().bits()
    with pytest.raises(tf.errors.InvalidArgumentError, match="out of range"):
        run.step([np.ones(3, np.float32), Rows(np.int32([5]), np.ones((1, 2), np.float32))])
    assert not changed(before, run.bits())


def test_threads_each_step_their_own_variable(front_end):
    variables, optimizer = [tf.Variable(tf.zeros(4)) for _ in range(4)], front_end.SGD(1.0)

    def work(k):
        for _ in range(50):
            optimizer.apply_gradients([(tf.fill([4], k + 1.0), variables[k])])

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert [v.numpy()[0] for v in variables] == [-50, -100, -150, -200]
    assert optimizer.iterations.numpy() == 200


@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
@pytest.mark.parametrize(
    ("name", "backend", "lazy"),
    [
        ("AdamW", "native", True),
        ("Adafactor", "portable", False),
        ("YellowFin", "native", False),
        ("AdamW", "portable", True),
        ("Adafactor", "native", False),
    ],
)
def test_a_missing_gradient_counts_as_zero_in_its_update(name, backend, lazy, mode):
    shapes = [(3,), (5, 4), ()]
    options = {"gradient_accumulation_steps": 2, "use_ema": True, "global_clipnorm": 1.0}
    run = CheckedRun(
        name, draw(0, shapes), mode=mode, learning_rate=0.1, backend=backend, lazy=lazy, **options
    )
    for k, given in enumerate([True, False, False, False, True, False, False, True]):
        first, dense, scalar = draw(k + 1, shapes)
        rows = Rows(np.int32([1, 3, 1]), dense[:3])
        run.step([first, rows if given else None, scalar if given else None])
    assert not np.any(run.arrays(1)["gradient_sum"])


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_resumed_update_is_the_mean_of_what_was_accumulated(front, backend, tmp_path):
    first, second = (
        Run(
            "SGD",
            [np.zeros(1, np.float32)],
            front,
            learning_rate=1.0,
            backend=backend,
            gradient_accumulation_steps=n,
        )
        for n in (16, 2)
    )
    ones = [np.ones(1, np.float32)]
    second.checkpoint().read(first.train([ones] * 15).checkpoint().write(str(tmp_path / "run")))
    assert second.train([ones]).variables[0].numpy() == -1
    assert second.train([ones] * 2).variables[0].numpy() == -2


@pytest.mark.parametrize("frozen_by", ["lr_scale", "rate", "gradient", "gate", "callback"])
def test_weights_that_do_not_move_keep_their_bits_under_a_coarse_average(front, frozen_by):
    settings = {
        "lr_scale": {"lr_scale": 0},
        "rate": {"learning_rate": 0.0},
        "gate": {"gate_block": (4, 4)},
    }
    groups, shapes = [Group("w0", **settings.get(frozen_by, {}))], [(8, 8), (8, 8)]
    options = {"use_ema": True, "ema_dtype": "bfloat16", "learning_rate": 0.1, "groups": groups}
    run = Run("Adam", draw(0, shapes), front, **options).build()
    if frozen_by == "gate":
        run.optimizer.gate(run.variables[0]).assign([[0, 0], [1, 1]])
    if frozen_by == "callback":
        run.train([draw(1, shapes)] * 2).optimizer.set_lr_scale("w0", 0)
    before, (first, second) = run.variables[0].numpy()[:4], draw(1, shapes)
    run.train([[None if frozen_by == "gradient" else first, second]] * 3)
    run.optimizer.finalize_variable_values(run.variables)
    np.testing.assert_array_equal(run.variables[0].numpy()[:4], before)
    np.testing.assert_array_equal(
        run.variables[1], run.optimizer.read_state(run.variables[1])["average"]
    )


def test_memory_stays_flat_and_a_build_needs_no_more_than_its_state():
    code = """
        import pathlib, re, warnings
        import numpy as np, tensorflow as tf, tf_optim

        def megabytes(field):
            status = pathlib.Path("/proc/self/status").read_text()
            return int(re.search(field + r":\\s*(\\d+)", status)[1]) / 1024

        tf_optim.Adagrad(state_dtype="int8").build([tf.Variable(tf.zeros([64, 64]))])
        table, before = tf.Variable(tf.zeros([250_000, 64])), megabytes("VmHWM")
        for cls, state_dtype in ((tf_optim.Adagrad, "int8"), (tf_optim.Adagrad, "bfloat16")):
            cls(state_dtype=state_dtype).build([table])
        print(megabytes("VmHWM") - before)

        warnings.simplefilter("ignore")
        variables = [tf.Variable(tf.zeros([4, 4])) for _ in range(100)]
        random = np.random.default_rng(0)
        gradients = [tf.ones([4, 4]), tf.IndexedSlices(tf.ones([1, 4]), tf.constant([2]))] * 50
        optimizer = tf_optim.Adam(backend="native")
        for step in range(400):
            before = megabytes("VmRSS") if step == 100 else before
            given = [g if random.integers(2) else None for g in gradients]
            optimizer.apply_gradients(zip(given, variables))
        print(megabytes("VmRSS") - before)
    """
    build, steps = map(float, run_python(code, CUDA_VISIBLE_DEVICES="").split())
    assert build < 61  # what the float32 accumulator takes
    assert steps < 5
