"""The density and colour networks, fused: a block's activations never leave the cache."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from nerfkit.compute.jit import Array, stage
from nerfkit.compute.vectors import NATIVE, Code, Memory, Value, Variable, emitted

from ..types import DENSITY_DEPTH, GEOMETRY, LAYER_STARTS, LAYERS, VIEW, WIDTH
from .layout import BLOCK, COLOUR_AT, GEOMETRY_AT, HIDDEN_AT, ROW, VIEW_AT, Scratch

# Registers across one row of a tile, and in the whole tile. AVX2 has 16 in all, and the others 32.
_ACROSS, _TILE = (2, 8) if NATIVE == 8 else (4, 16)
ROWS_AT_ONCE = 8
"""A product may run on to the next multiple of this many rows."""
_LAST = len(LAYERS) - 1
# Each layer's input is at this column of a row, and its output at the next layer's.
_INPUT_AT = (0, HIDDEN_AT, GEOMETRY_AT, COLOUR_AT)
_HAS_RELU = tuple(layer not in (1, _LAST) for layer in range(len(LAYERS)))


class Matrix(NamedTuple):
    memory: Memory
    down: int  # floats from one row to the next
    across: int = 1

    @property
    def transposed(self) -> "Matrix":
        return Matrix(self.memory, self.across, self.down)


def multiply(
    code: Code, a: Matrix, b: Matrix, sizes: tuple[Any, Any, int], finish: Callable, meanwhile: Any = None
) -> None:
    """Call `finish(row, column, vector)` for each piece of `a @ b`. The rows of `b` must be contiguous.

    `meanwhile(first row, rows, inner index)` is emitted in the innermost loop, for the first strip of columns.
    """
    rows, inner, columns = sizes
    lanes = min(NATIVE, columns)
    across = max(count for count in range(1, _ACROSS + 1) if columns % (count * lanes) == 0)
    height = ROWS_AT_ONCE if across * ROWS_AT_ONCE <= _TILE else ROWS_AT_ONCE // 2
    if isinstance(rows, int):
        height = min(height, rows)

    def tile(top: Value, left: Any, meanwhile: Any) -> None:
        totals = [[Variable(code.floats([0] * lanes)) for _ in range(across)] for _ in range(height)]
        with code.loop(inner) as index:
            if meanwhile:
                meanwhile(top, height, index)
            factors = [b.memory.vector(index * b.down + left + part * lanes, lanes) for part in range(across)]
            column = a.memory + (top * a.down + index * a.across)
            for row, parts in enumerate(totals):
                scalar = column[row * a.down]
                for total, factor in zip(parts, factors, strict=True):
                    total.set(factor * scalar + total.get())
        for row, parts in enumerate(totals):
            for part, total in enumerate(parts):
                finish(top + row, left + part * lanes, total.get())

    done = across * lanes if meanwhile else 0
    if done:
        with code.loop(rows, height) as top:
            tile(top, 0, meanwhile)
    if done < columns:
        with code.loop(columns - done, across * lanes) as left, code.loop(rows, height) as top:
            tile(top, left + done, None)


def _output(layer: int, rows: Memory, colours: Memory) -> Matrix:
    return Matrix(colours, 4) if layer == _LAST else Matrix(rows + _INPUT_AT[layer + 1], ROW)


def forward(code: Code, layer: int, weights: Memory, rows: Memory, count: Any, meanwhile: Any = None) -> None:
    """Emit a layer of the density network."""
    out = _output(layer, rows, rows)

    def finish(row: Value, column: Any, total: Value) -> None:
        out.memory[row * out.down + column] = total.at_least(0) if _HAS_RELU[layer] else total

    inputs, outputs = LAYERS[layer]
    matrix = Matrix(weights + LAYER_STARTS[layer], outputs)
    multiply(code, Matrix(rows + _INPUT_AT[layer], ROW), matrix, (count, inputs, outputs), finish, meanwhile)


def _weight_gradient(
    code: Code, layer: int, rows: Memory, upstream: Matrix, count: Value, sums: Memory
) -> None:
    """Add a layer's gradient to `sums`. The last one's is transposed, since 4 outputs would not fill a register."""
    height, width = LAYERS[layer]
    a, b = Matrix(rows + _INPUT_AT[layer], ROW), upstream
    if layer == _LAST:
        height, width, a, b = width, height, b, a

    def finish(row: Value, column: Any, total: Value) -> None:
        place = row * width + column + LAYER_STARTS[layer]
        sums[place] = sums.vector(place, total.lanes) + total

    multiply(code, a.transposed, b, (height, count, width), finish)


def _input_gradient(
    code: Code, layer: int, weights: Memory, rows: Memory, upstream: Matrix, count: Value, out: Memory
) -> None:
    """Write the gradient of a layer's input to `out`. The `weights` are transposed."""

    def finish(row: Value, column: Any, total: Value) -> None:
        place = row * ROW + column + _INPUT_AT[layer]
        gated = layer > 0 and _HAS_RELU[layer - 1]
        out[place] = (rows.vector(place, total.lanes) > 0).choose(total, 0) if gated else total

    inputs, outputs = LAYERS[layer]
    wanted = GEOMETRY if layer == 2 else inputs  # the view needs none
    multiply(code, upstream, Matrix(weights + LAYER_STARTS[layer], inputs), (count, outputs, wanted), finish)


