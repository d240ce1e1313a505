"""`accumulate_locally=True` on two replicas of one process. tests/distribute has it on workers."""

import numpy as np
import pytest
import tensorflow as tf

import tf_optim
from tests import table
from tests import training as models
from tests.harness import FRONT_ENDS, Run, assert_same_update, needs_keras3, state_of, to_tensor
from tests.oracle import Oracle, Rows
from tests.step import scenarios
from tf_optim._base import replicas

LOCAL = {"gradient_accumulation_steps": 3, "accumulate_locally": True}


class Replicated(Run):
    """Each step takes a list of gradients for each replica."""

    def __init__(self, strategy, name="AdamW", eager=False, wrap=None, **options):
        with strategy.scope():
            super().__init__(name, table.weights(), **table.options_for(name) | LOCAL | options)
            self.optimizer = wrap(self.optimizer) if wrap else self.optimizer

        def step(both):
            own = strategy.experimental_distribute_values_from_function(
                lambda context: both[context.replica_id_in_sync_group]
            )
            strategy.run(self.apply, (own,))

        self.function = step if eager else tf.function(step, autograph=False)

    def step(self, both):
        self.function([[to_tensor(g) for g in own] for own in both])

    def assert_follows(self, oracle):
        counts = [int(x.numpy()) for x in (self.optimizer.iterations, self.optimizer.skipped_steps)]
        assert counts == [oracle.iterations, oracle.skipped_steps]
        for variable, expected, start in zip(
            self.variables, oracle.weights, self.weights.values(), strict=True
        ):
            assert_same_update(variable, expected, start)
            np.testing.assert_array_equal(*getattr(variable, "_value", variable).values)


def pairs(count):
    return list(zip(table.batches(count), table.batches(count, seed=2), strict=True))


def added(first, second):
    if isinstance(first, Rows):
        return Rows(*map(np.concatenate, zip(first, second, strict=True)))
    return None if first is None else first + second


def oracle_after(batches, name="AdamW", family="keras3", **options):
    oracle = Oracle(name, table.weights(), family=family, **table.options_for(name) | options)
    for first, second in batches:
        oracle.apply(list(map(added, first, second)))
    return oracle


@pytest.mark.parametrize(
    ("name", "backend", "eager", "options"),
    [
        ("AdamW", "native", False, {}),
        ("LazyAdam", "native", True, {"rowwise": True}),
        ("LazyAdam", "portable", False, {}),
        ("YellowFin", "native", False, {}),
        ("Adafactor", "native", False, {"groups": [{"match": "kernel", "lazy": True}]}),
        ("Muon", "native", False, {"warmup_steps": 3}),
        ("Lamb", "native", True, {"lazy": True}),
        ("Nadam", "portable", True, {}),
        ("ScheduleFreeAdamW", "native", True, {}),
        ("addons.AdaBelief", "native", True, {}),
    ],
)
def test_follows_the_oracle_with_skips(mirrored_strategy, name, backend, eager, options):
    """One replica's gradient is bad on a micro-step, and the other's on a step that would close."""
    batches = pairs(9)
    batches[1][0][2][0], batches[3][1][0].values[0, 0] = np.nan, np.inf
    for k, (first, second) in enumerate(batches):
        first[1][k % 2], second[1][:2] = 0, 0  # rows of the kernel, which may be lazy
    run = Replicated(mirrored_strategy, name, eager, backend=backend, **options).train(batches)
    oracle = oracle_after(batches, name, run.front_end, **options)
    assert (oracle.iterations, oracle.skipped_steps) == (2, 2)
    run.assert_follows(oracle)


def looking_ahead(front_end, variables, **options):
    inner = front_end.Adam(0.05, rowwise=True, lazy=True, clipnorm=9.0, warmup_steps=3)
    return front_end.addons.Lookahead(inner, sync_period=2, **options)


def each_with_its_own_clipping(front_end, variables, **options):
    optimizers = [
        front_end.Adagrad(0.1, rowwise=True, lazy=True, clipvalue=0.3),
        front_end.Muon(0.05, global_clipnorm=2.0),
        front_end.SGD(0.1, clipnorm=0.5),
    ]
    pairs = list(zip(optimizers, variables, strict=True))
    return front_end.addons.MultiOptimizer(pairs, warmup_steps=3, **options)


@pytest.mark.parametrize(
    ("make", "front"),
    [(looking_ahead, FRONT_ENDS[0]), (each_with_its_own_clipping, FRONT_ENDS[-1])],
)
def test_addons_around_other_optimizers_equal_one_device(make, front, front_end, mirrored_strategy):
    batches, run = pairs(6), Replicated(mirrored_strategy, front_end=front)
    with mirrored_strategy.scope():
        run.optimizer = make(front_end, run.variables, **LOCAL)
    alone = Run("SGD", table.weights(), front)
    alone.optimizer = make(front_end, alone.variables, gradient_accumulation_steps=3)
    run.train(batches), alone.train([list(map(added, *both)) for both in batches])
    assert run.optimizer.accumulate_locally and run.optimizer.iterations.numpy() == 2
    for variables in zip(run.variables, alone.variables, run.weights.values(), strict=True):
        assert_same_update(*variables)


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_a_variable_without_a_gradient_on_the_closing_step(front, mirrored_strategy):
    batches, options = pairs(6), {"global_clipnorm": None}
    for first, second in batches[1:]:
        first[2] = second[2] = None
    run = Replicated(mirrored_strategy, front_end=front, **options).train(batches)
    run.assert_follows(oracle_after(batches, **options))


