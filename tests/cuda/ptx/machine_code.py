"""Finds uniform registers that a kernel's machine code reads before any instruction has written them.

The PTX is then right and the assembler wrong, which the emulator cannot see. The ptxas of Triton 3.6 and
3.7.1 does this to some wgmma descriptors for sm_90. Instructions are taken in the order of the listing.
Ordinary registers are left out, since correct code may read undefined ones.
"""

import re
import subprocess
import tempfile
from collections.abc import Iterator

import triton

from tests.cuda.ptx.driver import COMPILED


def disassemble(cubin: bytes) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.nvdisasm.path, "-c", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _uses(instruction: str) -> tuple[set[int], set[int]]:
    """Return the numbers of the uniform registers that an instruction reads, and of those that it writes."""
    opcode, _, rest = re.sub(r"^@\S+\s+", "", instruction).partition(" ")
    operands = [each.strip() for each in rest.split(",")]
    if opcode.startswith(("ULOP", "R2UR")) and re.fullmatch(r"U?P[\dT]", operands[0]):
        del operands[0]  # a predicate is written too, and comes first
    written = set()
    if target := re.fullmatch(r"UR(\d+)", operands[0]):
        count = 4 if ".128" in opcode else 2 if re.search(r"\.64|\.WIDE|^CS2UR$", opcode) else 1
        written = {int(target[1]) + each for each in range(count)}
        del operands[0]
    if descriptors := re.search(r"gdesc\[UR(\d+)\]", rest):
        # Two registers describe each factor of a wgmma, but the left factor may be in ordinary registers.
        first = 0 if operands[1].startswith("gdesc") else 2
        return {int(descriptors[1]) + each for each in range(first, 4)}, written
    return set(map(int, re.findall(r"\bUR(\d+)", " ".join(operands)))), written


def unwritten_reads(listing: str) -> Iterator[str]:
    """Yield a line for each read of an unwritten uniform register in a disassembly."""
    instructions = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?)\s*;", listing)
    if not instructions:
        raise ValueError("the disassembly has no instructions")
    written: set[int] = set()
    for address, instruction in instructions:
        reads, writes = _uses(instruction)
        for number in sorted(reads - written):
            yield f"UR{number} is read unwritten at 0x{address}: {instruction}"
        written |= writes


def unwritten_registers() -> list[str]:
    """Return a line for each read of an unwritten uniform register in the kernels compiled since `install`."""
    return [
        f"{name}: {finding}"
        for name, compiled in COMPILED.values()
        for finding in unwritten_reads(disassemble(compiled.asm["cubin"]))
    ]
