"""What every optimizer promises, on each front end, backend and state format."""

import json

import numpy as np
import pytest
import tensorflow as tf

from tests import table
from tests.harness import (
    BACKENDS,
    FORMATS,
    FRONT_ENDS,
    CheckedRun,
    Run,
    assert_close,
    assert_same_update,
    bits,
    changed,
    class_of,
    state_of,
    to_tensor,
)
from tests.oracle import Rows


def start(kind, name, front, backend, state_dtype, mode="eager", **others):
    options = table.options_for(name, backend=backend, state_dtype=state_dtype, **others)
    return kind(name, table.weights(), front, mode, **options)


def test_the_table_has_every_optimizer(front_end):
    classes = {name for name in front_end.__all__ if isinstance(getattr(front_end, name), type)}
    classes |= {f"addons.{name}" for name in front_end.addons.__all__ if "Cyclical" not in name}
    assert classes - {
        "LossScaleOptimizer",
        "Optimizer",
        "addons.AverageModelCheckpoint",
        *table.WRAPPERS,
    } == set(table.OPTIMIZERS)


@pytest.mark.parametrize("state_dtype", FORMATS)
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", table.OPTIMIZERS)
def test_follows_the_oracle(name, backend, state_dtype):
    front = FRONT_ENDS[(BACKENDS.index(backend) + FORMATS.index(state_dtype)) % len(FRONT_ENDS)]
    run = start(CheckedRun, name, front, backend, state_dtype, gradient_accumulation_steps=2)
    batches = table.batches(7)
    batches[3][2][0] = np.nan
    run.train(batches)
    assert (run.oracle.iterations, run.oracle.skipped_steps) == (3, 1)
    assert run.optimizer.active_backend == backend


@pytest.mark.parametrize("name", table.OPTIMIZERS)
def test_follows_the_oracle_with_the_default_options(name, front_end):
    front = front_end.__name__.split(".")[-1]
    CheckedRun(name, table.weights(), front, **table.REQUIRED.get(name, {})).train(table.batches(3))


@table.covering(0, ["native"])
def test_follows_the_oracle_in_a_graph(name, front, backend, state_dtype):
    start(CheckedRun, name, front, backend, state_dtype, "graph").train(table.batches(6))


@table.covering(1, ["native"])
def test_xla_gives_the_bits_of_an_eager_run(name, front, backend, state_dtype):
    runs = [start(Run, name, front, backend, state_dtype, mode) for mode in ("eager", "xla")]
    eager, compiled = (run.train(table.batches(6)).bits() for run in runs)
    if name == "Muon":  # XLA has matrix products of its own
        for pair in zip(*(run.variables for run in runs), table.weights().values(), strict=True):
            assert_same_update(*pair)
        return
    if name == "YellowFin":  # XLA rounds the tuner's float64 functions differently
        eager, compiled = (bits(run.variables) for run in runs)
    assert not changed(eager, compiled)


@pytest.mark.parametrize(
    ("name", "state_dtype", "mode"),
    [
        ("AdamW", "int8", "xla"),
        ("Adafactor", "float32", "xla"),
        ("LazyAdam", "bfloat16", "graph"),
        ("YellowFin", "float32", "graph"),
    ],
)
def test_the_portable_backend_follows_the_oracle_when_traced(name, state_dtype, mode):
    start(CheckedRun, name, FRONT_ENDS[-1], "portable", state_dtype, mode).train(table.batches(6))


@table.covering(2)
def test_only_the_accumulator_changes_on_a_micro_step_and_nothing_on_a_skip(
    name, front, backend, state_dtype
):
    run = start(Run, name, front, backend, state_dtype, gradient_accumulation_steps=2)
    batches = table.batches(4)
    batches[3][1][1, 2, 3] = np.nan
    run.train(batches[:2])
    names = [variable.name for variable in [*run.variables, *state_of(run.optimizer)]]

    def names_changed_by(gradients):
        before = run.bits()
        run.step(gradients)
        return {names[k].split("/")[-1].strip("_:0123") for k in changed(before, run.bits())}

    assert names_changed_by(batches[2]) - {"marks", "listed_rows"} == {"micro_step", "gradient_sum"}
    assert names_changed_by(batches[3]) == {"skipped_steps"}


@table.covering(3)
def test_weights_keep_their_bits_at_rate_zero(name, front, backend, state_dtype):
    run = start(Run, name, front, backend, state_dtype, gradient_accumulation_steps=None)
    run.train(table.batches(2))
    run.optimizer.set_lr_scale("kernel", 0.0)
    before = bits(run.variables)
    run.train(table.batches(2, seed=2))
    assert changed(before, bits(run.variables)) == [0, 2]
    run.optimizer.set_lr_scale("kernel", 1.0)
    run.train(table.batches(1))
    assert changed(before, bits(run.variables)) == [0, 1, 2]
    assert np.isfinite(run.variables[1].numpy()).all()


