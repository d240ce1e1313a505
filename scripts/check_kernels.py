"""Compiles every rule and format with NVRTC, and checks the machine code. It needs no GPU.

It needs tf_optim_kernels, NumPy and pip's nvidia-cuda-nvrtc-cu12 and nvidia-cuda-nvdisasm.
"""

import argparse
import concurrent.futures
import importlib.metadata
import itertools
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

sys.path.append(str(Path(__file__).resolve().parent.parent))
from tf_optim_kernels import cuda

from tests.kernels import cases
from tests.kernels.arrays import BFLOAT16, UPDATE

# On sm_90, a kernel must stay below these.
REGISTERS = {"update adam slots=float32,float32": 76, "update adam slots=int8,int8": 110}
WIDE_LOADS_PER_ARRAY = 2


def programs_of(call: Any) -> list[Any]:
    return cuda.programs(call.plan, call.state, call.inputs, call.settings)


def plain_programs(every_pair: bool) -> Iterator[tuple[Any, int]]:
    """Kernels for dense variables, each with the number of arrays that it must read at once."""
    formats = [np.float32, BFLOAT16, np.uint8]
    wanted = [("adam", slots, np.float32, False) for slots in formats]
    wanted += [("adam", np.uint8, BFLOAT16, True), ("amsgrad", np.float32, np.float16, True)]
    if every_pair:
        wanted += [(r, s, np.float32, False) for r, s in itertools.product(cases.RULES, formats)]
    else:
        wanted += [(r, formats[k % 3], np.float32, False) for k, r in enumerate(cases.RULES)]
    for rule, slots, floats, extras in wanted:
        dense = [name for name in cases.RULES[rule].slots if not cases.is_by_row(rule, name)]
        arrays = 2 + len(dense) + 2 * extras
        for program in programs_of(cases.plain_call(rule, slots, floats, extras)):
            yield program, arrays * program.description.startswith("update")


def random_programs(rules: list[str]) -> Iterator[tuple[Any, int]]:
    """With sparse and lazy rows, gates and mixed formats."""
    for rule in rules:
        call, _ = cases.Case(rule, 2, narrow=True, count=3).call(UPDATE, 1)
        yield from ((program, 0) for program in programs_of(call))


def loads_in_flight(cubin: bytes) -> int:
    """The most loads of four elements that are issued before any result is read."""
    files = importlib.metadata.files("nvidia-cuda-nvdisasm") or []
    [tool] = [file.locate() for file in files if file.name == "nvdisasm"]
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        listing = subprocess.run([tool, "-c", file.name], capture_output=True, check=True).stdout
    most = count = 0
    pending: set[int] = set()
    after_settings = listing.decode().partition("BAR.SYNC")[2]
    lines = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(@\S+ )?(\S+) ?(.*);", after_settings)
    for condition, operation, operands in lines:
        target, _, sources = operands.partition(",")
        read = {int(number) for number in re.findall(r"\bR(\d+)", sources)}
        if read & pending or operation.startswith(("BRA", "BAR", "EXIT")):
            count, pending = 0, set()
        if operation.startswith("LDG"):
            width = 4 if ".128" in operation else 2 if ".64" in operation else 1
            pending |= set(range(int(target[1:]), int(target[1:]) + width))
            # One word is four int8 codes, unless it is a float of a ragged tile, under a condition.
            count += width > 1 or (operation == "LDG.E" and not condition)
            most = max(most, count)
    return most


def check(program: Any, arrays: int, toolchain: Any) -> list[str]:
    """Prints the kernel's figures, and returns its faults."""
    start = time.thread_time()
    compiled = program.compile(toolchain)
    seconds = time.thread_time() - start
    registers = int(re.findall(r"(\d+) registers", compiled.log)[0])
    frames = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", compiled.log)
    stack, spilled = (max(map(int, column)) for column in zip(*frames, strict=True))
    name = f"sm_{toolchain.architecture} {program.description}"
    print(f"{registers:4} registers {program.entry_bytes:4} B entry {seconds:4.1f} s  {name}")
    faults = ["warning"] * ("warning" in compiled.log) + ["spills"] * bool(spilled)
    if toolchain.architecture == 90:
        if registers >= REGISTERS.get(program.description, 256):
            faults.append("too many registers")
        if arrays and stack:
            faults.append("local memory")
        if arrays and (loads := loads_in_flight(compiled.image)) < WIDE_LOADS_PER_ARRAY * arrays:
            faults.append(f"waits after {loads} loads of {arrays} arrays")
    return [f"{name}: {fault}" for fault in faults]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help="every pair of rule and state format")
    args = parser.parse_args()
    toolchain = cuda.Toolchain(90)
    print(f"NVRTC {toolchain.version} at {toolchain.path}")
    some = list(cases.RULES) if args.all else ["adam", "yellowfin", "adafactor_momentum"]
    common = [(program, 0) for program in cuda.common_programs()]
    work = [(*pair, toolchain) for pair in (*plain_programs(args.all), *random_programs(some))]
    work += [(*pair, toolchain) for pair in common]
    for architecture in sorted({70, 75, 80, 89, 100, 120} & set(toolchain.known)):
        programs = programs_of(cases.plain_call("adam", np.uint8))
        work += [(program, 0, cuda.Toolchain(architecture)) for program in programs]
    work = list({(p.source, t.architecture): (p, n, t) for p, n, t in reversed(work)}.values())
    with tempfile.TemporaryDirectory() as os.environ["TF_OPTIM_CACHE"]:
        pool = concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0)))
        faults = [fault for found in pool.map(lambda x: check(*x), work[::-1]) for fault in found]
    print(f"{len(work)} kernels", *faults, sep="\n")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
