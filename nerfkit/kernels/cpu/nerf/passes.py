"""One thread's share of the forward and the backward pass.

The thread keeps up to BLOCK rays in hand and moves each forward by a tile. That block of tiles goes
through the whole chain while it is in the cache, and a ray that has ended or turned opaque is
replaced by the next one.
"""

import math

import numpy as np

from nerfkit.host.jit import helper, kernel
from nerfkit.kernels.chain import POSITION, VIEW
from nerfkit.kernels.cpu.nerf import tiles as tile_ops
from nerfkit.kernels.cpu.nerf.layout import BIAS_AT, HIDDEN, INPUT_AT, OUTPUTS, SIDE, SIDE_KIND, WEIGHT_AT
from nerfkit.kernels.cpu.nerf.tiles import PANEL, ROWS, list_units, prefetch
from nerfkit.kernels.cpu.vectors import fetch_add

Array = np.ndarray

BLOCK = 24
"""Tiles in a block: a layer's inputs and outputs for 256 units then take 300 kB of the L2 cache."""


@kernel
def forward(
    table: Array,
    weights: Array,
    octaves: tuple[int, int],
    samples: tuple[Array, Array, Array, Array],
    rays: tuple[Array, Array, Array],
    opaque: float,
    rows: Array,
    keep: bool,
    output: tuple[Array, Array],
) -> int:
    """Shade rays until none is left, and return the number of samples evaluated.

    `samples` is points, lengths, noise and views. `rays` is each ray's first sample and first tile,
    both [R + 1], and the counter that the threads share. `rows` has a tile for every tile of every
    ray if `keep`, for the backward pass, and otherwise is BLOCK tiles of this thread's own.
    """
    points, lengths, noise, views = samples
    first_sample, first_tile, counter = rays
    density, colour = output
    density_at = table[-1, INPUT_AT]
    logits_at = density_at + table[-1, HIDDEN]
    units = np.empty((BLOCK, widest(table) + 1), np.int32)
    counts = np.empty(BLOCK, np.int64)
    held, cursor, thickness = np.empty(BLOCK, np.int64), np.empty(BLOCK, np.int64), np.empty(BLOCK)
    tiles, owner, start = np.empty(BLOCK, np.int64), np.empty(BLOCK, np.int64), np.empty(BLOCK, np.int64)
    holding = evaluated = 0
    while True:
        while holding < BLOCK:
            ray = fetch_add(counter)
            if ray >= len(views):
                break
            if first_sample[ray + 1] > first_sample[ray]:
                held[holding], cursor[holding], thickness[holding] = ray, first_sample[ray], 0.0
                holding += 1
        if holding == 0:
            return evaluated

        used = 0
        for slot in range(holding):
            ray = held[slot]
            for _ in range(BLOCK // holding):  # the last few rays take several tiles, to fill the block
                first, end = cursor[slot], min(cursor[slot] + ROWS, first_sample[ray + 1])
                if first == end:
                    break
                tile = first_tile[ray] + (first - first_sample[ray]) // ROWS if keep else used
                for lane in range(ROWS):  # a short tile repeats its last sample, which adds no units
                    sample = min(first + lane, end - 1)
                    at = tile * ROWS + lane
                    _write_sides(table, octaves, points[sample], noise[sample], views[ray], rows, at)
                tiles[used], owner[used], start[used], cursor[slot] = tile, slot, first, end
                used += 1
                evaluated += end - first

        _run_chain(table, weights, rows, tiles[:used], units, counts)

        for index in range(used):
            slot = owner[index]
            for sample in range(start[index], min(start[index] + ROWS, cursor[slot])):
                row = rows[tiles[index] * ROWS + sample - start[index]]
                if row[density_at] != 0 and not thickness[slot] > opaque:
                    density[sample] = row[density_at]
                    thickness[slot] += row[density_at] * lengths[sample]
                    for channel in range(3):
                        colour[sample, channel] = 1 / (1 + math.exp(-row[logits_at + channel]))

        going = 0
        for slot in range(holding):
            if cursor[slot] < first_sample[held[slot] + 1] and not thickness[slot] > opaque:
                held[going], cursor[going], thickness[going] = held[slot], cursor[slot], thickness[slot]
                going += 1
        holding = going


@helper
def widest(table: Array) -> int:
    width = 0
    for layer in table:
        width = max(width, layer[HIDDEN] + layer[SIDE], layer[OUTPUTS])
    return width


@helper
def fetch_ahead(address: int, floats: int, part: int, parts: int) -> None:
    """Prefetch one of `parts` equal shares of a stretch of memory."""
    lines = (floats // 16 + parts - 1) // parts
    for line in range(part * lines, (part + 1) * lines):
        prefetch(address + 64 * line)


@helper
def _run_chain(table: Array, weights: Array, rows: Array, tiles: Array, units: Array, counts: Array) -> None:
    stride, packed, lists = rows.shape[1], np.int64(weights.ctypes.data), np.int64(units.ctypes.data)
    tile_bytes, list_bytes = 4 * ROWS * stride, 4 * units.shape[1]
    for index in range(len(table)):
        layer = table[index]
        inputs, relu = layer[HIDDEN] + layer[SIDE], int(index < len(table) - 1)
        x = np.int64(rows.ctypes.data) + 4 * layer[INPUT_AT]
        for i in range(len(tiles)):
            counts[i] = list_units(x + tiles[i] * tile_bytes, stride, inputs, lists + i * list_bytes)
        for column in range(0, layer[OUTPUTS], PANEL):
            panel = packed + 4 * (layer[WEIGHT_AT] + column * inputs)
            bias = packed + 4 * (layer[BIAS_AT] + column)
            for i in range(len(tiles)):
                fetch_ahead(panel + 4 * PANEL * inputs, PANEL * inputs, i, len(tiles))
                tile = x + tiles[i] * tile_bytes
                y = tile + 4 * (inputs + column)
                tile_ops.forward_tile(tile, stride, lists + i * list_bytes, counts[i], panel, bias, relu, y)


@helper
def _write_sides(
    table: Array, octaves: tuple[int, int], point: Array, noise: float, view: Array, rows: Array, row: int
) -> None:
    for index in range(len(table)):
        at, width = table[index, INPUT_AT] + table[index, HIDDEN], table[index, SIDE]
        if index == 0:
            _encode(point, octaves[0], rows[row, at : at + width])
        elif table[index, SIDE_KIND] == POSITION:
            for column in range(width):
                rows[row, at + column] = rows[row, column]
        elif table[index, SIDE_KIND] == VIEW:
            if row % ROWS == 0:  # the rest of the tile is on the same ray
                _encode(view, octaves[1], rows[row, at + 1 : at + width])
            else:
                for column in range(width):
                    rows[row, at + column] = rows[row - 1, at + column]
            rows[row, at] = noise


@helper
def _encode(x: Array, octaves: int, out: Array) -> None:
    count = len(x)
    for axis in range(count):
        out[axis] = x[axis]
        # Each octave doubles the angle and the error, which float64 leaves far below float32's.
        sin, cos = math.sin(np.float64(x[axis])), math.cos(np.float64(x[axis]))
        for octave in range(octaves):
            out[(2 * octave + 1) * count + axis], out[(2 * octave + 2) * count + axis] = sin, cos
            sin, cos = 2 * sin * cos, (cos - sin) * (cos + sin)
    for column in range((2 * octaves + 1) * count, len(out)):
        out[column] = 0


@kernel
def backward(
    table: Array, transposed: Array, rows: Array, tiles: Array, upstream: Array, grads: Array
) -> None:
    """Write the gradient of the packed weights, summed over `tiles`, to `grads`.

    `upstream` is [tiles, ROWS, 4]: the gradients of the three logits and of the density.
    """
    grads[:] = 0
    stride, d_stride = rows.shape[1], widest(table) | 16
    tile_bytes, d_tile_bytes, list_bytes = 4 * ROWS * stride, 4 * ROWS * d_stride, 4 * (d_stride + 1)
    dy, dx = _aligned(BLOCK, d_stride), _aligned(BLOCK, d_stride)
    units, counts = np.empty((BLOCK, d_stride + 1), np.int32), np.empty(BLOCK, np.int64)
    base, last = np.int64(rows.ctypes.data), len(table) - 1
    for first in range(0, len(tiles), BLOCK):
        # Numba frees an array after its last mention, and an address is none. So this stays inside the loop.
        block, lists = tiles[first : first + BLOCK], np.int64(units.ctypes.data)
        for i in range(len(block)):
            for lane in range(ROWS):
                for column in range(table[last, OUTPUTS]):
                    dy[i, lane, column] = upstream[first + i, lane, column] if column < 3 else 0

        for index in range(last, -1, -1):
            layer = table[index]
            inputs, outputs = layer[HIDDEN] + layer[SIDE], layer[OUTPUTS]
            x, dy_at, dx_at = base + 4 * layer[INPUT_AT], np.int64(dy.ctypes.data), np.int64(dx.ctypes.data)

            for i in range(len(block)):
                counts[i] = list_units(x + block[i] * tile_bytes, stride, inputs, lists + i * list_bytes)
            for column in range(0, outputs, PANEL):
                panel = np.int64(grads.ctypes.data) + 4 * (layer[WEIGHT_AT] + column * inputs)
                bias = np.int64(grads.ctypes.data) + 4 * (layer[BIAS_AT] + column)
                for i in range(len(block)):
                    fetch_ahead(panel + 4 * PANEL * inputs, PANEL * inputs, i, len(block))
                    tile, gradient = x + block[i] * tile_bytes, dy_at + i * d_tile_bytes + 4 * column
                    listed = lists + i * list_bytes
                    tile_ops.weight_tile(tile, stride, listed, counts[i], gradient, d_stride, panel, bias)

            for i in range(len(block)):
                counts[i] = list_units(dy_at + i * d_tile_bytes, d_stride, outputs, lists + i * list_bytes)
            for column in range(0, layer[HIDDEN], PANEL):
                panel = np.int64(transposed.ctypes.data) + 4 * (layer[WEIGHT_AT] + column * outputs)
                for i in range(len(block)):
                    fetch_ahead(panel + 4 * PANEL * outputs, PANEL * outputs, i, len(block))
                    tile = x + block[i] * tile_bytes + 4 * column
                    for lane in range(ROWS):  # the layer before has left the cache since the forward pass
                        for line in range(0, PANEL, 16):
                            prefetch(tile + 4 * (lane * stride + line - layer[HIDDEN]))
                    source, target = dy_at + i * d_tile_bytes, dx_at + i * d_tile_bytes + 4 * column
                    listed = lists + i * list_bytes
                    tile_ops.backward_tile(source, d_stride, listed, counts[i], panel, tile, stride, target)

            if index == last:  # the density is unit 0 of the head
                for i in range(len(block)):
                    for lane in range(ROWS):
                        dx[i, lane, 0] = upstream[first + i, lane, 3]
            dy, dx = dx, dy


@helper
def _aligned(tiles: int, stride: int) -> Array:
    size = tiles * ROWS * stride
    memory = np.empty(size + 16, np.float32)
    skip = (-np.int64(memory.ctypes.data) % 64) // 4
    return memory[skip : skip + size].reshape(tiles, ROWS, stride)
