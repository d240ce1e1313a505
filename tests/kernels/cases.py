"""Seeded random plans, and the calls that take one through a few updates."""

import dataclasses
import math

import numpy as np

from tests.kernels import arrays
from tests.kernels.arrays import BFLOAT16
from tests.oracle import Rows
from tests.oracle.step import SECOND_MOMENTS

# Large, so that an error in a step stands out against the weights. FTRL also divides its float32
# rounding errors by the rate.
RATE = 0.25
FTRL = {
    "l1_regularization_strength": 0.01,
    "l2_regularization_strength": 0.02,
    "l2_shrinkage_regularization_strength": 0.03,
}


@dataclasses.dataclass
class Rule:
    optimizer: str  # the oracle's, or None
    options: dict
    slots: list  # the oracle's names, in the kernel's order
    coefficients: object  # a function of the update's number
    decays: bool = True  # whether the step's own weight decay comes before it


def _adam(amsgrad, clip_sigma):
    options = {"beta_1": 0.8, "beta_2": 0.9, "epsilon": 1e-3, "clip_sigma": clip_sigma}

    def coefficients(t):
        return [RATE * math.sqrt(1 - 0.9**t) / (1 - 0.8**t), 0.2, 0.1, 1e-3, clip_sigma]

    slots = ["m", "v", "vhat"][: 2 + amsgrad]
    return Rule("Adam", options | {"amsgrad": amsgrad}, slots, coefficients)


def _ftrl(power):
    options = FTRL | {"learning_rate_power": -power}
    return Rule(
        "Ftrl", options, ["accumulator", "linear"], lambda t: [1 / RATE, power, 0.01, 0.04, 0.06]
    )


def _rmsprop(centered, momentum):
    options = {"rho": 0.8, "epsilon": 1e-3, "centered": centered, "momentum": momentum}
    slots = ["v"] + ["mean"] * centered + ["momentum"] * bool(momentum)
    return Rule("RMSprop", options, slots, lambda t: [RATE, 0.2, 1e-3, 0.0, momentum])


def _adafactor(factored, beta_1):
    options = {"factored": factored, "beta_1": beta_1, "epsilon_1": 1e-4, "clip_threshold": 0.5}
    options["factored_axes"] = "largest"
    slots = ["v"] * (not factored) + ["m"] * bool(beta_1)
    return Rule(
        "Adafactor", options, slots, lambda t: [t**-0.8, 1e-4, RATE, 1, 1e-3, 2, 1 - beta_1]
    )


BETAS = {"beta_1": 0.8, "beta_2": 0.9, "epsilon": 1e-3}


def _root(t):
    return math.sqrt(1 - 0.9**t)


def _nadam(t):
    """Its momentum stays at half of beta_1."""
    gains = 0.4 / (1 - 0.4 ** (t + 1)), 0.6 / (1 - 0.4**t)
    return [*(RATE * _root(t) * gain for gain in gains), 0.2, 0.1, 1e-3 * _root(t), 0]


def _addons_adam(amsgrad):
    def coefficients(t):
        return [RATE * _root(t) / (1 - 0.8**t), 0.2, 0.1, 1, 1e-3, 0, 0, 1]

    slots = ["m", "v", "vhat"][: 2 + amsgrad]
    return Rule("Adam", BETAS | {"amsgrad": amsgrad}, slots, coefficients)


def _rowwise(rule):
    return dataclasses.replace(rule, options=rule.options | {"rowwise": True})


def is_by_row(rule, slot):
    return rule in ROWWISE and slot in SECOND_MOMENTS


