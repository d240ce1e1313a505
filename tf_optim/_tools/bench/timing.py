"""Times a suite's contenders in turn, so that a drifting machine affects them all alike."""

import dataclasses
import statistics
import time
from collections.abc import Callable
from typing import Any

from tf_optim._step import eager
from tf_optim._tools.bench.contenders import Runner
from tf_optim._tools.bench.suites import OVERHEAD, Suite

_STEPS_PER_TURN = 3
_SLOW_STEP_SECONDS = 0.1  # a step that takes longer is timed once per turn


@dataclasses.dataclass
class Row:
    name: str
    milliseconds: float  # the median over the rounds
    against: str
    ratio: float  # the median, over the rounds, of this row's time over that of `against`
    net_ratio: float | None  # the same, with the overhead's time taken from each graph's
    first_step_seconds: float  # with building, tracing and compiling
    state_bytes_per_parameter: float | None


@dataclasses.dataclass
class Result:
    title: str
    rows: list[Row]
    missing: dict[str, str]  # contender -> the library that it needs


def _seconds(step: Callable[[], Any]) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def _turn(runner: Runner) -> float:
    """The first step warms the caches, and lets the last contender's threads stop spinning."""
    warm_up = _seconds(runner.step)
    if warm_up > _SLOW_STEP_SECONDS:
        return warm_up
    return statistics.median(_seconds(runner.step) for _ in range(_STEPS_PER_TURN))


def _settle(runner: Runner) -> None:
    """An eager step of ours is traced once it has repeated."""
    if _seconds(runner.step) < _SLOW_STEP_SECONDS:
        for _ in range(eager.CALLS_BEFORE_TRACE):
            runner.step()


def run(suite: Suite, rounds: int, scale: float) -> Result:
    workload = suite.workload(scale)
    runners, first_steps, missing = {}, {}, {}
    for name, set_up, *_ in suite.contenders:
        try:
            runners[name] = set_up(workload)
        except ImportError as error:
            missing[name] = error.name or str(error)
            continue
        first_steps[name] = _seconds(runners[name].step)
        _settle(runners[name])

    times: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(rounds):
        for name, runner in runners.items():
            times[name].append(_turn(runner))

    net = _net_of_overhead(suite, times)
    rows = []
    for name, _, against, _ in suite.contenders:
        if name not in runners:
            continue
        against = against if against in runners else next(iter(runners))
        ratio = _ratio(times[name], times[against])
        net_ratio = _ratio(net[name], net[against]) if name in net else None
        state_bytes = runners[name].state_bytes
        per_parameter = state_bytes() / workload.parameters if state_bytes else None
        median = statistics.median(times[name]) * 1e3
        rows.append(Row(name, median, against, ratio, net_ratio, first_steps[name], per_parameter))
    return Result(suite.title, rows, missing)


def _ratio(own: list[float], others: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(own, others, strict=True))


def _net_of_overhead(suite: Suite, times: dict[str, list[float]]) -> dict[str, list[float]]:
    """Each round's times, less what a graph spends on the weights and gradients in any case.

    A tenth is always left, since so small a difference is noise.
    """
    if OVERHEAD.name not in times:
        return {}
    return {
        name: [
            max(own - least * in_graph, own / 10)
            for own, least in zip(times[name], times[OVERHEAD.name], strict=True)
        ]
        for name, _, _, in_graph in suite.contenders
        if name in times and name != OVERHEAD.name
    }
