"""The density and colour networks for a packet of samples, forward and backward, in float32 or in int16.

Each network has one hidden layer and no bias, so scaling its input only scales its output. For int16, each sample's
input is scaled to a fixed length, and so are the matrices' rows. By Cauchy-Schwarz no sum can then overflow, and the
error is about 1 in 2,000, which is less than bfloat16's. The backward pass is such a network too, whose matrices are
the transposes, and whose ReLU is that of the forward pass.

A hidden layer in int16 fills half its rows with pairs of units. Row WIDTH has what 1 stands for in each sample, and the
next row has the length of the sample's input.
"""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from nerfkit.compute.buffers import aligned
from nerfkit.compute.jit import Array, stage
from nerfkit.compute.structs import by_pointer
from nerfkit.compute.vectors import I16, I32, NATIVE, Code, Memory, Packet, Value, Variable, transposed

from .. import types
from ..types import GEOMETRY, LAYERS, WEIGHTS, WIDTH
from . import layout as at
from .layout import ACTIVATIONS, BLOCK, Matrices, Scratch
from .products import Matrix, multiply, tile_steps

DENSITY, COLOUR, _COLOUR_BACKWARD, _DENSITY_BACKWARD = range(4)
_UNIT, _LENGTH = WIDTH, WIDTH + 1
# An input's length and that of the first matrix's rows keep a hidden unit below 2^14, once it has lost 16 bits. So the
# layer's length is below 2^17, and the second matrix's rows may have half the first's.
_FULL, _HALF = 32_000, 16_000

_PLACES = [each.numpy() for each in types.matrices(torch.arange(WEIGHTS, device="cpu"))]
_ARRANGED = [*(each.T for each in _PLACES), _PLACES[3], _PLACES[2][:GEOMETRY], _PLACES[1], _PLACES[0]]
_ORDER = np.concatenate([each.ravel() for each in _ARRANGED]).astype(np.uint16)
_SHAPES = np.array([each.shape for each in _ARRANGED])  # their outputs and inputs
_STARTS = 0, *itertools.accumulate(each.size for each in _ARRANGED)
_SUMMED = [each if len(each) == WIDTH else each.T for each in _PLACES]
SUM_OF = np.concatenate([each.ravel() for each in _SUMMED]).argsort().astype(np.uint16)
"""`sums[SUM_OF]` is in the order of the weights. In `sums`, every layer has its hidden units down."""


def new_matrices(is_int16: bool) -> Matrices:
    values = aligned((len(_ORDER),), np.int16 if is_int16 else np.float32)
    return by_pointer(Matrices(values, np.ones(len(_SHAPES), np.float32)))


@stage
def arrange(weights: Array, out: Matrices) -> None:
    """Write each network's two matrices, forward and backward, with a row for each output."""
    values = out.values
    start = 0
    for matrix in range(len(_SHAPES)):
        inputs = _SHAPES[matrix, 1]
        end = start + _SHAPES[matrix, 0] * inputs
        longest = np.float32(1e-30)
        for first in range(start, end, inputs):
            square = np.float32(0)
            for index in range(first, first + inputs):
                square += weights[_ORDER[index]] * weights[_ORDER[index]]
            if square > longest or square != square:  # a NaN must show in the outputs
                longest = square
        out.units[matrix] = unit = np.sqrt(longest) / (_HALF if matrix % 2 else _FULL)
        scale = np.float32(1 / unit)
        for index in range(start, end):
            weight = weights[_ORDER[index]]
            values[index] = np.rint(weight * scale) if values.itemsize == 2 else weight
        start = end


def _is_int16(matrices: Any) -> bool:
    return matrices.values.element == I16