RULES = {
    "adam": _adam(False, 0.0),
    "amsgrad": _adam(True, 1.5),
    "sgd": Rule("SGD", {}, [], lambda t: [RATE]),
    "momentum": Rule(
        "SGD", {"momentum": 0.7, "nesterov": True}, ["momentum"], lambda t: [0.7, -RATE, 1, 1]
    ),
    # With its tuner held still, YellowFin is momentum with the rate outside the velocity.
    "yellowfin": Rule(
        "SGD",
        {"momentum": 0.7, "rate_in_velocity": False},
        ["momentum", None],
        lambda t: [0.7, 1, -RATE, 0, 0.9, 0.1],
    ),
    "adagrad": Rule("Adagrad", {}, ["accumulator"], lambda t: [RATE, 1e-7, 0.0]),
    "lion": Rule("Lion", {}, ["m"], lambda t: [RATE, 0.1, 0.01]),
    "ftrl": _ftrl(0.5),
    "ftrl_power": _ftrl(0.7),
    "rmsprop": _rmsprop(False, 0.0),
    "rmsprop_momentum": _rmsprop(False, 0.6),
    "rmsprop_centered": _rmsprop(True, 0.0),
    "rmsprop_centered_momentum": _rmsprop(True, 0.6),
    "adafactor": _adafactor(True, 0.0),
    "adafactor_momentum": _adafactor(True, 0.6),
    "adafactor_full": _adafactor(False, 0.0),
    "adafactor_full_momentum": _adafactor(False, 0.6),
    "adamax": Rule("Adamax", BETAS, ["m", "v"], lambda t: [RATE / (1 - 0.8**t), 0.2, 0.9, 1e-3]),
    "adadelta": Rule(
        "Adadelta", {"rho": 0.8, "epsilon": 0.1}, ["v", "delta"], lambda t: [RATE, 0.2, 0.1]
    ),
    "nadam": Rule("Nadam", BETAS | {"schedule_decay": 0.0}, ["m", "v"], _nadam),
    "lamb": Rule(
        "Lamb",
        BETAS,
        ["m", "v"],
        lambda t: [RATE, _root(t) / (1 - 0.8**t), 0.2, 0.1, 1e-3 * _root(t), 0, 1],
    ),
    "schedule_free": Rule(
        "ScheduleFreeAdamW",
        BETAS,
        ["lead", "v"],
        lambda t: [RATE * _root(t), 0.1, 1e-3 * _root(t), 0, 1 / t, 0.2, 0.2],
        decays=False,
    ),
    "addons_adam": _addons_adam(False),
    "addons_amsgrad": _addons_adam(True),
}
ROWWISE = [
    f"{name}_rowwise" for name in ("adam", "amsgrad", "adagrad", "rmsprop", "rmsprop_momentum")
]
RULES |= {name: _rowwise(RULES[name.removesuffix("_rowwise")]) for name in ROWWISE}
FACTORED = ("adafactor", "adafactor_momentum")

VECTORS = [(), (1,), (255,), (256,), (1031,)]
MATRICES = [
    (0, 5),
    (7, 3),
    (9, 64),
    (5, 300),
    (33, 70),
    (3, 512),
    (6, 8, 8),
    (4, 3, 9),
    (5, 2, 7, 3),
]
# Several chunks, and several segments of a factored moment's sums.
LARGE = [(300, 257), (2, 33000)]


def _pick(rng, choices):
    return choices[rng.integers(len(choices))]


