"""`warmup_steps`, and schedules for settings other than the rate."""

import json

import numpy as np
import pytest

import tf_optim
from tests import models, table
from tests.harness import CheckedRun, Run, bits
from tf_optim import Group

SCHEDULED = {
    "AdamW": ["weight_decay", "beta_1", "beta_2", "epsilon", "grad_scale", "norm_scale", "decay"],
    "SGD": ["momentum"],
    "RMSprop": ["rho", "momentum"],
    "Muon": ["momentum", "adam_weight_decay", "adam_lr_ratio", "weight_decay"],
    "ScheduleFreeAdamW": ["weight_decay", "beta_2"],
    "addons.AdamW": ["weight_decay"],
    "addons.RectifiedAdam": ["weight_decay", "beta_1"],
}


def falling(keras):
    return keras.optimizers.schedules.PiecewiseConstantDecay([0, 1], [0.75, 0.5, 0.25])


def test_the_warm_up_scales_every_source_of_a_rate(front, keras):
    groups = [Group("w1", learning_rate=falling(keras)), Group("w2", lr_scale=3.0)]
    run = Run("SGD", np.zeros((3, 1), "f"), front, "graph", learning_rate=1.0, groups=groups)
    run.optimizer.warmup_steps = 4
    positions = []
    for _ in range(5):
        run.step(np.ones((3, 1), "f"))
        positions.append([-variable.numpy()[0] for variable in run.variables])
    shares, rates = np.array([1, 2, 3, 4, 4]) / 4, [[1] * 5, [0.75, 0.5, 0.25, 0.25, 0.25], [3] * 5]
    np.testing.assert_allclose(np.transpose(positions), np.cumsum(shares * rates, 1), 1e-6)
    with pytest.raises(ValueError, match="`warmup_steps` must be an integer"):
        run.optimizer.warmup_steps = -1


def test_the_warm_up_works_with_reduce_lr_on_plateau(front_end, keras):
    plateau = keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=1, min_delta=1e9)
    reduced = models.model(keras, front_end.SGD(0.125, warmup_steps=16))
    models.fit(reduced, epochs=4, callbacks=[plateau])
    rates = [0.125 * t / 16 * 0.5 ** max((t - 1) // 4 - 1, 0) for t in range(1, 17)]
    schedule = keras.optimizers.schedules.PiecewiseConstantDecay(list(range(15)), rates)
    scheduled = models.fit(models.model(keras, front_end.SGD(schedule)), epochs=4)
    assert bits(reduced.weights) == bits(scheduled.weights)


@pytest.mark.parametrize("name", SCHEDULED)
def test_a_setting_may_be_a_schedule(name, front, keras):
    options = {"learning_rate": 0.1} | dict.fromkeys(SCHEDULED[name], falling(keras))
    mode = "graph" if name in ("AdamW", "Muon") else "eager"
    run = CheckedRun(name, table.weights(), front, mode, **options).train(table.batches(3))
    config = json.loads(json.dumps(run.optimizer.get_config()))
    for revived in (
        type(run.optimizer).from_config(config),
        tf_optim.load_config(config, front_end=front),
    ):
        again = Run(name, table.weights(), front, mode, **options)
        again.optimizer = revived
        assert bits(again.train(table.batches(3)).variables) == bits(run.variables)