@emitted
def _density(code: Code, weights: Memory, rows: Memory, count: Value) -> None:
    for layer in range(DENSITY_DEPTH):
        forward(code, layer, weights, rows, count)


@emitted
def _view_terms(code: Code, weights: Memory, views: Memory, count: Value, out: Memory) -> None:
    def finish(ray: Value, column: Any, total: Value) -> None:
        out[ray * WIDTH + column] = total

    for_views = Matrix(weights + (LAYER_STARTS[DENSITY_DEPTH] + GEOMETRY * WIDTH), WIDTH)
    multiply(code, Matrix(views, VIEW), for_views, (count, VIEW, WIDTH), finish)


@emitted
def _colour(
    code: Code, weights: Memory, rows: Memory, count: Value, terms: Memory, owners: Memory, colours: Memory
) -> None:
    def hidden(row: Value, column: Any, total: Value) -> None:
        total = total + terms.vector(owners[row] * WIDTH + column, total.lanes)
        rows[row * ROW + COLOUR_AT + column] = total.at_least(0)

    def logits(row: Value, column: Any, total: Value) -> None:
        colours[row * 4 + column] = total

    first, last = (weights + start for start in LAYER_STARTS[DENSITY_DEPTH:-1])
    multiply(code, Matrix(rows + GEOMETRY_AT, ROW), Matrix(first, WIDTH), (count, GEOMETRY, WIDTH), hidden)
    multiply(code, Matrix(rows + COLOUR_AT, ROW), Matrix(last, 4), (count, WIDTH, 4), logits)
    with code.loop(count * 4, NATIVE) as place:
        colours[place] = 1 / (1 + (0 - colours.vector(place, NATIVE)).exp())


@emitted
def _backward(
    code: Code,
    transposed: Memory,
    rows: Memory,
    count: Value,
    colours: Memory,
    logits: Memory,
    views: Memory,
    owners: Memory,
    gradients: Memory,
    sums: Memory,
) -> None:
    with code.loop(count) as sample:
        rows[sample * ROW + VIEW_AT] = views.vector(owners[sample] * VIEW, VIEW)
    for layer in reversed(range(len(LAYERS))):
        if layer == 1:
            with code.loop(count) as sample:
                place = sample * ROW + GEOMETRY_AT
                gradients[place] = gradients[place] + logits[sample]
        upstream = _output(layer, gradients, colours)
        _weight_gradient(code, layer, rows, upstream, count, sums)
        _input_gradient(code, layer, transposed, rows, upstream, count, gradients)


@stage
def density(weights: Array, scratch: Scratch, first: int, count: int) -> None:
    """Turn the features of at most BLOCK rows into their geometry."""
    _density(weights, scratch.rows[first], count)


@stage
def view_terms(weights: Array, scratch: Scratch, rays: int) -> None:
    """Find what the rays' `views` add to the colour network's hidden layer, which is the same for all their samples."""
    _view_terms(weights, scratch.views, rays, scratch.view_terms)


@stage
def colour(weights: Array, scratch: Scratch, first: int, count: int) -> None:
    """Turn the geometry of some rows and their rays' `view_terms` into their `colours`."""
    for row in range(first, first + count, BLOCK):
        some = min(BLOCK, first + count - row)
        owners = scratch.owners[row:]
        _colour(weights, scratch.rows[row], some, scratch.view_terms, owners, scratch.colours[row])


@stage
def backward(transposed: Array, scratch: Scratch, first: int, count: int, sums: Array) -> None:
    """Turn the gradients in `colours` and `thickness` for at most BLOCK rows into the features', in `gradients`.

    Adds the weights' gradient to `sums`.
    """
    rows, colours, logits = scratch.rows[first], scratch.colours[first], scratch.thickness[first:]
    views, owners = scratch.views, scratch.owners[first:]
    _backward(transposed, rows, count, colours, logits, views, owners, scratch.gradients, sums)


def transposing(layers: Iterable[int]) -> Array:
    """Return the order of the weights in which these layers are transposed."""
    order = np.arange(LAYER_STARTS[-1], dtype=np.int32)
    for layer in layers:
        part = order[LAYER_STARTS[layer] : LAYER_STARTS[layer + 1]]
        part[:] = part.reshape(LAYERS[layer]).T.ravel()
    return order


TRANSPOSING = transposing(range(len(LAYERS)))
"""`weights[TRANSPOSING]` has every layer transposed."""
SUM_OF = np.argsort(transposing(range(_LAST, _LAST + 1))).astype(np.int32)
"""`sums[SUM_OF]` is in the order of the weights."""


@stage
def encode_view(x: float, y: float, z: float, out: Array) -> None:
    """Fill [VIEW] `out` with real spherical harmonics of degrees 0 to 3, each scaled to a largest value of about 1."""
    xx, yy, zz = x * x, y * y, z * z
    out[0], out[1], out[2], out[3] = 1, x, y, z
    out[4], out[5], out[6], out[7], out[8] = 2 * x * y, 2 * y * z, 2 * x * z, xx - yy, 1.5 * zz - 0.5
    out[9], out[10], out[11] = x * (xx - 3 * yy), y * (3 * xx - yy), 5 * x * y * z
    out[12], out[13] = 2.5 * z * (xx - yy), z * (2.5 * zz - 1.5)
    out[14], out[15] = x * (3.75 * zz - 0.75), y * (3.75 * zz - 0.75)