class Variable:
    def __init__(self, rng, index, shape, rule, accumulates, averages, narrow):
        floats = [np.float32, np.float16, BFLOAT16] if narrow else [np.float32]
        self.id, self.shape, self.rule = index, shape, rule
        has_rows = len(shape) > 0 and math.prod(shape) > 0
        self.sparse = has_rows and rng.random() < 0.4
        self.lazy = has_rows and rng.random() < 0.4
        self.gradient_dtype = _pick(rng, [np.float32, np.float32, np.float16, BFLOAT16])
        self._choose_gate(rng, has_rows)
        self.weights = arrays.encode(rng.normal(size=shape), _pick(rng, floats))
        self.state, self.slots = [], {}
        formats = [np.float32, BFLOAT16, np.uint8] if narrow else [np.float32]
        for name in RULES[rule].slots:
            self._add_slot(name, _pick(rng, formats))
        self.axes = None
        if rule in FACTORED:
            self.axes = sorted(np.argsort(np.negative(shape), kind="stable")[:2])
            for name, axis in zip(("column_moment", "row_moment"), self.axes, strict=True):
                self.slots[name] = np.zeros(np.delete(shape, axis), np.float32)
            self.state += [self.slots["row_moment"], self.slots["column_moment"]]
        if accumulates:
            self.state.append(np.zeros(shape, np.float32))
            self.state += [np.zeros(shape[0], np.uint8)] if self.lazy else []
        self.average = np.zeros(shape, _pick(rng, floats)) if averages else None
        self.state += [self.average] if averages else []

    def _choose_gate(self, rng, has_rows):
        self.gate = self.block = None
        if not has_rows or len(self.shape) < 2 or rng.random() < 0.6:
            return
        gates = self.shape[:1]
        if len(self.shape) != 3 or rng.random() < 0.5:
            self.block = _pick(rng, [(1, 1), (2, 5), (4, 32), (3, 280)][self.shape[-1] > 64 :])
            matrix = math.prod(self.shape[:-1]), self.shape[-1]
            gates = [-(-a // b) for a, b in zip(matrix, self.block, strict=True)]
        self.gate = (rng.random(gates) < 0.7).astype(np.float32)

    def _add_slot(self, name, dtype):
        shape, dtype = (
            (self.shape[:1], np.float32) if is_by_row(self.rule, name) else (self.shape, dtype)
        )
        fill = 0.1 if name == "accumulator" and dtype != np.uint8 else 0
        self.slots[name] = arrays.encode(np.full(shape, fill), dtype)
        self.state.append(self.slots[name])
        if dtype != np.uint8:
            return
        size = cols = math.prod(self.shape)
        if self.block:
            cols = self.shape[-1]
        elif self.lazy or self.gate is not None or self.rule in ROWWISE:
            cols = math.prod(self.shape[1:])
        cols = max(cols, 1)
        run = min(self.block[1], cols) if self.block else cols
        self.state.append(np.zeros(size // cols * -(-cols // run) * -(-run // 256), np.int16))

    def line(self):
        words = {
            "average": self.average is not None,
            "sparse": self.sparse,
            "lazy skip_zero_rows": self.lazy,
            "gate={}x{}".format(*self.block) if self.block else "gate=packed": self.gate
            is not None,
            "axes={}x{}".format(*self.axes or "  "): self.axes,
        }
        return " ".join([self.rule, f"id={self.id}", *(word for word in words if words[word])])

    def gradient(self, rng, spoiled):
        """Returns the kernel's inputs and the oracle's gradient."""
        ids = (
            rng.integers(self.shape[0], size=rng.integers(self.shape[0] + 3)) if self.sparse else 0
        )
        values = np.array(
            rng.normal(size=(len(ids), *self.shape[1:]) if self.sparse else self.shape)
        )
        if spoiled and values.size:
            values.flat[rng.integers(values.size, size=2)] = np.inf, np.nan
        if self.lazy and not self.sparse:
            values[rng.random(len(values)) < 0.4] = 0
        values = arrays.encode(values, self.gradient_dtype)
        gates = [] if self.gate is None else [self.gate]
        if not self.sparse:
            return [values, *gates], arrays.decode(values)
        order = np.argsort(ids, kind="stable")
        return [values, ids[order], order, *gates], Rows(ids, arrays.decode(values))


class Case:
    """`narrow` also draws 16-bit weights and averages, and bfloat16 and int8 slots.

    `alike` gives all the variables the same options, so that they share their kernels.
    """

    def __init__(self, rule, seed, *, narrow, count=5, shapes=None, alike=False):
        self.rng = rng = np.random.default_rng([seed, list(RULES).index(rule)])
        self.rule, self.seed = RULES[rule], seed
        self.micro_steps = _pick(rng, [1, 1, 2])
        self.averages, self.cleans = rng.random(2) < 0.5
        self.misalign = _pick(rng, [0, 0, 1, 2])
        self.settings = {
            "gradient_scale": _pick(rng, [1.0, 0.5]),
            "saturate": _pick(rng, [0.0, 2.0]),
            "clip_value": _pick(rng, [0.0, 0.8]),
            "weight_decay": _pick(rng, [0.0, 0.3]) * self.rule.decays,
        }
        self.overwrite_at = _pick(rng, [None, 2])
        if shapes is None:
            small = MATRICES if rule in (*FACTORED, *ROWWISE) else VECTORS + MATRICES
            shapes = [_pick(rng, small) for _ in range(count)]
            shapes += [_pick(rng, LARGE)] if seed % 4 == 0 else []
        self.id_count = len(shapes) + 1  # one id takes no part
        self.variables = [
            Variable(
                np.random.default_rng(seed) if alike else rng,
                index,
                shape,
                rule,
                self.micro_steps > 1,
                self.averages,
                narrow,
            )
            for index, shape in zip(rng.permutation(self.id_count), shapes, strict=False)
        ]

    @property
    def plan(self):
        header = f"v2 variables={self.id_count} seed={self.seed}"
        header += " accumulate" * (self.micro_steps > 1)
        header += " zero_infs zero_nans" if self.cleans else ""
        return "\n".join([header, *(variable.line() for variable in self.variables)])

    def call(self, action, step, **settings):
        """Returns a call on this case's own state, and its gradients in the oracle's form."""
        drawn = [variable.gradient(self.rng, self.cleans) for variable in self.variables]
        averaging = {
            "average_weight": 1 if step == 1 else 0.25,
            "overwrite": step == self.overwrite_at,
        }
        settings |= {"micro_steps": self.micro_steps, "stream": np.arange(self.id_count)}
        settings = self.settings | averaging | {"rate": RATE} | settings
        return arrays.Call(
            self.plan,
            [v.weights for v in self.variables] + [a for v in self.variables for a in v.state],
            [array for inputs, _ in drawn for array in inputs],
            arrays.common_settings(action, step, **settings) + self.rule.coefficients(step),
            self.misalign,
        ), [gradient for _, gradient in drawn]

    def schedule(self, updates=2):
        """The action and the update's number, for each call."""
        for step in range(1, updates + 1):
            yield from [(arrays.ACCUMULATE, step)] * (self.micro_steps - 1)
            yield arrays.UPDATE, step


def plain_call(rule, slots=np.float32, floats=np.float32, extras=False, shapes=((5, 300),)):
    """An update of dense variables. `extras` gives them an accumulator and an average."""
    rng = np.random.default_rng(0)
    lines = [f"v2 variables={len(shapes)}" + " accumulate" * extras]
    weights, state, inputs = [], [], []
    for index, shape in enumerate(shapes):
        factored = rule in FACTORED
        lines.append(f"{rule} id={index}" + " average" * extras + " axes=0x1" * factored)
        weights.append(arrays.encode(rng.normal(size=shape), floats))
        runs = shape[0] if rule in ROWWISE else 1
        groups = runs * -(-math.prod(shape) // runs // 256)
        for name in RULES[rule].slots:
            if is_by_row(rule, name):
                state.append(np.zeros(shape[0], np.float32))
            else:
                state += [np.zeros(shape, slots)] + [np.zeros(groups, np.int16)] * (
                    slots == np.uint8
                )
        state += [np.zeros(length, np.float32) for length in shape if factored]
        state += [np.zeros(shape, np.float32), np.zeros(shape, floats)] * extras
        inputs.append(arrays.encode(rng.normal(size=shape), floats))
    settings = arrays.common_settings(rate=RATE) + RULES[rule].coefficients(1)
    return arrays.Call("\n".join(lines), weights + state, inputs, settings)
