"""The update rules.

Each takes the weights, the gradient, the slots and a `Step`, rebinds the slots that it changes and
returns the new weights. The caller undoes the change to whatever is not live.
"""

import dataclasses

import numpy as np


@dataclasses.dataclass
class Step:
    t: int  # this update's number, from 1
    base_rate: float
    scale: float
    live: np.ndarray  # a mask with the weights' shape
    rowwise: bool = False

    @property
    def rate(self):
        return self.base_rate * self.scale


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
):
    v = slots["v"] = mix(slot(slots, "v", p), square(g, step), beta_2)
    if clip_sigma:
        g = np.clip(g, -clip_sigma * np.sqrt(v), clip_sigma * np.sqrt(v))
    m = slots["m"] = mix(slot(slots, "m", p), g, beta_1)
    if amsgrad:
        v = slots["vhat"] = np.maximum(slot(slots, "vhat", p), v)
    correction = np.sqrt(1 - beta_2**step.t) / (1 - beta_1**step.t) if bias_correction else 1.0
    return p - step.rate * correction * m / (np.sqrt(v) + epsilon)


def sgd(p, g, slots, step, *, momentum=0.0, nesterov=False, rate_in_velocity=True):
    if not momentum:
        return p - step.rate * g
    push, factor = (-step.rate * g, 1.0) if rate_in_velocity else (g, -step.rate)
    a = slots["momentum"] = momentum * slot(slots, "momentum", p) + push
    return p + factor * (momentum * a + push if nesterov else a)


def adagrad(p, g, slots, step, *, initial_accumulator_value=0.1, epsilon=1e-7):
    slots["accumulator"] = slot(slots, "accumulator", p, initial_accumulator_value) + square(
        g, step
    )
    return p - step.rate * g / np.sqrt(slots["accumulator"] + epsilon)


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
):
    v = slots["v"] = mix(slot(slots, "v", p, initial_mean_square), square(g, step), rho)
    if centered:
        slots["mean"] = mix(slot(slots, "mean", p), g, rho)
        v = v - slots["mean"] ** 2
    u = step.rate * g / np.sqrt(v + epsilon)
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
    u = rate * step.scale * x
    if multiply_by_parameter_scale:
        u = u * max(_rms(p, step.live), epsilon_2)
    if beta_1:
        u = slots["m"] = mix(slot(slots, "m", p), u, beta_1)
    return p - u
