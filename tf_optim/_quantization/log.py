"""The log of measurements: one tab-separated file for any number of places of use."""

import os
import warnings

import tensorflow as tf

from tf_optim._base import compat
from tf_optim._quantization.grid import Grid
from tf_optim._quantization.statistics import Statistics, exponent
from tf_optim._state.quantizer import State

COLUMNS = (
    *("sat_pct", "ftz_pct", "exp_max", "exp_min", "max", "mean", "stdv", "mean+stdv5"),
    *("max_stat_lo", "max_stat_hi", "count", "name"),
)


def open_log(logfile: str) -> str | None:
    """The path to which the running replica appends, if any. It must be new or such a log."""
    if not logfile or compat.in_export() or not _is_first_replica_of_chief():
        return None
    reason = _why_no_log()
    if reason:
        warnings.warn(f"Nothing is logged to '{logfile}', because {reason}.", stacklevel=2)
        return None
    path = os.path.abspath(logfile)
    header = "\t".join(COLUMNS).encode() + b"\n"
    if os.path.exists(path) and not os.path.isfile(path):
        raise ValueError(f"The `logfile` '{logfile}' is no regular file.")
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "a+b") as file:
        file.seek(0)
        start = file.read(len(header))
        if not start:
            file.write(header)
        elif start != header:
            raise ValueError(
                f"The `logfile` '{logfile}' exists, and is no quantization log. It is left as it "
                "is: name another file."
            )
    return path


def append(path: str, seen: Statistics, grid: Grid, now: State, name: tf.Tensor) -> None:
    found = [seen.largest, seen.mean, seen.deviation, seen.mean + 5 * seen.deviation]
    integers = [grid.top, grid.bottom, *map(exponent, found), now.lowest, now.highest, now.calls]
    cells = [tf.strings.as_string(share, precision=3) for share in (seen.saturated, seen.flushed)]
    cells += map(tf.strings.as_string, integers)
    row = tf.strings.join([*cells, tf.strings.regex_replace(name, r"\s", " ")], "\t")
    tf.raw_ops.PrintV2(input=row, output_stream=f"file://{path}")


def _why_no_log() -> str | None:
    if compat.in_xla():
        return "a function compiled by XLA cannot write files; set `jit_compile=False` for a log"
    if isinstance(tf.distribute.get_strategy(), tf.distribute.ParameterServerStrategy):
        return "only the chief writes the log, and with parameter servers the chief runs no steps"
    return None


def _is_first_replica_of_chief() -> bool:
    context = tf.distribute.get_replica_context()
    if context is not None and context.num_replicas_in_sync > 1:
        return bool(tf.get_static_value(context.replica_id_in_sync_group) == 0)
    resolver = tf.distribute.get_strategy().cluster_resolver
    resolver = resolver or tf.distribute.cluster_resolver.TFConfigClusterResolver()
    if resolver.task_type == "worker":
        return resolver.task_id == 0 and "chief" not in resolver.cluster_spec().jobs
    return not resolver.task_type or resolver.task_type == "chief"
