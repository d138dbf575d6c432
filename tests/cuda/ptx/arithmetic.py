"""Instructions for arithmetic, comparison and conversion. Subnormal numbers are kept, even under `.ftz`."""

import operator

import numpy as np

from tests.cuda.ptx.datatypes import SIGNED, UNSIGNED, bits_of, is_float
from tests.cuda.ptx.launch import Launch
from tests.cuda.ptx.program import Instruction, handles, require

ELEMENTWISE = {
    "add": np.add,
    "sub": np.subtract,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.fmin,
    "max": np.fmax,
    "popc": np.bitwise_count,
}
_APPROXIMATE = {
    "ex2": np.exp2,
    "lg2": np.log2,
    "sqrt": np.sqrt,
    "rsqrt": lambda values: 1 / np.sqrt(values),
    "rcp": lambda values: 1 / values,
}
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_ROUNDINGS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


@handles(" ".join(ELEMENTWISE), "rn|ftz|NaN")
def _elementwise(launch: Launch, instruction: Instruction) -> None:
    functions = {"min": np.minimum, "max": np.maximum} if "NaN" in instruction.modifiers else ELEMENTWISE
    require(len(instruction.operands) <= 3)
    launch.write_result(instruction, functions[instruction.opcode](*launch.inputs(instruction)))


@handles(" ".join(_APPROXIMATE), "approx|rn|ftz")
def _approximate(launch: Launch, instruction: Instruction) -> None:
    values = _APPROXIMATE[instruction.opcode](*launch.inputs(instruction))
    launch.write_result(instruction, values)


@handles("mul mad madc fma", "rn|ftz|lo|hi|wide|cc")
def _multiply(launch: Launch, instruction: Instruction) -> None:
    kind = instruction.kind
    modifiers = instruction.modifiers
    bits = bits_of(instruction.kind)
    _, left, right, *addend = instruction.operands
    left, right = launch.read(left, kind), launch.read(right, kind)
    if is_float(kind):
        exact = left.astype(np.float64) * right + launch.read(addend[0], kind) if addend else left * right
        return launch.write_result(instruction, exact.astype(left.dtype))
    wide = (SIGNED if kind[0] == "s" else UNSIGNED)[min(64, 2 * bits)]
    product = left.astype(wide) * right.astype(wide)
    if "wide" in modifiers:
        total = product + launch.read_bits(addend[0], 2 * bits).view(wide) if addend else product
        return launch.write_result(instruction, total)
    if "hi" in modifiers and bits == 64:
        product = ((left.astype(object) * right.astype(object) >> 64) % 2**64).astype(np.uint64)
    elif "hi" in modifiers:
        product = product >> wide(bits)
    total = product.astype(UNSIGNED[bits]).astype(np.uint64)
    if addend:
        total += launch.read_bits(addend[0], bits)
    if instruction.opcode == "madc":
        total += launch.carry
    if "cc" in modifiers:
        require(bits == 32)
        launch.carry[launch.active()] = total[launch.active()] >> 32
    launch.write_result(instruction, total)


@handles("div rem", "approx|full|rn|ftz")
def _divide(launch: Launch, instruction: Instruction) -> None:
    dividend, divisor = launch.inputs(instruction)
    if is_float(instruction.kind):
        return launch.write_result(instruction, dividend / divisor)
    if (divisor[launch.active()] == 0).any():
        launch.note("integer division by 0")
    remainder = np.fmod(dividend, divisor)
    launch.write_result(
        instruction, remainder if instruction.opcode == "rem" else (dividend - remainder) // divisor
    )


@handles("setp", "(eq|ne|lt|le|gt|ge)u?|num|nan|ftz")
def _compare(launch: Launch, instruction: Instruction) -> None:
    relation = instruction.modifiers[0]
    left, right = launch.inputs(instruction)
    unordered = (left != left) | (right != right)
    if relation in ("num", "nan"):
        truth = unordered if relation == "nan" else ~unordered
    else:
        truth = _COMPARISONS[relation[:2]](left, right)
        truth = truth | unordered if relation.endswith("u") else truth & ~unordered
    columns = truth.T if instruction.kind.endswith("x2") else (truth, ~truth)
    for predicate, column in zip(instruction.operands[0].split("|"), columns, strict=False):
        launch.write(predicate.strip(), column)


@handles("selp")
def _select(launch: Launch, instruction: Instruction) -> None:
    target, chosen, other, predicate = instruction.operands
    bits = bits_of(instruction.kind)
    launch.write(
        target,
        np.where(
            launch.read_bits(predicate, 1), launch.read_bits(chosen, bits), launch.read_bits(other, bits)
        ),
    )


@handles("cvt", "rn|r[nzmp]i|ftz")
def _convert(launch: Launch, instruction: Instruction) -> None:
    target = instruction.operands[0]
    kind, source_kind = instruction.types
    inputs = launch.inputs(instruction)
    if kind.endswith("x2"):
        return launch.write(target, np.stack(inputs[::-1], 1), kind)
    values = inputs[0]
    for rounding in _ROUNDINGS.keys() & instruction.modifiers:
        values = _ROUNDINGS[rounding](values)
    if is_float(kind):
        return launch.write(target, values, kind)
    integer = (SIGNED if kind[0] == "s" else UNSIGNED)[bits_of(kind)]
    if is_float(source_kind):  # saturates, and a NaN becomes 0
        limits = np.iinfo(integer)
        values = np.clip(
            np.nan_to_num(values.astype(np.float64)), limits.min, np.nextafter(limits.max + 1.0, 0)
        )
    launch.write(target, values.astype(integer))
