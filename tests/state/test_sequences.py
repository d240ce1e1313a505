"""Random sequences of freezing, reordering, renaming, saving and loading.

Each variable always gets the same gradient, of its own. So its first moment is a multiple of that
gradient, and the factor says how many steps its state has seen.
"""

import dataclasses
import warnings

import numpy as np
import pytest
import tensorflow as tf

from tests.harness import draw

SHAPES = [(2, 3)] * 4 + [(3,)] * 2
GRADIENTS = draw(1, SHAPES)
NAMES = ["Variable", "Variable", "dense", "dense_1", "dense_2", "a", "b"]


@dataclasses.dataclass
class Job:
    model: object
    optimizer: object
    names: list
    steps: list  # that each variable's state should have seen

    @property
    def variables(self):
        return self.model.own


def new_job(front_end, keras, random, names=None):
    names = names or [str(name) for name in random.choice(NAMES, len(SHAPES))]
    model = keras.Model()
    optimizer = front_end.Adam(0.01, beta_1=0.5, use_ema=True)
    values = draw(int(random.integers(2**31)), SHAPES)
    is_keras3 = hasattr(keras, "Variable")
    make = (keras if is_keras3 else tf).Variable
    model.own = [make(x, name=name) for x, name in zip(values, names, strict=True)]
    model.built = True
    model.compile(optimizer, "mse")
    return Job(model, optimizer, names, [0] * len(SHAPES))


def some(random):
    """Which variables are not frozen, in some order."""
    return random.permutation(len(SHAPES))[: random.integers(1, len(SHAPES) + 1)]


def check(job, chosen):
    for k in chosen:
        state = job.optimizer.read_state(job.variables[k])
        np.testing.assert_allclose(state["m"], (1 - 0.5 ** job.steps[k]) * GRADIENTS[k], 1e-5)
        if job.steps[k]:
            assert np.abs(state["average"] - job.variables[k].numpy()).max() < 0.02 * job.steps[k]


def reload(job, front_end, keras, random, path):
    """Only a checkpoint's links see through a name that goes to another variable."""
    kind = random.choice(["checkpoint", "weights", "apart", "backwards"])
    names = None if kind == "checkpoint" and not job.optimizer._restore.pending else job.names
    new = new_job(front_end, keras, random, names)
    new.steps, chosen = job.steps, some(random) if random.integers(2) else []
    new.optimizer.build([new.variables[k] for k in chosen])
    if kind == "checkpoint":
        old, own = ([getattr(v, "_value", v) for v in each.variables] for each in (job, new))
        tf.train.Checkpoint(variables=old, optimizer=job.optimizer).write(path)
        tf.train.Checkpoint(variables=own, optimizer=new.optimizer).read(path)
    elif kind == "weights":
        path += ".weights.h5" * hasattr(job.optimizer, "save_own_variables")
        job.model.save_weights(path)
        new.model.load_weights(path)
    else:
        tf.train.Checkpoint(optimizer=job.optimizer).write(path)
        if kind == "apart":
            new.model.set_weights(job.model.get_weights())
        tf.train.Checkpoint(optimizer=new.optimizer).read(path)
        new.model.set_weights(job.model.get_weights())
    check(new, chosen)
    return new


@pytest.mark.parametrize("seed", range(20))
def test_no_variable_ever_holds_the_state_of_another(front_end, keras, seed, tmp_path):
    random = np.random.default_rng(seed)
    job = new_job(front_end, keras, random)
    job.optimizer.build(job.variables)  # so that a file knows of all that share a name
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*restored in part")
        for turn in range(12):
            if random.integers(2):
                job = reload(job, front_end, keras, random, str(tmp_path / str(turn)))
                continue
            chosen = some(random)
            job.optimizer.apply_gradients([(GRADIENTS[k], job.variables[k]) for k in chosen])
            job.steps = [count + (k in chosen) for k, count in enumerate(job.steps)]
            check(job, chosen)
