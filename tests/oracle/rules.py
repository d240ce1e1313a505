"""The update rules.

Each takes the weights, the gradient, the slots and a `Step`, rebinds the slots that it changes and
returns the new weights. The caller undoes the change to whatever is not live.
"""

import dataclasses
import re

import numpy as np


@dataclasses.dataclass
class Step:
    t: int  # this update's number, from 1
    base_rate: float
    scale: float
    live: np.ndarray  # a mask with the weights' shape
    given: np.ndarray  # another, without the rows that a sparse gradient leaves out
    warmth: float  # the factor of `warmup_steps`
    weight_decay: float
    group_decay: float | None  # where a group or an exclusion replaces the optimizer's
    path: str
    memory: dict  # numbers that the rule keeps for this variable
    rowwise: bool = False

    @property
    def rate(self):
        return self.base_rate * self.scale * self.warmth


def slot(slots, name, like, fill=0.0):
    return slots.get(name, np.full(np.shape(like), fill))


def square(g, step):
    """Row-wise, a second moment is kept at the weights' shape, and is equal along each row."""
    if not step.rowwise:
        return g**2
    return np.broadcast_to((g**2).mean(tuple(range(1, g.ndim)), keepdims=True), g.shape)


def mix(old, new, decay):
    return decay * old + (1 - decay) * new


def adam(
    p,
    g,
    slots,
    step,
    *,
    beta_1=0.9,
    beta_2=0.999,
    epsilon=1e-7,
    amsgrad=False,
    clip_sigma=0.0,
    bias_correction=True,
    adaptive_epsilon=False,
):
    v = slots["v"] = mix(slot(slots, "v", p), square(g, step), beta_2)
    if clip_sigma:
        g = np.clip(g, -clip_sigma * np.sqrt(v), clip_sigma * np.sqrt(v))
    m = slots["m"] = mix(slot(slots, "m", p), g, beta_1)
    if amsgrad:
        v = slots["vhat"] = np.maximum(slot(slots, "vhat", p), v)
    correction = np.sqrt(1 - beta_2**step.t) / (1 - beta_1**step.t) if bias_correction else 1.0
    if adaptive_epsilon and bias_correction:
        epsilon = epsilon * np.sqrt(1 - beta_2**step.t)
    return p - step.rate * correction * m / (np.sqrt(v) + epsilon)


def sgd(p, g, slots, step, *, momentum=0.0, nesterov=False, rate_in_velocity=True):
    if not momentum:
        return p - step.rate * g
    push, factor = (-step.rate * g, 1.0) if rate_in_velocity else (g, -step.rate)
    a = slots["momentum"] = momentum * slot(slots, "momentum", p) + push
    return p + factor * (momentum * a + push if nesterov else a)


def root(v, epsilon, in_root):
    return np.sqrt(v + epsilon) if in_root else np.sqrt(v) + epsilon


def adagrad(
    p, g, slots, step, *, initial_accumulator_value=0.1, epsilon=1e-7, epsilon_in_root=True
):
    slots["accumulator"] = slot(slots, "accumulator", p, initial_accumulator_value) + square(
        g, step
    )
    return p - step.rate * g / root(slots["accumulator"], epsilon, epsilon_in_root)


def rmsprop(
    p,
    g,
    slots,
    step,
    *,
    rho=0.9,
    momentum=0.0,
    epsilon=1e-7,
    centered=False,
    initial_mean_square=0.0,
    epsilon_in_root=True,
):
    v = slots["v"] = mix(slot(slots, "v", p, initial_mean_square), square(g, step), rho)
    if centered:
        slots["mean"] = mix(slot(slots, "mean", p), g, rho)
        v = v - slots["mean"] ** 2
    u = step.rate * g / root(v, epsilon, epsilon_in_root)
    if momentum:
        u = slots["momentum"] = momentum * slot(slots, "momentum", p) + u
    return p - u


def ftrl(
    p,
    g,
    slots,
    step,
    *,
    learning_rate_power=-0.5,
    initial_accumulator_value=0.1,
    l1_regularization_strength=0.0,
    l2_regularization_strength=0.0,
    l2_shrinkage_regularization_strength=0.0,
    beta=0.0,
):
    if step.rate == 0:
        return p
    k, l1 = -learning_rate_power, l1_regularization_strength
    old = slot(slots, "accumulator", p, initial_accumulator_value)
    n = slots["accumulator"] = old + g**2
    shrunk = g + 2 * l2_shrinkage_regularization_strength * p
    z = slots["linear"] = slot(slots, "linear", p) + shrunk - (n**k - old**k) / step.rate * p
    return (np.clip(z, -l1, l1) - z) / ((n**k + beta) / step.rate + 2 * l2_regularization_strength)


def lion(p, g, slots, step, *, beta_1=0.9, beta_2=0.99):
    m = slot(slots, "m", p)
    slots["m"] = mix(m, g, beta_2)
    return p - step.rate * np.sign(mix(m, g, beta_1))


