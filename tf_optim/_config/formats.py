"""The description of a simulated float format."""

import dataclasses
import os
import warnings
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tf_optim._base import checks

# The formats of OpenAI's low-precision recipe. docs/quantization.md says where each one goes.
NAMED: dict[str, dict[str, int]] = {
    "e4f3": {"ebits": 4, "fbits": 3, "stochastic": 0, "bias_pad": 1, "frequency": 512},
    "e5f2": {"ebits": 5, "fbits": 2, "stochastic": 2, "bias_pad": 8, "frequency": 512},
    "e6f7": {"ebits": 6, "fbits": 7, "stochastic": 0, "bias_pad": 8, "frequency": 512},
    "e4f11": {"ebits": 4, "fbits": 11, "stochastic": 2, "bias_pad": 1, "frequency": 512},
    "e5f10": {"ebits": 5, "fbits": 10, "stochastic": 2, "bias_pad": 4, "frequency": 512},
}

_FRACTION_BITS = {tf.float32: 23, tf.bfloat16: 7, tf.float16: 10, tf.float64: 23}


@dataclasses.dataclass(frozen=True)
class QuantizeSpec:
    """A float format to simulate, and how its range follows the data.

    The format has `n = 2**ebits - 1` normal binades, the highest of which is `2**emax`, and no code
    for infinity or NaN. Wherever a spec is taken, so is a dict of these arguments or one of these
    names from OpenAI's blocksparse, all with `frequency=512`:

    | name | rounding | `bias_pad` | meant for |
    |---|---|---|---|
    | "e4f3" | nearest | 1 | both inputs of a matrix product |
    | "e6f7" | nearest | 8 | the gradients of those inputs, and the product |
    | "e5f2" | stochastic | 8 | the gradient of the product |
    | "e4f11" | stochastic | 1 | weights |
    | "e5f10" | stochastic | 4 | Adam's moments |

    Args:
        ebits: Exponent bits, from 1 to 8.
        fbits: Fraction bits, from 0 to 23. The sign is extra.
        emax: The top exponent, `2**(ebits - 1) - 1` by default. It lasts only if `frequency` is 0.
        stochastic: 0 rounds to nearest. 1 and 2 both round at random, repeatably.
        denorm: Keeps subnormal values.
        frequency: The longest gap, in calls, between updates of the range. 0 fixes the range and
            turns the log off.
        mode: What the range must cover: the largest magnitude (0), or the mean magnitude plus
            `stdv_mul` deviations (any other).
        bias_pad: Binades of headroom above that.
        stdv_mul: See `mode`.
        logfile: A file that gets one row of statistics for each update of the range.
        copy: A spec from which to take every field, and `logfile` too if it has one.

    Examples:
        >>> fixed = tf_optim.QuantizeSpec(ebits=4, fbits=3, frequency=0)
        >>> tf_optim.quantize([0.3, 250.0], fixed).numpy().tolist()
        [0.3125, 240.0]
    """

    ebits: int = 4
    fbits: int = 3
    emax: int | None = None
    stochastic: int = 0
    denorm: bool = True
    frequency: int = 1024
    mode: int = 0
    bias_pad: int = 2
    stdv_mul: float = 4.0
    logfile: str = ""
    copy: dataclasses.InitVar[Any] = None

    def __post_init__(self, copy: Any) -> None:
        values = vars(self) if copy is None else self._copied(as_spec("copy", copy))
        vars(self).update(_checked(**values))

    def _copied(self, source: "QuantizeSpec") -> dict[str, Any]:
        fields = [field for field in dataclasses.fields(self) if field.name != "logfile"]
        lost = [field.name for field in fields if getattr(self, field.name) != field.default]
        if lost:
            warnings.warn(f"With `copy`, QuantizeSpec does not use {lost}.", stacklevel=4)
        return vars(source) | {"logfile": source.logfile or self.logfile}


def _checked(**given: Any) -> dict[str, Any]:
    def integer(name: str, lowest: int, highest: int) -> int:
        value = given[name]
        if isinstance(value, bool) and name in ("stochastic", "mode"):
            value = int(value)
        return checks.integer(name, value, at_least=lowest, at_most=highest)

    logfile = given["logfile"]
    if not isinstance(logfile, str | os.PathLike):
        raise ValueError(f"`logfile` must be a path. Received: logfile={logfile!r}")
    ebits = integer("ebits", 1, 8)
    return {
        "ebits": ebits,
        "fbits": integer("fbits", 0, 23),
        "emax": 2 ** (ebits - 1) - 1 if given["emax"] is None else integer("emax", -127, 127),
        "stochastic": integer("stochastic", 0, 2),
        "denorm": checks.flag("denorm", given["denorm"]),
        "frequency": integer("frequency", 0, 2**32 - 1),
        "mode": integer("mode", 0, 2**32 - 1),
        "bias_pad": integer("bias_pad", -254, 254),
        "stdv_mul": checks.number("stdv_mul", given["stdv_mul"], at_least=0),
        "logfile": os.fspath(logfile),
    }


def as_spec(name: str, value: Any) -> QuantizeSpec:
    """Takes a spec, the name of a format, or a dict of arguments."""
    if isinstance(value, QuantizeSpec):
        return value
    if isinstance(value, str):
        value = NAMED[checks.choice(name, value, NAMED)]
    if not isinstance(value, Mapping):
        raise ValueError(
            f"`{name}` must be a QuantizeSpec, a dict of its arguments or one of {list(NAMED)}. "
            f"Received: {name}={value!r}"
        )
    known = [*checks.field_names(QuantizeSpec), "copy"]
    for key in value:
        if key not in known:
            raise ValueError(f"`{name}` has no field `{key}`.{checks.suggestion(str(key), known)}")
    return QuantizeSpec(**value)


def check_container(name: str, spec: QuantizeSpec, dtype: tf.DType, holder: str) -> None:
    """Raises unless `dtype` can hold the format's values. `holder` names what has that dtype."""
    if dtype not in _FRACTION_BITS:
        raise ValueError(f"`{name}` rounds floats, but {holder} is {dtype.name}.")
    if spec.fbits > _FRACTION_BITS[dtype]:
        raise ValueError(
            f"`{name}` has {spec.fbits} fraction bits, but {holder} is {dtype.name}, which holds "
            f"only {_FRACTION_BITS[dtype]}."
        )
