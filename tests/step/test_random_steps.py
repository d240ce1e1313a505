"""Random shapes and combinations of options, on both backends, against the oracle."""

import numpy as np
import pytest
import tensorflow as tf

from tests import table
from tests.harness import BACKENDS, FORMATS, FRONT_ENDS, CheckedRun
from tests.oracle import Rows, rules
from tests.oracle.step import PRESETS

SEEDS = range(4 * len(table.OPTIMIZERS))
SHAPES = [(), (0,), (0, 3), (1,), (7,), (1, 5), (5, 1), (9, 31), (4, 3, 5), (2, 3, 4, 5), (3, 700)]
LARGE_SHAPES = [(4099,), (67, 65), (9, 513), (600, 9), (5, 30, 29), (3, 3, 17, 32), (1100, 4)]
RULE_OPTIONS = {
    "Adam": {"amsgrad": [False], "clip_sigma": [1.5], "bias_correction": [False]},
    "SGD": {"momentum": [0.0], "nesterov": [False], "rate_in_velocity": [False]},
    "RMSprop": {"momentum": [0.0], "centered": [False], "initial_mean_square": [1.0]},
    "Ftrl": {"learning_rate_power": [-0.5, 0.0], "l1_regularization_strength": [0.0, 0.3]},
    "Adafactor": {
        "beta_1": [0.0],
        "clip_threshold": [None],
        "relative_step": [False],
        "learning_rate": [0.8],
        "multiply_by_parameter_scale": [False],
        "factored": [False, True, True],
        "factored_axes": ["largest"],
        "min_dim_size_to_factor": [5],
    },
    "Muon": {"nesterov": [False], "rms_rate": [None], "adam_weight_decay": [None]},
    "YellowFin": {
        "clip_thresh": [5.0],
        "zero_debias": [False],
        "sparsity_debias": [True],
        "use_nesterov": [True],
        "use_unsmoothed_lr_mu": [False],
        "h_max_log_smooth": [False],
        "h_min_log_smooth": [False],
        "use_adapt_grad_clip": [False],
        "stat_protect_fac": [1.5],
        "lr_factor": [0.5],
        "rate_warmup": [False],
        "tune_first": [False],
    },
}
STEP_OPTIONS = {
    "weight_decay": [0.3],
    "gradient_accumulation_steps": [2, 3],
    "decay": [0.5],
    "warmup_steps": [3],
    "zero_infs": [True],
    "zero_nans": [True],
    "saturate": [1.5],
    "grad_scale": [0.25, 3.0],
    "norm_scale": [0.5],
    "loss_scale_factor": [4.0],
    "skip_nonfinite": [True],
    "zero_grads": [True],
    "lazy": [True],
    "seed": [7],
}
CLIPPING = [{}, {"clipnorm": 2.0}, {"clipvalue": 0.4}, {"global_clipnorm": 5.0}]
AVERAGE_OPTIONS = {
    "ema_momentum": [0.6],
    "ema_overwrite_frequency": [2],
    "ema_warmup": [True],
    "ema_dtype": ["float32", "bfloat16", "float16"],
}
GROUP_OPTIONS = {
    "lr_scale": [0.0, 0.3, 2.0],
    "weight_decay": [0.0, 0.5],
    "state_dtype": FORMATS,
    "lazy": [True, True, False],
    "gate_block": [(1, 1), (2, 3), (8, 16), (32, 32), (3, 300)],
}


