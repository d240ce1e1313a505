"""Runs that earlier versions saved must load, decode to the same values, and continue."""

import numpy as np
import pytest

from tests.fixtures import make
from tests.harness import BACKENDS, FRONT_ENDS, TF_VERSION, assert_same_update


def load(name, path, backend, front):
    kind = make.RUNS[name][3]
    if kind in (".keras", ".h5"):
        if TF_VERSION < (2, 22):
            pytest.skip("an older Keras cannot read the layers of a newer one's model file")
        model = make.keras_for(name).models.load_model(path)
        model.optimizer.backend = backend
        return model
    model = make.new_model(name, backend, front)
    model.optimizer.build(model.trainable_variables)
    if kind == ".npz":
        arrays = list(np.load(path).values())
        model.set_weights(arrays[:2])
        model.optimizer.set_weights(arrays[2:])
    elif kind:
        model.load_weights(path)
    else:
        make.checkpoint(model).read(path).assert_consumed()
    return model


def cases():
    for release, count in {"format_1": 17, "format_2": 17, "release_0_3": 27}.items():
        for name, (front, _, _, kind) in list(make.RUNS.items())[:count]:
            if front in FRONT_ENDS:
                yield release, name, front
            # Until then, `tf_optim.Adam` under tf_keras was of the other family.
            if front == "legacy" and kind != ".h5" and release != "release_0_3":
                yield release, name, "keras2"


@pytest.mark.filterwarnings("error:.*(afresh|Skipping)")
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("release", "name", "front"), [*cases()])
def test_a_saved_run_continues(release, name, front, backend):
    folder = make.FOLDER / release / name
    model = load(name, str(folder / f"run{make.RUNS[name][3]}"), backend, front)
    expected = dict(np.load(folder / "expected.npz"))
    next_weights, next_scale = expected.pop("next_weights"), expected.pop("next_scale", None)
    np.testing.assert_equal(make.sample(model), expected)

    make.train(model, range(make.SAVED_AT, make.LAST))
    assert (model.optimizer.iterations.numpy(), model.optimizer.active_backend) == (3, backend)
    assert_same_update(make.sample(model)["0_weights"], next_weights, expected["0_weights"])
    assert make.sample(model).get("scale") == next_scale
