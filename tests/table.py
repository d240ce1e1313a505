"""Every optimizer with its options off their defaults. A new optimizer needs a row here."""

import numpy as np
import pytest

from tests.harness import BACKENDS, FORMATS, FRONT_ENDS, draw
from tests.oracle import Rows

_BETAS = {"beta_1": 0.8, "beta_2": 0.95}
OPTIMIZERS = {
    "Adam": {**_BETAS, "epsilon": 1e-3, "amsgrad": True},
    "AdamW": {**_BETAS, "epsilon": 1e-4, "weight_decay": 0.2},
    "LazyAdam": {**_BETAS, "epsilon": 1e-4},
    "MultistepAdam": {**_BETAS, "epsilon": 1e-4, "gradient_accumulation_steps": 2},
    "AdamWeightDecay": {**_BETAS, "epsilon": 1e-4, "exclude_from_weight_decay": ["kernel"]},
    "BlocksparseAdam": {**_BETAS, "epsilon": 1e-4, "clip_sigma": 2.0, "saturate": 2.0},
    "SGD": {"momentum": 0.8, "nesterov": True},
    "Adafactor": {"beta_2_decay": -0.6, "epsilon_2": 0.1, "clip_threshold": 0.7, "beta_1": 0.5},
    "Adagrad": {"initial_accumulator_value": 0.01, "epsilon": 1e-3},
    "RMSprop": {"rho": 0.8, "momentum": 0.5, "epsilon": 1e-4, "centered": True},
    "Ftrl": {
        "learning_rate_power": -0.4,
        "initial_accumulator_value": 0.2,
        "l1_regularization_strength": 0.002,
        "l2_regularization_strength": 0.1,
        "l2_shrinkage_regularization_strength": 0.05,
        "beta": 0.3,
    },
    "Lion": _BETAS,
    "YellowFin": {"momentum": 0.5, "beta": 0.8, "curv_win_width": 2, "delta_mu": 0.1},
    "Adamax": {**_BETAS, "epsilon": 1e-3},
    "Adadelta": {"rho": 0.8, "epsilon": 1e-2},
    "Nadam": {**_BETAS, "epsilon": 1e-3, "schedule_decay": 0.5},
    "Lamb": {**_BETAS, "epsilon": 1e-3},
    "Muon": {
        **{f"adam_{name}": value for name, value in _BETAS.items()},
        "adam_weight_decay": 0.3,
        "adam_lr_ratio": 0.5,
        "epsilon": 1e-3,
        "momentum": 0.7,
        "ns_steps": 3,
        "muon_a": 3.0,
        "muon_b": -4.0,
        "muon_c": 1.8,
        "rms_rate": 0.3,
    },
    "ScheduleFreeAdamW": {**_BETAS, "epsilon": 1e-2, "warmup_steps": 2},
    "addons.AdamW": {**_BETAS, "epsilon": 1e-3, "amsgrad": True, "weight_decay": 0.01},
    "addons.SGDW": {"momentum": 0.8, "nesterov": True, "weight_decay": 0.01},
    "addons.LAMB": {**_BETAS, "weight_decay": 0.3, "exclude_from_layer_adaptation": ["bias|w0"]},
    "addons.RectifiedAdam": {**_BETAS, "total_steps": 4, "warmup_proportion": 0.4, "min_lr": 0.01},
    "addons.AdaBelief": {**_BETAS, "epsilon": 1e-4, "amsgrad": True, "rectify": False},
    "addons.LazyAdam": _BETAS,
}

REQUIRED = {name: {"weight_decay": 1e-4} for name in ("addons.AdamW", "addons.SGDW")}
WRAPPERS = {f"addons.{name}" for name in ("Lookahead", "SWA", "MovingAverage", "MultiOptimizer")}

# The first two are large enough for low-bit state.
SHAPES = {"embeddings": (130, 33), "kernel": (3, 40, 35), "bias": (7,)}

# Every stage of the step at once.
STEP_OPTIONS = {
    "learning_rate": 0.05,
    "weight_decay": 0.1,
    "global_clipnorm": 20.0,
    "grad_scale": 0.5,
    "gradient_accumulation_steps": 3,
    "use_ema": True,
    "ema_momentum": 0.7,
    "groups": [{"match": "bias", "weight_decay": 0.0, "lr_scale": 2.0}],
    "lr_map": {"embeddings|bias": 0.5},
    "seed": 3,
}


def options_for(name, **others):
    flattened = [{"match": "kernel", "fan_in_axes": (0, 1)}] if name == "Muon" else []
    groups = {"groups": STEP_OPTIONS["groups"] + flattened}
    return STEP_OPTIONS | groups | OPTIMIZERS[name] | others


def weights():
    return draw(0, SHAPES)


def batches(count, seed=1):
    """The embeddings' gradient is sparse, with repeated ids."""
    result = []
    for k in range(count):
        rows, *others = draw((seed, k), [(12, 33), *list(SHAPES.values())[1:]], 1 + k % 2)
        ids = np.random.default_rng((seed, k)).integers(0, 130, 12)
        ids[-1] = ids[0]
        result.append([Rows(ids, rows), *others])
    return result


def covering(turn=0, backends=BACKENDS):
    """Each optimizer on each backend, while front ends and state formats take turns.

    Tests with different values of `turn` get different combinations.
    """
    cases = [
        (name, FRONT_ENDS[(k + j + turn) % len(FRONT_ENDS)], backend, FORMATS[(k + j + turn) % 3])
        for k, name in enumerate(OPTIMIZERS)
        for j, backend in enumerate(backends)
    ]
    return pytest.mark.parametrize(("name", "front", "backend", "state_dtype"), cases)