class Draw:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def one(self, choices):
        return choices[self.random.integers(len(choices))]

    def chance(self, probability):
        return self.random.random() < probability

    def some(self, options):
        return {key: self.one(values) for key, values in options.items() if self.chance(0.4)}

    def array(self, shape, dtype):
        return np.asarray(self.random.normal(size=shape)).astype(dtype)

    def weights(self):
        shapes = [self.one(SHAPES), self.one(LARGE_SHAPES), self.one(SHAPES + LARGE_SHAPES)]
        dtypes = [np.float32] * 4 + [np.float16, tf.bfloat16.as_numpy_dtype]
        return [self.array(shape, self.one(dtypes)) for shape in shapes]

    def options(self, name, front):
        options = {"learning_rate": 0.1, "state_dtype": self.one(FORMATS), **table.OPTIMIZERS[name]}
        options.pop("exclude_from_weight_decay", None)
        family = "Adam" if PRESETS[name][0] is rules.adam else name
        options |= self.some(RULE_OPTIONS.get(family, {}))
        options |= self.some(STEP_OPTIONS) | self.one(CLIPPING)
        group_rate = 0.03
        if name == "Ftrl":  # which divides its float32 rounding errors by the rate
            options.pop("warmup_steps", None)
            group_rate = 0.3
        if front == "legacy":  # where clipping by value combines with clipping by norm
            options |= self.some({"clipvalue": [0.8]})
        if self.chance(0.5):
            options |= {"use_ema": True, **self.some(AVERAGE_OPTIONS)}
        settings = GROUP_OPTIONS | ({} if name == "YellowFin" else {"learning_rate": [group_rate]})
        if "beta_2" in table.OPTIMIZERS[name]:
            settings |= {"beta_1": [0.5], "beta_2": [0.7]}
        matches = ["w1", "w[02]", "w"]
        groups = [{"match": match, **self.some(settings)} for match in matches]
        if name == "Muon":  # the oracle does not guess the axes of a rank of 3
            groups.append({"match": "", "fan_in_axes": (0,), "orthogonalize": True})
            groups[0]["orthogonalize"] = self.chance(0.5)
        return options | {"groups": groups}

    def gradient(self, weights, spoiled):
        dtype = self.one([weights.dtype, np.float32])
        g, ids = self.array(weights.shape, dtype), None
        if g.ndim and len(g) and self.chance(0.5):
            ids = self.random.integers(0, len(g), self.one([0, 1, 5, 40]))
            ids = ids.astype(self.one([np.int32, np.int64]))
            # On this grid, repeats add up exactly. Adam magnifies the error of a sum that cancels.
            g = (np.round(self.array((len(ids), *g.shape[1:]), "f8") * 2**16) / 2**16).astype(dtype)
        if g.ndim:
            g[self.random.random(len(g)) < 0.3] = 0
        if spoiled and g.size:
            g.flat[self.random.integers(g.size)] = self.one(spoiled)
        return g if ids is None else Rows(ids, g)


def survivable_values(name, options):
    """The non-finite values that these options either skip or clean away."""
    if name == "YellowFin" or options.get("skip_nonfinite") or options.get("global_clipnorm"):
        return [np.nan, np.inf, -np.inf]
    cleans_infinity = options.get("zero_infs") or options.get("saturate")
    return [np.nan] * options.get("zero_nans", False) + [-np.inf] * bool(cleans_infinity)


def redraw_gates(draw, run):
    for index, parameter in enumerate(run.oracle.parameters):
        has_blocks = parameter.weights.ndim > 1 and parameter.weights.size
        if "gate_block" in parameter.settings and has_blocks and draw.chance(0.5):
            shape = run.optimizer.gate(run.variables[index]).shape
            run.set_gate(index, draw.random.choice([0.0, 1.0, 0.5], shape))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("seed", SEEDS)
def test_random_options_follow_the_oracle(seed, backend):
    draw = Draw(seed)
    name, front = list(table.OPTIMIZERS)[seed % len(table.OPTIMIZERS)], draw.one(FRONT_ENDS)
    weights, options = draw.weights(), draw.options(name, front)
    print(name, front, [(w.shape, w.dtype) for w in weights], options)
    run = CheckedRun(name, weights, front, backend=backend, **options).build()
    for _ in range(6):
        redraw_gates(draw, run)
        spoiled = survivable_values(name, options) if draw.chance(0.25) else []
        gradients = [draw.gradient(w, spoiled) for w in weights]
        if options.get("zero_grads") and draw.chance(0.3):
            gradients[draw.one([0, 1, 2])] = None
        run.step(gradients)
