"""Runs that earlier versions saved must load, decode to the same values, and continue."""

import numpy as np
import pytest
import tensorflow as tf

from tests.fixtures import make
from tests.harness import BACKENDS, FRONT_ENDS, assert_close


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", [name for name, run in make.RUNS.items() if run[0] in FRONT_ENDS])
def test_a_saved_run_continues(name, backend):
    folder, suffix = make.FOLDER / name, make.RUNS[name][3]
    if suffix and tuple(map(int, tf.__version__.split(".")[:2])) < (2, 22):
        pytest.skip("an older Keras cannot read the layers of a newer one's model file")
    if suffix:
        model = make.keras_for(name).models.load_model(str(folder / f"run{suffix}"))
        model.optimizer.backend = backend
    else:
        model = make.new_model(name, backend)
        model.optimizer.build(model.trainable_variables)
        make.checkpoint(model).read(str(folder / "run")).assert_consumed()
    expected = dict(np.load(folder / "expected.npz"))
    next_weights = expected.pop("next_weights")
    np.testing.assert_equal(make.sample(model), expected)

    make.train(model, range(make.SAVED_AT, make.LAST))
    assert (model.optimizer.iterations.numpy(), model.optimizer.active_backend) == (3, backend)
    assert_close(make.sample(model)["0_weights"], next_weights, 1e-6)
