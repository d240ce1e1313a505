"""Fails if a loop of the CPU kernels has stopped vectorising. It reads object code and runs none.

It needs objdump, and knows x86-64.
"""

import argparse
import importlib.util
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

REGISTERS = {"baseline": "%xmm", "avx2": "%ymm", "avx512": "%zmm"}

# The functions that TF_OPTIM_STAGE keeps apart, and the least number of vector loops in each.
STAGES = {
    "AddTileStatistics": 5,
    "ApplyRule": 1,
    "Compress": 2,
    "CpuBlocks::Average": 1,
    "CpuBlocks::Load": 3,
    "CpuBlocks::Store": 7,
    "Decode16": 1,
    "Dot": 1,
    "Encode16": 1,
    "Expand": 1,
    "GatherRows": 3,
    "LargestMagnitude": 1,
    "Round16": 1,
    "StepPairs": 1,
    "SumAlongAxis": 2,
    "UpdateAxisMoment": 3,
}
EXEMPT = "Ftrl<false>"  # it calls powf
# A compiler follows a vector loop with up to two that finish the elements left over.
TAILS_PER_LOOP = 2

FUNCTION = re.compile(r"^\w+ <(?:[\w ]+ )?tf_optim::(\w+)::(([\w:]+).*)>:\n((?:.+\n)+)", re.M)
INSTRUCTION = re.compile(r"^ *([0-9a-f]+):\t(.*)", re.M)
JUMP = re.compile(r"j\w+ +([0-9a-f]+) <")
ARITHMETIC = "(add|sub|mul|div|sqrt|min|max)"
PACKED = re.compile(rf"v?({ARITHMETIC}ps|p({ARITHMETIC}|sll|srl|unpck)\w+) ")
SCALAR = re.compile(rf"v?{ARITHMETIC}ss ")


def innermost_loops(listing: str) -> Iterator[list[str]]:
    """The instructions of each span that ends in a jump to its start, and holds no other such."""
    code = [(int(address, 16), text) for address, text in INSTRUCTION.findall(listing)]
    jumps = [(int(jump[1], 16), at) for at, text in code if (jump := JUMP.match(text))]
    spans = [(first, last) for first, last in jumps if code[0][0] <= first <= last]
    for first, last in spans:
        body = [text for at, text in code if first <= at <= last]
        leaves = any(text.startswith(("jmp", "ret")) for text in body)
        if not leaves and not any(first <= start and end < last for start, end in spans):
            yield body


def count_loops(listing: str, register: str) -> tuple[int, int]:
    """Those that compute only on whole registers, and those that compute on single floats."""
    vector = scalar = 0
    for loop in innermost_loops(listing):
        if any(map(SCALAR.match, loop)):
            scalar += 1
        elif any(PACKED.match(text) and register in text for text in loop):
            vector += 1
    return vector, scalar


def faults_of(binary: str) -> tuple[int, list[str]]:
    """Also returns the number of functions that it read."""
    command = ["objdump", "--disassemble", "--demangle", "--no-show-raw-insn", binary]
    whole = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    seen, faults = [], []
    for target, signature, stage, listing in FUNCTION.findall(whole):
        name = signature.replace(f"tf_optim::{target}::", "").partition("(")[0]
        if target not in REGISTERS or stage not in STAGES or EXEMPT in name or ".cold" in signature:
            continue
        seen.append((target, stage))
        vector, scalar = count_loops(listing, REGISTERS[target])
        if vector < STAGES[stage] or scalar > TAILS_PER_LOOP * vector:
            faults.append(f"{target} {name}: {vector} vector loops and {scalar} scalar ones")
    wanted = [(target, stage) for target in REGISTERS for stage in STAGES]
    return len(seen), faults + ["{} {}: not found".format(*x) for x in wanted if x not in seen]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("binary", nargs="?", help="the installed core by default")
    installed = importlib.util.find_spec("tf_optim")
    binary = parser.parse_args().binary or (
        installed and str(Path(installed.origin).parent / "_backends/native/libtf_optim_core.so")
    )
    if not binary:
        parser.error("tf_optim is not installed, so name a binary")
    count, faults = faults_of(binary)
    print(f"{count} functions read", *faults, sep="\n")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