@table.covering(4)
def test_resumes_bit_for_bit_from_a_checkpoint(name, front, backend, state_dtype, tmp_path):
    batches, unbroken = table.batches(5), start(Run, name, front, backend, state_dtype)
    paths = []
    for k, gradients in enumerate(batches):
        paths.append(unbroken.checkpoint().write(str(tmp_path / f"before_{k}")))
        unbroken.step(gradients)
    for k in range(5) if backend == "native" else (3,):
        resumed = start(Run, name, front, backend, state_dtype)
        if k % 2 == 0:
            resumed.train(batches[:1])  # otherwise it is not built when the state arrives
        resumed.checkpoint().read(paths[k]).expect_partial()
        assert not changed(unbroken.bits(), resumed.train(batches[k:]).bits()), k


@table.covering(5)
def test_a_checkpoint_continues_on_the_other_backend(name, front, backend, state_dtype, tmp_path):
    (other,) = set(BACKENDS) - {backend}
    batches = table.batches(6)
    first = start(CheckedRun, name, front, backend, state_dtype).train(batches[:5])
    second = start(CheckedRun, name, front, other, state_dtype).build()
    second.checkpoint().read(first.checkpoint().write(str(tmp_path / "run"))).assert_consumed()
    assert not changed(first.bits(), second.bits())
    second.oracle = first.oracle
    second.train(batches[5:])
    assert second.optimizer.active_backend == other


@table.covering(0, ["native"])
def test_the_config_is_json_and_recreates_the_optimizer(name, front, backend, state_dtype):
    first, second = (start(Run, name, front, backend, state_dtype).build() for _ in range(2))
    config = json.loads(json.dumps(first.optimizer.get_config()))
    second.optimizer = type(first.optimizer).from_config(config)
    assert second.optimizer.get_config() == config
    assert not changed(first.train(table.batches(6)).bits(), second.train(table.batches(6)).bits())


def joined(first, second):
    """The sum of two replicas' gradients."""
    rows = Rows(*(np.concatenate(pair) for pair in zip(first[0], second[0], strict=True)))
    return [rows, first[1] + second[1], first[2] + second[2]]


REPLICATED = [
    (name, FRONT_ENDS[k % len(FRONT_ENDS)], "portable" if k == 0 else "native", FORMATS[k % 3])
    for k, name in enumerate(table.OPTIMIZERS)
]


@pytest.mark.parametrize(("name", "front", "backend", "state_dtype"), REPLICATED)
def test_two_replicas_equal_one(name, front, backend, state_dtype, mirrored_strategy):
    single = start(Run, name, front, backend, state_dtype)
    with mirrored_strategy.scope():
        mirrored = start(Run, name, front, backend, state_dtype)
    step = tf.function(lambda g: mirrored_strategy.run(mirrored.apply, (g,)), autograph=False)
    for pair in zip(table.batches(6), table.batches(6, seed=2), strict=True):
        single.step(joined(*pair))
        step(
            mirrored_strategy.experimental_distribute_values_from_function(
                lambda context, pair=pair: [
                    to_tensor(g) for g in pair[context.replica_id_in_sync_group]
                ]
            )
        )
    for alone, shared in zip(single.variables, mirrored.variables, strict=True):
        assert_close(shared, alone, 1e-6)
    for variable in [*mirrored.variables, *state_of(mirrored.optimizer)]:
        first, second = bits(getattr(variable, "_value", variable).values)
        assert first == second, variable.name


@pytest.mark.parametrize("name", table.OPTIMIZERS)
def test_minimizes_a_quadratic(name):
    rate = {"Adagrad": 0.5, "Ftrl": 0.5, "Lion": 0.02, "Adadelta": 30.0}.get(name, 0.05)
    if name == "Muon":  # whose steps keep their length, however near the target is
        rate = tf.keras.optimizers.schedules.CosineDecay(1.0, 400)
    target = np.linspace(0.5, 1.5, 4096, dtype=np.float32).reshape(64, 64)
    variable = tf.Variable(-target[::-1])
    scale = 1 / target.size if name == "YellowFin" else 1.0  # which is made for a mean loss
    optimizer = class_of(FRONT_ENDS[0], name)(
        learning_rate=rate,
        grad_scale=scale,
        state_dtype="int8",
        backend="native",
        **table.REQUIRED.get(name, {}),
    )
    optimizer.build([variable])

    @tf.function
    def train():
        for _ in tf.range(400):
            optimizer.apply_gradients([(variable - target, variable)])

    train()
    assert np.abs(variable.numpy() - target).mean() < 0.05
