"""Draws a job from a seed, and shrinks one that fails."""

import dataclasses
import random

from tests import table
from tests.harness import FRONT_ENDS

LAYERS = ("table", "first", "second", "head")
FILES = {
    "keras3": ("keras", "weights.h5", "checkpoint"),
    "keras2": ("keras", "weights.h5", "h5", "tf", "checkpoint"),
    "legacy": ("h5", "tf", "checkpoint"),
}
STOCK = {
    "keras3": ("Adam", "AdamW", "SGD", "RMSprop", "Adagrad", "Adadelta", "Adamax", "Lion", "Lamb"),
    "keras2": ("Adam", "AdamW", "SGD", "RMSprop", "Adagrad", "Adadelta", "Adamax", "Lion"),
    "legacy": ("Adam", "SGD", "RMSprop", "Adagrad", "Adadelta", "Adamax"),
}
OPTIONS = {
    "weight_decay": 0.1,
    "global_clipnorm": 1.0,
    "use_ema": True,
    "gradient_accumulation_steps": 3,
    "skip_nonfinite": True,
    "warmup_steps": 3,
}
GROUPS = ({"lr_scale": 0.0}, {"lr_scale": 2.0}, {"learning_rate": 0.003}, {"weight_decay": 0.0})
WRAPPERS = {
    "addons.Lookahead": {"sync_period": 2},
    "addons.SWA": {"start_averaging": 2, "average_period": 2},
    "addons.MovingAverage": {"average_decay": 0.7},
    "LossScaleOptimizer": {"initial_scale": 4.0, "dynamic_growth_steps": 2},
}
# How often each is drawn. Those that trace or compile take most of a job's time.
ACTIONS = {
    **{"eager": 14, "sparse": 4, "not finite": 2, "traced": 2, "compiled": 0.3},
    **{"freeze": 3, "unfreeze": 3, "set weights": 2, "scale": 1, "reload": 5},
    **{"reset": 1, "reset layer": 1, "flush": 2, "swap": 2},
    **{"fit": 1, "fit and swap": 0.7, "interrupt": 0.7},
}
STOCK_ACTIONS = ("eager", "sparse", "traced", "compiled", "reload", "fit", "set weights")


@dataclasses.dataclass(frozen=True)
class Job:
    twin: str  # what it is compared with: "unbroken", "portable", "two replicas" or "stock"
    front: str
    rule: str
    options: dict
    groups: tuple  # pairs of a layer and its settings
    wrapper: str | None
    traits: tuple  # of the model
    actions: tuple  # each a name, a layer, a kind of file and a seed


def draw(seed):
    chance = random.Random(seed)

    def some(values, share):
        return tuple(value for value in values if chance.random() < share)

    twin = chance.choices(["unbroken", "portable", "two replicas", "stock"], [5, 2, 1, 2])[0]
    front = chance.choice(FRONT_ENDS)
    rule = chance.choice(STOCK[front] if twin == "stock" else list(table.OPTIMIZERS))
    names, weights, groups, wrapper = some(OPTIONS, 0.4), dict(ACTIONS), (), None
    if twin == "stock":  # it has fewer options, and counts the updates of a frozen variable
        shared = {"global_clipnorm", *(("weight_decay", "use_ema") if front != "legacy" else ())}
        options = {name: OPTIONS[name] for name in names if name in shared}
        weights = {name: weights[name] for name in STOCK_ACTIONS}
    else:
        options = table.OPTIMIZERS[rule] | {name: OPTIONS[name] for name in names}
        groups = tuple((layer, chance.choice(GROUPS)) for layer in some(LAYERS, 0.25))
        wrapper = chance.choice([None] * 4 + list(WRAPPERS))
    if rule == "YellowFin":  # which tunes it
        groups = tuple(group for group in groups if "learning_rate" not in group[1])
    if rule == "ScheduleFreeAdamW" or str(wrapper).startswith("addons"):
        options.pop("use_ema", None)  # a step has one average
    if rule == "ScheduleFreeAdamW" and wrapper != "LossScaleOptimizer":
        wrapper = None
    weights["not finite"] = weights.get("not finite", 0) * ("skip_nonfinite" in options)
    weights["compiled"] *= twin != "two replicas"  # XLA cannot sum over CPUs
    kinds = chance.choices(list(weights), list(weights.values()), k=chance.randint(4, 14))
    actions = tuple(
        (kind, chance.choice(LAYERS), chance.choice(FILES[front]), chance.randrange(1000))
        for kind in [*kinds, "eager", "eager"]
    )
    traits = some(("tied", "equal", "like-named", "unnamed"), 0.4)
    if groups and {"equal", "like-named"} <= set(traits):  # nothing tells them apart before a step
        actions = actions[-1:] + actions
    return Job(twin, front, rule, options, groups, wrapper, traits, actions)


def simpler(job):
    """Each job with one part less."""
    for field in ("actions", "groups", "traits"):
        parts = getattr(job, field)
        for k in reversed(range(len(parts))):
            yield dataclasses.replace(job, **{field: parts[:k] + parts[k + 1 :]})
    if job.wrapper:
        yield dataclasses.replace(job, wrapper=None)
    own = table.OPTIMIZERS[job.rule].keys() - table.REQUIRED.get(job.rule, {}).keys()
    kept = {"skip_nonfinite" for action in job.actions if action[0] == "not finite"}
    shared = OPTIONS.keys() - kept - table.REQUIRED.get(job.rule, {}).keys()
    for names in (own - kept, *({name} for name in sorted(shared))):
        options = {name: x for name, x in job.options.items() if name not in names}
        if options != job.options:
            yield dataclasses.replace(job, options=options)


def shrink(job, fails):
    """A job that still fails, and that passes without any one of its parts."""
    while smaller := next(filter(fails, simpler(job)), None):
        job = smaller
    return job
