"""Tiny Triton kernels that the PTX emulator must get right, or must catch."""

from types import SimpleNamespace

import numpy as np
import torch
import triton
import triton.language as tl

from tests.cuda import ptx


@triton.jit
def scale(source, target, count, factor, BLOCK: tl.constexpr = 128):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + index, factor * tl.load(source + index, index < count), index < count)


@triton.jit
def multiply(left, right, target):
    index = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    tl.store(target + index, tl.dot(tl.load(left + index), tl.load(right + index)))


@triton.jit
def take_tickets(counter, tickets):
    program = (tl.program_id(0) * 3 + tl.program_id(1)) * 2 + tl.program_id(2)
    tl.store(tickets + program, tl.atomic_add(counter, 1))


@triton.jit
def reverse(values, BARRIER: tl.constexpr):
    """Reverse in place, so that each warp overwrites what another reads."""
    index = tl.arange(0, 128)
    loaded = tl.load(values + index)
    if BARRIER:
        tl.debug_barrier()
    tl.store(values + (index ^ 127), loaded)


@triton.jit
def reverse_bits(values):
    flipped = tl.inline_asm_elementwise("brev.b32 $0, $1;", "=r,r", [tl.load(values)], tl.int32, True, 1)
    tl.store(values, flipped)


def launch(name, grid, arguments):
    """Launch a kernel in the emulator's process. Return its arrays as it left them, and what the emulator recorded."""
    for record in (ptx.NOTES, ptx.COUNTS, ptx.COMPILED):
        record.clear()
    tensors = {key: torch.tensor(value) for key, value in arguments.items() if isinstance(value, np.ndarray)}
    globals()[name][grid](**arguments | tensors)
    return SimpleNamespace(
        **{key: tensor.numpy() for key, tensor in tensors.items()},
        notes=list(ptx.NOTES),
        counts=ptx.COUNTS[f"{__name__}.{name}"],
        unwritten_registers=ptx.unwritten_registers(),
    )
