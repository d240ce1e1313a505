"""Questions to the compiled core. cc/api/ask.cc answers them."""

import ctypes
import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

Arrays: TypeAlias = Iterable[tuple[str, Sequence[int]]]  # each a dtype's name and a shape
_SAY = ctypes.CFUNCTYPE(None, ctypes.c_char_p)


class Toolchain(NamedTuple):
    """A copy of NVRTC, and what it is to compile for."""

    architecture: int
    ptx: bool
    version: str
    path: str


class Kernel(NamedTuple):
    description: str
    status: str  # "compiled" or "cached"
    path: str  # in the cache; empty if it could not be written there
    log: str


def call_texts(plan: str, *operands: Arrays) -> list[str]:
    """A plan and its state, inputs and settings, as the core reads them."""
    lines = [[" ".join([name, *map(str, shape)]) for name, shape in arrays] for arrays in operands]
    return [plan, *map("\n".join, lines)]


class Core:
    """Its methods raise ValueError for bad input, and RuntimeError for the machine's faults."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._function = library.tf_optim_ask

    def _ask(self, question: str, *arguments: object) -> list[str]:
        answer: list[bytes] = []
        texts = (ctypes.c_char_p * len(arguments))(*(os.fsencode(str(x)) for x in arguments))
        status = self._function(question.encode(), texts, len(texts), _SAY(answer.append))
        if status:
            raise (ValueError if status == 1 else RuntimeError)(os.fsdecode(answer[-1]))
        return [*map(os.fsdecode, answer)]

    def instruction_sets(self) -> list[str]:
        """The one in use, and then all that this machine runs."""
        return self._ask("instruction_sets")

    def scratch_bytes(self, phase: str, call: list[str]) -> int:
        """It also checks every dtype and shape."""
        return int(self._ask("scratch_bytes", phase, *call)[0])

    def coefficient_count(self, rule: str) -> int:
        return int(self._ask("coefficient_count", rule)[0])

    def search_for_nvrtc(self, package_folders: Iterable[str]) -> None:
        self._ask("search_for_nvrtc", *package_folders)

    def architectures(self) -> list[int]:
        """Of this machine's GPUs: 90 for sm_90."""
        return [*map(int, self._ask("architectures"))]

    def driver_version(self) -> str:
        return self._ask("driver_version")[0]

    def cache_folder(self) -> str:
        return self._ask("cache_folder")[0]

    def toolchain(self, architecture: int) -> Toolchain:
        chosen, ptx, version, path = self._ask("toolchain", architecture)
        return Toolchain(int(chosen), bool(ptx), version, path)

    def compile(self, architecture: int, call: list[str]) -> list[Kernel]:
        """With no call, the kernels that are the same for every plan."""
        texts = self._ask("compile", architecture, *call)
        return [Kernel(*texts[k : k + 4]) for k in range(0, len(texts), 4)]