def fetching_steps(matrices: Matrices) -> int:
    """Return how often the density network's first layer emits `meanwhile`."""
    return tile_steps(WIDTH, types.ENCODED // (2 if _is_int16(matrices) else 1))


def run(
    code: Code,
    matrices: Any,
    scratch: Any,
    network: int,
    layers: tuple[Packet, Packet, Packet],
    gate: Packet | None = None,
    meanwhile: Callable[[Value], None] | None = None,
) -> None:
    """Emit a network, whose input, hidden layer and output are `layers`. `gate` is the forward pass's hidden layer."""
    given, hidden, out = layers
    inputs, outputs = int(_SHAPES[2 * network, 1]), int(_SHAPES[2 * network + 1, 0])
    first, second = (matrices.values + _STARTS[2 * network + layer] for layer in (0, 1))
    if not _is_int16(matrices):

        def activate(top: Value, _: Value, sums: list[Value]) -> None:
            for row, total in enumerate(sums):
                hidden[top + row] = (gate[top + row] > 0).choose(total, 0) if gate else total.at_least(0)

        sizes = WIDTH, inputs, NATIVE
        multiply(code, Matrix(first, inputs), Matrix(given.memory, NATIVE), sizes, activate, meanwhile)
        factors = Matrix(second, WIDTH), Matrix(hidden.memory, NATIVE)
        multiply(code, *factors, (outputs, WIDTH, NATIVE), lambda top, _, sums: (out + top).set_rows(0, sums))
        return

    pairs = Packet(scratch.operands.viewed(I32))
    hidden[_LENGTH] = length = _lengths(code, given, inputs)
    scale = _FULL / length
    with code.loop(inputs // 2) as pair:
        pairs[pair] = (given[2 * pair] * scale).to_int16(given[2 * pair + 1] * scale)
    hidden[_UNIT] = unit = length * (matrices.units[2 * network] * (2**16 / _FULL))
    unit = unit * matrices.units[2 * network + 1]

    def activate_pairs(top: Value, _: Value, sums: list[Value]) -> None:
        for row, (low, high) in enumerate(zip(sums[::2], sums[1::2], strict=True)):
            units, place = (low >> 16 | high & -0x10000).viewed(I16), (top >> 1) + row
            units = (gate[place].viewed(I16) > 0).choose(units, 0) if gate else units.at_least(0)
            hidden[place] = units.viewed(I32)

    def finish(top: Value, _: Value, sums: list[Value]) -> None:
        (out + top).set_rows(0, (total.floats() * unit for total in sums))

    factors = Matrix(first.viewed(I32), inputs // 2), Matrix(pairs.memory, NATIVE)
    multiply(code, *factors, (WIDTH, inputs // 2, NATIVE), activate_pairs, meanwhile, start=0x8000)
    factors = Matrix(second.viewed(I32), WIDTH // 2), Matrix(hidden.memory.viewed(I32), NATIVE)
    multiply(code, *factors, (outputs, WIDTH // 2, NATIVE), finish)


def _lengths(code: Code, rows: Packet, count: int) -> Value:
    squares = [Variable(code.floats([1e-37] * NATIVE)) for _ in range(4)]
    with code.loop(count, len(squares)) as first:
        for square, value in zip(squares, (rows + first).rows(0, len(squares)), strict=True):
            square.set(value * value + square.get())
    one, *rest = (square.get() for square in squares)
    return sum(rest, one).sqrt()


def density(code: Code, matrices: Matrices, scratch: Scratch, rows: Packet, meanwhile: Any = None) -> None:
    """Emit the density network, from a packet's ENCODING to its GEOMETRY_AT."""
    layers = rows + at.ENCODING, rows + at.DENSITY_HIDDEN, rows + at.GEOMETRY_AT
    run(code, matrices, scratch, DENSITY, layers, meanwhile=meanwhile)


def colour(
    code: Code, matrices: Matrices, scratch: Scratch, rows: Packet, heading: list[Value]
) -> list[Value]:
    """Emit the colour network, and return the colours of a packet's GEOMETRY_AT along these unit directions."""
    rows.set_rows(at.VIEW_AT, _encode_view(*heading))
    run(code, matrices, scratch, COLOUR, (rows + at.GEOMETRY_AT, rows + at.COLOUR_HIDDEN, rows + at.LOGITS))
    with code.loop(3) as channel:
        rows[channel + at.LOGITS] = 1 / (1 + (-rows[channel + at.LOGITS]).exp())
    return rows.rows(at.LOGITS)


def _encode_view(x: Value, y: Value, z: Value) -> list[Value]:
    """Return real spherical harmonics of degrees 0 to 3, each scaled to a largest value of about 1."""
    xx, yy, zz = x * x, y * y, z * z
    second = [2 * x * y, 2 * y * z, 2 * x * z, xx - yy, 1.5 * zz - 0.5]
    third = [x * (xx - 3 * yy), y * (3 * xx - yy), 5 * x * y * z, 2.5 * z * (xx - yy), z * (2.5 * zz - 1.5)]
    return [x * 0 + 1, x, y, z, *second, *third, x * (3.75 * zz - 0.75), y * (3.75 * zz - 0.75)]


def backward(
    code: Code, matrices: Matrices, scratch: Scratch, rows: Packet, gradients: Packet, for_density: Value
) -> None:
    """Emit the pass from the gradients of a packet's LOGITS and logarithms of density to those of its ENCODING."""
    layers = gradients + at.LOGITS, gradients + at.COLOUR_HIDDEN, gradients + at.GEOMETRY_AT
    run(code, matrices, scratch, _COLOUR_BACKWARD, layers, gate=rows + at.COLOUR_HIDDEN)
    gradients[at.GEOMETRY_AT] += for_density
    layers = gradients + at.GEOMETRY_AT, gradients + at.DENSITY_HIDDEN, gradients + at.ENCODING
    run(code, matrices, scratch, _DENSITY_BACKWARD, layers, gate=rows + at.DENSITY_HIDDEN)


def add_weight_gradients(code: Code, matrices: Matrices, scratch: Any, sums: Memory) -> None:
    """Emit the sum over a BLOCK of the weights' gradient, which is added to [WEIGHTS] `sums`."""
    rows, gradients = Packet(scratch.activations), Packet(scratch.gradients)
    for layer, (hidden, other, own, others) in enumerate(
        [
            (at.DENSITY_HIDDEN, at.ENCODING, gradients, rows),
            (at.DENSITY_HIDDEN, at.GEOMETRY_AT, rows, gradients),
            (at.COLOUR_HIDDEN, at.GEOMETRY_AT, gradients, rows),
            (at.COLOUR_HIDDEN, at.LOGITS, rows, gradients),
        ]
    ):
        lengths = others + (hidden + _LENGTH) if _is_int16(matrices) else None
        width = LAYERS[layer][layer % 2]
        out = sums + types.LAYER_STARTS[layer]
        _add_outer_products(code, scratch.operands, own + hidden, others + other, lengths, width, out)


def _add_outer_products(
    code: Code,
    operands: Memory,
    hidden: Packet,
    other: Packet,
    lengths: Packet | None,
    width: int,
    out: Memory,
) -> None:
    """Add the sum over a block of `hidden` times `other` to [WIDTH, width] `out`. In int16, `other` has `lengths`.

    The inner axis is now that of the samples, so a pair of int16 is of the same lane in two packets.
    """
    packing = 2 if lengths else 1
    inner, apart = BLOCK // packing, ACTIVATIONS
    left = operands.viewed(I32) if lengths else operands
    right = left + WIDTH * BLOCK
    group = min(width, NATIVE)
    unit = _block_unit(hidden, lengths) if lengths else None
    with code.loop(inner // NATIVE) as packet:
        own, others = hidden + packet * (packing * apart), other + packet * (packing * apart)
        units = Packet(left + packet * NATIVE, inner)
        with code.loop(WIDTH // packing) as row:
            if unit:
                one, two = own.integers(row), own.integers(row + apart)
                units[2 * row], units[2 * row + 1] = one & 0xFFFF | two << 16, one >> 16 | two & -0x10000
            else:
                units[row] = own[row]
        scales = [own[_UNIT + which * apart] * (1 / unit) for which in (0, 1)] if unit else []
        with code.loop(width, group) as first:
            columns = (others + first).rows(0, group)
            if unit:
                pairs = zip(columns, (others + first).rows(apart, group), strict=True)
                columns = [(one * scales[0]).to_int16(two * scales[1]) for one, two in pairs]
            for part, vector in enumerate(transposed(columns)):
                right[(packet * NATIVE + part * NATIVE // group) * width + first] = vector

    def finish(top: Value, column: Value, totals: list[Value]) -> None:
        target = out + (top * width + column)
        for row, total in enumerate(totals):
            added = total.floats() * unit if unit else total
            target[row * width] = added + target.vector(row * width, total.lanes)

    multiply(code, Matrix(left, inner), Matrix(right, width), (WIDTH, inner, width), finish)


def _block_unit(hidden: Packet, lengths: Packet) -> Value:
    """Return what 1 may stand for in a block's sums of outer products, so that they do not overflow."""
    first, *rest = (
        hidden[_UNIT + at] * lengths[at] for at in range(0, BLOCK // NATIVE * ACTIVATIONS, ACTIVATIONS)
    )
    total = sum(rest, first).sum() + 1e-30
    first, *rest = (each * (1 / total) for each in (first, *rest))  # or their squares could underflow
    length = sum((each * each for each in rest), first * first).sum().at_least(1 / BLOCK).sqrt()
    return total * length * (1 / _HALF)