def test_parts_whose_sum_would_overflow_are_skipped(mirrored_strategy):
    batches = pairs(4)
    batches[1][0][2][0] = batches[1][1][2][0] = 3e38
    run = Replicated(mirrored_strategy, eager=True, grad_scale=1.0).train(batches)
    with np.errstate(over="ignore"):
        run.assert_follows(oracle_after(batches, grad_scale=1.0))


def test_only_an_update_exchanges_gradients(mirrored_strategy, monkeypatch):
    combine, sizes = replicas.combine, []

    def counted(values, largest):
        sizes.extend(int(tf.size(value)) for value in values)
        return combine(values, largest)

    monkeypatch.setattr(replicas, "combine", counted)
    run, batches = Replicated(mirrored_strategy, eager=True), pairs(3)
    run.train(batches[:2])
    assert sizes == [3 * 6] * 4  # the sums that decide on skipping
    run.step(batches[2])
    rows = {row for both in batches for own in both for row in own[0].indices}
    assert sorted(sizes[6:]) == sorted([len(rows) * 33, 3 * 40 * 35, 7] * 2)


def test_a_checkpoint_on_a_micro_step_holds_the_whole_sum(front, mirrored_strategy, tmp_path):
    batches, options = pairs(6), {"front_end": front, "lazy": True}
    first = Replicated(mirrored_strategy, **options).train(batches[:4])
    path = first.checkpoint().write(str(tmp_path / "c"))
    second = Replicated(mirrored_strategy, **options)
    alone = Run("AdamW", table.weights(), **table.options_for("AdamW") | options)
    for run in (second, alone):
        run.checkpoint().read(path)
    assert first.train(batches[4:]).bits() == second.train(batches[4:]).bits()
    oracle = oracle_after(batches, lazy=True)
    second.assert_follows(oracle)
    alone.train([list(map(added, *both)) for both in batches[4:]])
    assert_same_update(alone.variables[0], oracle.weights[0], alone.weights["embeddings"])


def test_a_model_file_holds_it_too(front, keras, mirrored_strategy, tmp_path):
    def make(strategy):
        model, optimizer = scenarios.create(front, strategy, **LOCAL)
        with (strategy or tf.distribute.get_strategy()).scope():
            model.compile(optimizer, "mse", jit_compile=False)
        models.fit(model, 4)
        return model

    path = str(tmp_path / ("model.h5" if front == "legacy" else "model.keras"))
    make(mirrored_strategy).save(path)
    loaded, alone = keras.models.load_model(path), make(None)
    assert loaded.optimizer.accumulate_locally
    for model in (loaded, alone):
        models.fit(model, 2)
    models.assert_close(*(models.snapshot(model, model.optimizer) for model in (loaded, alone)))


@needs_keras3
def test_one_replicas_values_are_not_taken_for_the_whole(mirrored_strategy):
    optimizer = Replicated(mirrored_strategy, eager=True).train(pairs(1)).optimizer
    with pytest.raises(ValueError, match="only one replica's gradients"):
        optimizer.set_weights([variable.numpy() for variable in state_of(optimizer)])


def test_a_loss_scaler_backs_off_on_every_replica(front, front_end, mirrored_strategy):
    def wrap(inner):
        return front_end.LossScaleOptimizer(inner, initial_scale=2.0)

    batches = pairs(4)
    batches[0][1][1][0, 0, 0] = np.inf
    run = Replicated(mirrored_strategy, wrap=wrap, front_end=front).train(batches)
    run.assert_follows(oracle_after(batches))
    assert [float(copy.numpy()) for copy in run.optimizer._dynamic_scale.scale.values] == [1, 1]


@pytest.mark.parametrize(
    "option",
    [{"zero_infs": True}, {"zero_nans": True}, {"saturate": 1}, {"gradient_transformers": [list]}],
)
def test_what_needs_each_summed_gradient_is_refused(front_end, option):
    ((name, value),) = option.items()
    message = f"`{name}` needs each micro-step's gradient summed .* `accumulate_locally=True`"
    with pytest.raises(ValueError, match=message):
        front_end.SGD(**LOCAL, **option)
    optimizer, variable = front_end.SGD(**LOCAL), tf.Variable(1.0)
    with pytest.raises(ValueError, match=message):
        setattr(optimizer, name, value)
        optimizer.apply_gradients([(variable * 1, variable)])


def test_other_refusals(mirrored_strategy):
    legacy = tf_optim.legacy
    with pytest.raises(ValueError, match="needs `gradient_accumulation_steps`"):
        legacy.SGD(accumulate_locally=True)
    with pytest.raises(ValueError, match="`gradient_aggregator` needs"):
        legacy.SGD(gradient_aggregator=list, **LOCAL)
    with pytest.raises(ValueError, match="belongs to the whole step"):
        legacy.SGD(groups=[tf_optim.Group("w", optimizer=legacy.SGD(**LOCAL))])
    with pytest.raises(ValueError, match="belongs to the whole step"):
        legacy.addons.MultiOptimizer([(legacy.SGD(**LOCAL), "w")])
    with pytest.raises(ValueError, match="`zero_nans` needs"):
        legacy.addons.SWA(legacy.SGD(**LOCAL), zero_nans=True)
    stock = scenarios.packages("legacy")[1].mixed_precision.LossScaleOptimizer
    with pytest.raises(ValueError, match="tf_keras's LossScaleOptimizer"):
        Replicated(mirrored_strategy, eager=True, wrap=stock, front_end="legacy").train(pairs(1))
    run = Replicated(mirrored_strategy, eager=True, front_end=FRONT_ENDS[0]).train(pairs(1))
    with pytest.raises(ValueError, match="cannot change now"):
        run.optimizer.accumulate_locally = False
