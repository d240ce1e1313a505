"""What is particular to one algorithm."""

import numpy as np
import pytest

from tests.harness import BACKENDS, CheckedRun, Run, draw

pytestmark = pytest.mark.parametrize("backend", BACKENDS)

SHAPES = [(), (7,), (8, 32), (256, 256), (3, 3, 16, 32), (130, 2, 200)]
FULL = None
# For each of the shapes, those of its row and column moments.
FACTORINGS = {
    "last": (
        {},
        [FULL, FULL, [(8,), (32,)], [(256,)] * 2, [(3, 3, 16), (3, 3, 32)], [(130, 2), (130, 200)]],
    ),
    "mesh": (
        {"factored_axes": "largest", "min_dim_size_to_factor": 128, "beta_2": 0.9},
        [FULL, FULL, FULL, [(256,)] * 2, FULL, [(130, 2), (2, 200)]],
    ),
    "off": ({"factored": False}, [FULL] * 6),
}


@pytest.mark.parametrize(("options", "expected"), FACTORINGS.values(), ids=FACTORINGS)
def test_adafactor_keeps_only_the_factored_state(options, expected, backend):
    run = CheckedRun("Adafactor", draw(0, SHAPES), learning_rate=0.1, backend=backend, **options)
    run.train(draw(k, SHAPES) for k in (1, 2))
    for index, (shape, moments) in enumerate(zip(SHAPES, expected, strict=True)):
        assert [tuple(array.shape) for array in run.arrays(index).values()] == (moments or [shape])


@pytest.mark.parametrize("scale", [0.0, 1e-15, 1e15])
def test_adafactor_takes_gradients_of_any_scale(scale, backend):
    shapes = [(7,), (300, 20)]
    run = CheckedRun("Adafactor", draw(0, shapes), learning_rate=0.1, backend=backend)
    run.train(draw(k, shapes, scale) for k in (1, 2))


@pytest.mark.parametrize("name", ["Adafactor", "Adam", "RMSprop"])
def test_a_second_moment_without_memory_survives_a_falling_gradient(name, backend):
    options = {"Adafactor": {"beta_2": 0.0}, "Adam": {"beta_2": 0.0}, "RMSprop": {"rho": 0.0}}[name]
    run = Run(name, draw(0, [(7,), (5, 6)]), backend=backend, **options)
    run.train(draw(1, [(7,), (5, 6)], scale) for scale in (1.0, 1e-6, 1e-6))
    assert all(np.isfinite(variable.numpy()).all() for variable in run.variables)


def test_centered_rmsprop_survives_a_constant_gradient(backend):
    run = Run("RMSprop", draw(0, [(500,)]), rho=0.5, centered=True, backend=backend)
    run.train([draw(1, [(500,)], 100.0)] * 30)
    assert np.isfinite(run.variables[0].numpy()).all()


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize("preset", ["original", "tensor2tensor"])
def test_yellowfin_is_not_spoilt_by_zero_missing_or_non_finite_gradients(preset, backend):
    shapes = [(5,), (2, 3)]
    run = CheckedRun("YellowFin", draw(0, shapes), preset=preset, backend=backend)
    zeros, nans = ([np.full(shape, x, np.float32) for shape in shapes] for x in (0, np.nan))
    run.train([zeros, draw(1, shapes), nans, draw(2, shapes), zeros, [None, draw(3, shapes)[1]]])
    run.train([draw(4, shapes)])
    assert (run.oracle.iterations, run.oracle.tuner.t) == (6, 4)


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
def test_yellowfin_stays_finite_under_a_constant_gradient(scale, backend):
    run = Run("YellowFin", draw(0, [(5,)]), backend=backend).train([draw(1, [(5,)], scale)] * 8)
    tuned = run.tuner()
    assert all(np.isfinite(x.numpy()).all() for x in [*tuned.values(), *run.variables])
    assert tuned["rate"] > 0 and 0 <= tuned["momentum"] < 1
