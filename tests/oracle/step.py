"""One step: conditioning, skipping, accumulation, clipping, decay, the rule and the average."""

import dataclasses
import re
import types
from typing import NamedTuple

import numpy as np

from tests.oracle import rules, yellowfin

PRESETS = {
    "Adam": (rules.adam, {}),
    "AdamW": (rules.adam, {"weight_decay": 0.004}),
    "LazyAdam": (rules.adam, {"epsilon": 1e-8, "lazy": True}),
    "MultistepAdam": (rules.adam, {"epsilon": 1e-8}),
    "AdamWeightDecay": (rules.adam, {"epsilon": 1e-6, "bias_correction": False}),
    "BlocksparseAdam": (rules.adam, {"epsilon": 1e-8}),
    "SGD": (rules.sgd, {"learning_rate": 0.01}),
    "Adafactor": (rules.adafactor, {}),
    "Adagrad": (rules.adagrad, {}),
    "RMSprop": (rules.rmsprop, {}),
    "Ftrl": (rules.ftrl, {}),
    "Lion": (rules.lion, {}),
    "YellowFin": (rules.sgd, {"learning_rate": 1e-4}),
    "Adamax": (rules.adamax, {}),
    "Adadelta": (rules.adadelta, {}),
    "Nadam": (rules.nadam, {}),
    "V2Nadam": (rules.nadam, {"schedule_decay": 0.004, "v2": True}),
    "Lamb": (rules.lamb, {}),
    "Muon": (rules.muon, {"weight_decay": 0.004}),
    "ScheduleFreeAdamW": (rules.schedule_free, {"learning_rate": 0.0025}),
    "addons.AdamW": (rules.addons_adamw, {}),
    "addons.SGDW": (rules.addons_sgdw, {"lazy": True}),
    "addons.LAMB": (rules.addons_lamb, {}),
    "addons.RectifiedAdam": (rules.rectified_adam, {}),
    "addons.AdaBelief": (rules.rectified_adam, {"epsilon": 1e-14, "belief": True}),
    "addons.LazyAdam": (rules.adam, {"lazy": True}),
}


def _in_v2(name, momentum):
    if name in ("Ftrl", "Adamax", "Adadelta") or (name in ("SGD", "RMSprop") and momentum):
        return {"lazy": True}
    forms = {"Nadam": {"schedule_decay": 0.004, "v2": True}}
    return {"epsilon_in_root": False} if name in ("Adagrad", "RMSprop") else forms.get(name, {})


SHARED_OPTIONS = {
    "learning_rate": 1e-3,
    "weight_decay": None,
    "clipnorm": None,
    "clipvalue": None,
    "global_clipnorm": None,
    "use_ema": False,
    "ema_momentum": 0.99,
    "ema_overwrite_frequency": None,
    "ema_warmup": False,
    "loss_scale_factor": None,
    "gradient_accumulation_steps": None,
    "warmup_steps": 0,
    "groups": (),
    "lr_map": {},
    "include_in_weight_decay": (),
    "exclude_from_weight_decay": (),
    "decay": 0.0,
    "zero_infs": False,
    "zero_nans": False,
    "saturate": 0.0,
    "grad_scale": 1.0,
    "norm_scale": None,
    "skip_nonfinite": "auto",
    "zero_grads": False,
    "lazy": False,
    "rowwise": False,
}
OF_RULES = ("beta_1", "beta_2", "orthogonalize", "fan_in_axes")  # among a group's settings
UNPACED_DECAY = (rules.addons_adamw, rules.addons_sgdw)
SECOND_MOMENTS = ("v", "vhat", "accumulator")
STORAGE_OPTIONS = ("state_dtype", "ema_dtype", "fp16", "seed", "backend")


class Rows(NamedTuple):
    """A sparse gradient. An index may repeat."""

    indices: np.ndarray
    values: np.ndarray


def gate_mask(gate, block, shape):
    """The open elements of weights seen as a [prod(shape[:-1]), shape[-1]] matrix."""
    rows = np.arange(int(np.prod(shape[:-1]))) // block[0]
    columns = np.arange(shape[-1]) // block[1]
    return (np.asarray(gate) != 0)[np.ix_(rows, columns)].reshape(shape)


@dataclasses.dataclass
class Parameter:
    """A variable and its state. Set `gate`, `constraint` and `settings["lr_scale"]` at any time."""

    path: str
    weights: np.ndarray
    settings: dict  # what the groups give it
    slots: dict = dataclasses.field(default_factory=dict)
    average: np.ndarray | None = None
    gate: np.ndarray | None = None  # by `gate_block`, or else one for each of [blocks, b, b]
    constraint: object = None
    total: object = 0.0  # of the gradients since the last update
    listed: object = False  # the elements that those gradients reach
    given: object = False  # the elements in the rows that those gradients list, lazy or not
    memory: dict = dataclasses.field(default_factory=dict)
    waits: bool = False  # whether there has been any

    @property
    def open(self):
        shape = self.weights.shape
        if self.gate is None:
            return np.ones(shape, bool)
        if "gate_block" in self.settings:
            return gate_mask(self.gate, self.settings["gate_block"], shape)
        return np.broadcast_to((np.asarray(self.gate) != 0)[:, None, None], shape)