def _factored_axes(shape, which, minimum):
    """(i, j): the row moment is the mean over j, and the column moment the mean over i."""
    if len(shape) < 2:
        return None
    by_size = sorted(range(len(shape)), key=lambda axis: -shape[axis])
    axes = (len(shape) - 2, len(shape) - 1) if which == "last" else tuple(sorted(by_size[:2]))
    return axes if min(shape[axis] for axis in axes) >= minimum else None


def _rms(x, live):
    return np.sqrt(np.mean(np.asarray(x)[live] ** 2)) if live.any() else 0.0


def adafactor(
    p,
    g,
    slots,
    step,
    *,
    beta_2_decay=-0.8,
    epsilon_1=1e-30,
    epsilon_2=1e-3,
    clip_threshold=1.0,
    relative_step=True,
    beta_1=0.0,
    beta_2=None,
    multiply_by_parameter_scale=True,
    factored=True,
    factored_axes="last",
    min_dim_size_to_factor=1,
):
    t, q = step.t, g**2 + epsilon_1
    d = (
        1 - t**beta_2_decay
        if beta_2 is None
        else beta_2 * (1 - beta_2 ** (t - 1)) / (1 - beta_2**t)
    )
    axes = _factored_axes(p.shape, factored_axes, min_dim_size_to_factor) if factored else None
    if axes:
        i, j = axes
        for name, axis in (("row_moment", j), ("column_moment", i)):
            slots[name] = mix(slots.get(name, 0.0), q.mean(axis), d)
        rows = np.expand_dims(slots["row_moment"], j)
        columns = np.expand_dims(slots["column_moment"], i)
        x = g / np.sqrt(rows / rows.mean(i, keepdims=True)) / np.sqrt(columns)
    else:
        slots["v"] = mix(slot(slots, "v", p), q, d)
        x = g / np.sqrt(slots["v"])
    if clip_threshold is not None:
        x = x / max(1.0, _rms(x, step.live) / clip_threshold)
    rate = min(step.base_rate, t**-0.5) if relative_step else step.base_rate
    u = rate * step.scale * step.warmth * x
    if multiply_by_parameter_scale:
        u = u * max(_rms(p, step.live), epsilon_2)
    if beta_1:
        u = slots["m"] = mix(slot(slots, "m", p), u, beta_1)
    return p - u


def _corrected_moments(p, g, slots, step, beta_1, beta_2):
    m = slots["m"] = mix(slot(slots, "m", p), g, beta_1)
    v = slots["v"] = mix(slot(slots, "v", p), g**2, beta_2)
    return m / (1 - beta_1**step.t), v / (1 - beta_2**step.t)


def adamax(p, g, slots, step, *, beta_1=0.9, beta_2=0.999, epsilon=1e-7):
    m = slots["m"] = mix(slot(slots, "m", p), g, beta_1)
    u = slots["v"] = np.maximum(beta_2 * slot(slots, "v", p), np.abs(g))
    return p - step.rate * m / ((1 - beta_1**step.t) * (u + epsilon))


def adadelta(p, g, slots, step, *, rho=0.95, epsilon=1e-7):
    a = slots["v"] = mix(slot(slots, "v", p), g**2, rho)
    d = g * np.sqrt(slot(slots, "delta", p) + epsilon) / np.sqrt(a + epsilon)
    slots["delta"] = mix(slot(slots, "delta", p), d**2, rho)
    return p - step.rate * d


def nadam(
    p, g, slots, step, *, beta_1=0.9, beta_2=0.999, epsilon=1e-7, schedule_decay=1.0, v2=False
):
    _, v = _corrected_moments(p, g, slots, step, beta_1, beta_2)
    *past, ahead = beta_1 * (1 - 0.96 ** (schedule_decay * np.arange(1, step.t + 2)) / 2)
    product = np.prod(past)
    n = ahead * slots["m"] / (1 - product * ahead) + (1 - past[-1]) * g / (1 - product)
    return np.where(step.given | (not v2), p - step.rate * n / (np.sqrt(v) + epsilon), p)


def _trust(p, u, live):
    weights, direction = (np.sqrt(np.sum(np.asarray(x)[live] ** 2)) for x in (p, u))
    return weights / direction if weights > 0 and direction > 0 else 1.0


def lamb(p, g, slots, step, *, beta_1=0.9, beta_2=0.999, epsilon=1e-7):
    m, v = _corrected_moments(p, g, slots, step, beta_1, beta_2)
    u = m / (np.sqrt(v) + epsilon)
    return p - step.rate * _trust(p, u, step.live) * u


def owns_decay(rule):
    """Such a rule gets the weights as they are, and applies `step.weight_decay` by itself."""
    rule.owns_decay = True
    return rule


