"""The GPU kernels that most training needs, and the architectures to compile them for."""

import re
from typing import Any, NamedTuple

import numpy as np

from tf_optim._backends.call import Settings

_SHAPE, _GROUPS, _COMMON_SETTINGS = (2, 256), 2, len(Settings._fields)
_BFLOAT16 = np.uint16  # as tf_optim_kernels takes it


class _Variable(NamedTuple):
    line: str  # of a plan
    slots: int
    slot_dtype: Any = np.float32


_USUAL = [
    *(
        _Variable(f"adam {words}", 2, dtype)
        for dtype in (np.float32, _BFLOAT16, np.uint8)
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


def _operands(variable: _Variable) -> tuple[str, list, list, list]:
    import tf_optim_kernels

    rule, *words = variable.line.split()
    dense, slot = np.zeros(_SHAPE, np.float32), [np.zeros(_SHAPE, variable.slot_dtype)]
    slot += [np.zeros(_GROUPS, np.int16)] * (variable.slot_dtype == np.uint8)
    moments = [np.zeros(length, np.float32) for length in _SHAPE if "axes=0x1" in words]
    state = [dense, *slot * variable.slots, *moments, *[dense] * ("average" in words)]
    inputs = [dense, *[np.zeros(_SHAPE[0], np.int64)] * 2 * ("sparse" in words)]
    settings = [np.zeros(())] * (_COMMON_SETTINGS + len(tf_optim_kernels.rules()[rule]))
    return " ".join([f"v2 variables=1\n{rule} id=0", *words]), state, inputs, settings


def usual_programs(cuda: Any) -> list[Any]:
    programs = [program for each in _USUAL for program in cuda.programs(*_operands(each))]
    return list({p.source: p for p in programs + cuda.common_programs()}.values())


def architectures(names: list[str], cuda: Any) -> list[int]:
    """Takes names such as "sm_90", for which 90 stands. No name means this machine's GPUs."""
    if not names and not cuda.device_count():
        raise ValueError("There is no GPU, so --gpu_arch needs a name such as sm_90.")
    found = [] if names else list(map(cuda.architecture, range(cuda.device_count())))
    for name in names:
        match = re.fullmatch(r"(?:sm_)?([1-9]\d{1,2})[af]?", name)
        if match is None:
            raise ValueError(f"--gpu_arch takes names such as sm_90. Received: {name!r}")
        found.append(int(match[1]))
    return list(dict.fromkeys(found))
