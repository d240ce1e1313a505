"""The GPU kernels that most training needs, and the architectures to compile them for."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from tf_optim._backends.call import Settings
from tf_optim._backends.native.core import Core, Kernel, call_texts

_SHAPE, _GROUPS, _COMMON_SETTINGS = (2, 256), 2, len(Settings._fields)


class _Variable(NamedTuple):
    line: str  # of a plan
    slots: int
    slot_dtype: str = "float32"


_USUAL = [
    *(
        _Variable(f"adam {words}", 2, dtype)
        for dtype in ("float32", "bfloat16", "uint8")
        for words in ("", "average", "sparse")
    ),
    _Variable("adam sparse average", 2),
    _Variable("adam sparse lazy", 2),
    _Variable("sgd", 0),
    _Variable("momentum", 1),
    _Variable("rmsprop", 1),
    _Variable("adagrad", 1),
    _Variable("lion", 1),
    _Variable("adafactor axes=0x1", 0),
    _Variable("adafactor_full", 1),
]


def _call(variable: _Variable, core: Core) -> list[str]:
    rule, *words = variable.line.split()
    dense = ("float32", _SHAPE)
    slot = [
        (variable.slot_dtype, _SHAPE),
        *[("int16", [_GROUPS])] * (variable.slot_dtype == "uint8"),
    ]
    moments = [("float32", [length]) for length in _SHAPE if "axes=0x1" in words]
    state = [dense, *slot * variable.slots, *moments, *[dense] * ("average" in words)]
    inputs = [dense, *[("int64", _SHAPE[:1])] * 2 * ("sparse" in words)]
    settings = [("float64", ())] * (_COMMON_SETTINGS + core.coefficient_count(rule))
    return call_texts(" ".join([f"v2 variables=1\n{rule} id=0", *words]), state, inputs, settings)


def compile_usual(architecture: int, core: Core) -> Iterator[Kernel]:
    """Puts each in the cache, unless it is there."""
    seen = set()
    for call in [*(_call(variable, core) for variable in _USUAL), []]:
        for kernel in core.compile(architecture, call):
            if not kernel.path:
                raise RuntimeError(
                    "the cache cannot be written. Set TF_OPTIM_CACHE to a folder that can."
                )
            if kernel.path not in seen:
                seen.add(kernel.path)
                yield kernel


def architectures(names: list[str], core: Core) -> list[int]:
    """Takes names such as "sm_90", for which 90 stands. No name means this machine's GPUs."""
    found = [] if names else core.architectures()
    if not names and not found:
        raise ValueError("There is no GPU, so --gpu_arch needs a name such as sm_90.")
    for name in names:
        match = re.fullmatch(r"(?:sm_)?([1-9]\d{1,2})[af]?", name)
        if match is None:
            raise ValueError(f"--gpu_arch takes names such as sm_90. Received: {name!r}")
        found.append(int(match[1]))
    return list(dict.fromkeys(found))