@owns_decay
def schedule_free(p, g, slots, step, *, beta_1=0.9, beta_2=0.999, epsilon=1e-8):
    """The published rule. z comes from the slot "lead", which is z - x = (z - y) / beta_1."""
    v = slots["v"] = mix(slot(slots, "v", p), g**2, beta_2)
    z = p + beta_1 * slot(slots, "lead", p)
    if step.rate == 0:
        return p
    peak = step.memory["peak"] = max(step.memory.get("peak", 0.0), step.rate)
    total = step.memory["total"] = step.memory.get("total", 0.0) + peak**2
    c = peak**2 / total
    u = g / (np.sqrt(v / (1 - beta_2**step.t)) + epsilon) + step.weight_decay * p
    y = p + c * (z - p) - step.rate * (1 - beta_1 * (1 - c)) * u
    slots["lead"] = (z - step.rate * u - y) / beta_1 * (c != 1)
    return y


def newton_schulz(d, steps=5, a=3.4445, b=-4.775, c=2.0315):
    """What the iteration does to each singular value."""
    left, s, right = np.linalg.svd(d / (np.linalg.norm(d) + 1e-7), full_matrices=False)
    for _ in range(steps):
        s = a * s + b * s**3 + c * s**5
    return (left * s) @ right


@owns_decay
def muon(
    p,
    g,
    slots,
    step,
    *,
    adam_beta_1=0.9,
    adam_beta_2=0.999,
    adam_weight_decay=0.004,
    epsilon=1e-7,
    adam_lr_ratio=1.0,
    momentum=0.95,
    nesterov=True,
    ns_steps=5,
    muon_a=3.4445,
    muon_b=-4.775,
    muon_c=2.0315,
    rms_rate=0.2,
    orthogonalize=None,
    fan_in_axes=None,
):
    """Of the guesses from names, it has only "embedding" and "bias"."""
    if orthogonalize is None:
        orthogonalize = fan_in_axes or (p.ndim == 2 and not re.search("embedding|bias", step.path))
    if p.ndim < 2 or not orthogonalize:
        decay = (adam_weight_decay or 0.0) if step.group_decay is None else step.group_decay
        own = dataclasses.replace(step, scale=step.scale * adam_lr_ratio)
        betas = {"beta_1": adam_beta_1, "beta_2": adam_beta_2}
        return adam(p - step.rate * decay * p, g, slots, own, **betas, epsilon=epsilon)
    a = slots["momentum"] = momentum * slot(slots, "momentum", p) + g
    d = np.where(step.live, g + momentum * a if nesterov else a, 0.0)
    axes = fan_in_axes or range(p.ndim - 1)
    d = d.reshape(-1, np.prod([p.shape[k] for k in axes]), np.prod(p.shape[axes[-1] + 1 :]))
    x = np.stack([newton_schulz(each, ns_steps, muon_a, muon_b, muon_c) for each in d])
    k = 1.0 if rms_rate is None else rms_rate * np.sqrt(max(d.shape[1:]))
    return p - step.rate * step.weight_decay * p - step.rate * k * x.reshape(p.shape)


@owns_decay
def addons_adamw(p, g, slots, step, **settings):
    return adam(p - step.given * step.scale * step.weight_decay * p, g, slots, step, **settings)


@owns_decay
def addons_sgdw(p, g, slots, step, **settings):
    return sgd(p - step.scale * step.weight_decay * p, g, slots, step, **settings)


@owns_decay
def addons_lamb(
    p, g, slots, step, *, beta_1=0.9, beta_2=0.999, epsilon=1e-6, exclude_from_layer_adaptation=()
):
    m, v = _corrected_moments(p, g, slots, step, beta_1, beta_2)
    u = m / (np.sqrt(v) + epsilon) + step.weight_decay * p
    is_exempt = any(re.search(pattern, step.path) for pattern in exclude_from_layer_adaptation)
    return p - step.rate * (1.0 if is_exempt else _trust(p, u, step.live)) * u


@owns_decay
def rectified_adam(
    p,
    g,
    slots,
    step,
    *,
    beta_1=0.9,
    beta_2=0.999,
    epsilon=1e-7,
    amsgrad=False,
    sma_threshold=5.0,
    total_steps=0,
    warmup_proportion=0.1,
    min_lr=0.0,
    rectify=True,
    belief=False,
):
    t, rate = step.t, step.base_rate
    m = slots["m"] = mix(slot(slots, "m", p), g, beta_1)
    square = step.given * (g - m) ** 2 if belief else g**2
    v = slots["v"] = mix(slot(slots, "v", p), square, beta_2) + belief * step.given * epsilon
    if amsgrad:
        v = slots["vhat"] = np.maximum(slot(slots, "vhat", p), v)
    u, root = m / (1 - beta_1**t), np.sqrt(v / (1 - beta_2**t)) + epsilon
    top = 2 / (1 - beta_2) - 1
    rho = top - 2 * t * beta_2**t / (1 - beta_2**t)
    if not rectify:
        u = u / root
    elif rho >= sma_threshold:
        u = u / root * np.sqrt((rho - 4) * (rho - 2) * top / ((top - 4) * (top - 2) * rho))
    if total_steps:
        w = total_steps * warmup_proportion
        d = max(total_steps - w, 1)
        rate = rate * t / w if t <= w else rate + (min_lr - rate) * min(t - w, d) / d
    return p - step.given * rate * step.scale * step.warmth * (u + step.weight_decay * p)