class Oracle:
    """`weights` maps paths to arrays, or is a list of arrays whose paths are "w0", "w1" ..."""

    def __init__(self, name, weights, pace=None, family="keras3", **options):
        """`pace` maps the number of updates done to a wrapper's (share, whether to overwrite)."""
        self._pace = pace
        self._rule, defaults = PRESETS[name]
        self._starts_from_weights = bool(pace) or family == "keras2"
        if (family, name) == ("keras2", "Lion"):
            defaults = {"learning_rate": 1e-4}
        if (family, name) == ("keras2", "RMSprop"):
            defaults = {"ema_overwrite_frequency": 100}
        if family == "legacy":
            defaults = defaults | _in_v2(name, options.get("momentum"))
        if options.pop("preset", None) == "tensor2tensor":
            defaults = yellowfin.TENSOR2TENSOR
        given = {k: v for k, v in (defaults | options).items() if k not in STORAGE_OPTIONS}
        shared = {key: given.pop(key, default) for key, default in SHARED_OPTIONS.items()}
        self.options = types.SimpleNamespace(**shared)
        self.hyperparameters = given
        self.tuner = None
        if name == "YellowFin":
            self._initial_rate = self.options.learning_rate
            self.tuner = yellowfin.Tuner(self._initial_rate, **given)
        if not isinstance(weights, dict):
            weights = {f"w{i}": value for i, value in enumerate(weights)}
        self.parameters = [
            Parameter(path, np.array(value, np.float64), self._resolve(path))
            for path, value in weights.items()
        ]
        for parameter in (
            self.parameters if pace or (shared["use_ema"] and self._starts_from_weights) else ()
        ):
            parameter.average = parameter.weights.copy()
        self.iterations = self.skipped_steps = self._micro_steps = 0
        self.grad_norm = None

    @property
    def weights(self):
        return [parameter.weights for parameter in self.parameters]

    def apply(self, gradients):
        """One call of the optimizer, with gradients that are already summed over the replicas."""
        with np.errstate(all="ignore"):
            taken = [
                (parameter, *self._condition(parameter, gradient))
                for parameter, gradient in zip(self.parameters, gradients, strict=True)
                if gradient is not None or self.options.zero_grads
            ]
            if self._skips([g for _, g, *_ in taken]):
                self.skipped_steps += 1
                return
            for parameter, g, listed, given in taken:
                parameter.given = parameter.given | given
                parameter.total = parameter.total + g
                parameter.listed = parameter.listed | listed
                parameter.waits = True
            self._micro_steps += 1
            if self._micro_steps == (self.options.gradient_accumulation_steps or 1):
                self._update([parameter for parameter in self.parameters if parameter.waits])

    def _resolve(self, path):
        mapped = [{"match": key, "lr_scale": k} for key, k in self.options.lr_map.items()]
        settings = {}
        for group in [*self.options.groups, *mapped]:
            if re.search(group["match"], path):
                settings = group | settings
        return settings

    def _value(self, setting):
        return float(setting(self.iterations) if callable(setting) else setting)

    def _condition(self, parameter, gradient):
        """Returns the dense gradient, zero in closed blocks, and the elements that it reaches."""
        o, shape = self.options, parameter.weights.shape
        g, listed, given = np.zeros(shape), np.ones(shape, bool), np.ones(shape, bool)
        if isinstance(gradient, Rows):
            np.add.at(g, gradient.indices, np.asarray(gradient.values, np.float64))
            given[np.setdiff1d(np.arange(len(g)), gradient.indices)] = False
            if parameter.settings.get("lazy", o.lazy):
                listed &= given
        elif gradient is not None:
            g = np.array(gradient, np.float64)
        g = np.where((o.zero_infs & np.isinf(g)) | (o.zero_nans & np.isnan(g)), 0.0, g)
        if o.saturate:
            g = np.clip(g, -o.saturate, o.saturate)
        if parameter.settings.get("lazy") and shape and not isinstance(gradient, Rows):
            listed &= (g != 0).any(axis=tuple(range(1, g.ndim)), keepdims=True)
        g = np.where(parameter.open, g, 0.0)
        scale = self._value(o.grad_scale) / (o.loss_scale_factor or 1.0)
        scale *= 1.0 if o.norm_scale is None else self._value(o.norm_scale)
        return g * scale, listed, given

    def _skips(self, gradients):
        o = self.options
        if o.norm_scale is not None and self._value(o.norm_scale) == 0:
            return True
        tests = o.skip_nonfinite if o.skip_nonfinite != "auto" else o.global_clipnorm
        return bool(tests or self.tuner) and not all(np.isfinite(g).all() for g in gradients)

    def _clip(self, gradients):
        o = self.options
        self.grad_norm = yellowfin.norm(gradients)
        if o.clipvalue:
            gradients = [np.clip(g, -o.clipvalue, o.clipvalue) for g in gradients]
        if o.clipnorm:
            return [yellowfin.clip([g], o.clipnorm)[0] for g in gradients]
        return yellowfin.clip(gradients, o.global_clipnorm) if o.global_clipnorm else gradients

    def _update(self, parameters):
        live = [np.asarray(parameter.open & parameter.listed) for parameter in parameters]
        means = [np.where(p.open, p.total / self._micro_steps, 0.0) for p in parameters]
        gradients = self._clip(means)
        hyperparameters, rate_factor = self.hyperparameters, 1.0
        if self.tuner:
            gradients, rate, momentum = self.tuner.observe(parameters, gradients, live)
            rate_factor = rate / self._initial_rate
            hyperparameters = {
                "momentum": momentum or 1e-300,  # keeps the velocity while the momentum is 0
                "nesterov": self.tuner.use_nesterov,
                "rate_in_velocity": False,
            }
        for parameter, g, mask in zip(parameters, gradients, live, strict=True):
            rate = self._value(parameter.settings.get("learning_rate", self.options.learning_rate))
            rate *= rate_factor / (1 + self._value(self.options.decay) * self.iterations)
            scale = parameter.settings.get("lr_scale", 1.0)
            rowwise = mask.ndim > 1 and parameter.settings.get("rowwise", self.options.rowwise)
            t, group_decay = self.iterations + 1, self._group_decay(parameter)
            own_decay = self._value(self.options.weight_decay or 0.0)
            step = rules.Step(
                t,
                rate,
                scale,
                mask,
                np.asarray(parameter.given),
                min(t / (self.options.warmup_steps or 1), 1.0),
                own_decay if group_decay is None else group_decay,
                group_decay,
                parameter.path,
                parameter.memory,
                rowwise,
            )
            if mask.size:
                self._step(parameter, g, step, hyperparameters)
            parameter.total, parameter.listed, parameter.waits = 0.0, False, False
            parameter.given = False
        self.iterations += 1
        self._micro_steps = 0
        if self.options.use_ema or self._pace:
            for parameter in parameters if self._pace else self.parameters:
                self._average(parameter)

    def _group_decay(self, parameter):
        o = self.options
        if "weight_decay" in parameter.settings:
            return parameter.settings["weight_decay"]
        included, excluded = (
            any(re.search(pattern, parameter.path) for pattern in patterns)
            for patterns in (o.include_in_weight_decay, o.exclude_from_weight_decay)
        )
        return None if included or not excluded else 0.0

    def _step(self, parameter, g, step, hyperparameters):
        settings = hyperparameters | {k: v for k, v in parameter.settings.items() if k in OF_RULES}
        settings = {k: self._value(v) if callable(v) else v for k, v in settings.items()}
        old, slots = parameter.weights, dict(parameter.slots)
        decay = 0.0 if hasattr(self._rule, "owns_decay") else step.weight_decay
        new = self._rule(old - step.rate * decay * old, g, slots, step, **settings)
        if step.rate != 0 or (self._rule in UNPACED_DECAY and step.scale and step.weight_decay):
            parameter.weights = np.where(step.live, new, old)
        initial = {
            "accumulator": settings.get("initial_accumulator_value", 0.1),
            "v": settings.get("initial_mean_square", 0.0),
        }
        for name, value in slots.items():
            if name not in ("row_moment", "column_moment"):
                kept = rules.slot(parameter.slots, name, old, initial.get(name, 0.0))
                live = step.live
                if step.rowwise and name in SECOND_MOMENTS:
                    live = live.any(tuple(range(1, live.ndim)), keepdims=True)
                value = np.where(live, value, kept)
            parameter.slots[name] = value
        if parameter.constraint:
            constrained = parameter.constraint(parameter.weights)
            parameter.weights = np.where(parameter.open, constrained, parameter.weights)

    def _average(self, parameter):
        o, n = self.options, self.iterations
        if n == 1 and not self._starts_from_weights:
            parameter.average = parameter.weights.copy()
        decay = min(o.ema_momentum, (1 + n) / (10 + n)) if o.ema_warmup else o.ema_momentum
        overwrites = o.ema_overwrite_frequency and n % o.ema_overwrite_frequency == 0
        if self._pace:
            share, overwrites = self._pace(n - 1)
            decay = 1 - share
        moved = rules.mix(parameter.average, parameter.weights, decay)
        parameter.average = np.where(parameter.open, moved, parameter.average)
        if overwrites:
            parameter.weights = np.where(parameter.open, parameter.average, parameter.weights)
