"""Instructions that move, shift and rearrange bits."""

import numpy as np

from tests.cuda.ptx.datatypes import UNSIGNED, bits_of
from tests.cuda.ptx.launch import Launch
from tests.cuda.ptx.program import Instruction, elements, handles, require


@handles("mov cvta", "to|global|local")
def _move(launch: Launch, instruction: Instruction) -> None:
    """Copy a register, pack a vector into one, or unpack one into a vector."""
    targets, sources = map(elements, instruction.operands)
    if instruction.kind == "pred":
        return launch.write(targets[0], launch.read_bits(sources[0], 1))
    bits = bits_of(instruction.kind)
    packed = np.stack([launch.read_bits(each, bits // len(sources)) for each in sources], 1)
    for target, column in zip(targets, packed.view(UNSIGNED[bits // len(targets)]).T, strict=True):
        launch.write(target, column)


@handles("shl shr")
def _shift(launch: Launch, instruction: Instruction) -> None:
    _, source, amount = instruction.operands
    values = launch.read(source, instruction.kind)
    amount = launch.read_bits(amount, 32)
    bits = bits_of(instruction.kind)
    clamped = np.minimum(amount, bits - 1).astype(values.dtype)
    shifted = values << clamped if instruction.opcode == "shl" else values >> clamped
    launch.write_result(
        instruction, shifted if instruction.kind[0] == "s" else np.where(amount >= bits, 0, shifted)
    )


@handles("shf", "l|r|wrap|clamp")
def _funnel_shift(launch: Launch, instruction: Instruction) -> None:
    low, high, amount = (each.astype(np.uint64) for each in launch.inputs(instruction))
    amount = amount & 31 if "wrap" in instruction.modifiers else np.minimum(amount, 32)
    both = high << 32 | low
    launch.write_result(instruction, both << amount >> 32 if "l" in instruction.modifiers else both >> amount)


def _bit_field(instruction: Instruction) -> tuple[int, int]:
    """Return the start and the length of an instruction's bit field, which must be constants."""
    require(all(each.isdigit() for each in instruction.operands[-2:]))
    start, length = map(int, instruction.operands[-2:])
    require(length and start + length <= bits_of(instruction.kind))
    return start, length


@handles("bfe")
def _extract_bits(launch: Launch, instruction: Instruction) -> None:
    start, length = _bit_field(instruction)
    bits = bits_of(instruction.kind)
    values = launch.read(instruction.operands[1], instruction.kind)
    launch.write_result(instruction, values << (bits - start - length) >> (bits - length))


@handles("bfi")
def _insert_bits(launch: Launch, instruction: Instruction) -> None:
    start, length = _bit_field(instruction)
    field, base, *_ = launch.inputs(instruction)
    mask = base.dtype.type(((1 << length) - 1) << start)
    launch.write_result(instruction, base & ~mask | (field << start) & mask)


@handles("prmt")
def _permute_bytes(launch: Launch, instruction: Instruction) -> None:
    low, high, selectors = launch.inputs(instruction)
    nibbles = selectors[:, None] >> np.arange(0, 16, 4) & 15
    picked = np.take_along_axis(np.stack([low, high], 1).view(np.uint8), nibbles & 7, 1)
    picked = np.where(nibbles & 8, (picked >> 7) * 255, picked)  # the top bit asks for the byte's sign
    launch.write_result(instruction, picked.view(np.uint32).ravel())
