"""One thread's share of the backward pass, over the tiles that have any gradient."""

import numpy as np

from nerfkit.host.jit import helper, kernel
from nerfkit.kernels.cpu.forward import BLOCK, fetch_ahead, widest
from nerfkit.kernels.cpu.layout import BIAS_AT, HIDDEN, INPUT_AT, OUTPUTS, SIDE, WEIGHT_AT
from nerfkit.kernels.cpu.tiles import PANEL, ROWS, backward_tile, list_units, prefetch, weight_tile

Array = np.ndarray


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
                    weight_tile(
                        tile, stride, lists + i * list_bytes, counts[i], gradient, d_stride, panel, bias
                    )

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
                    backward_tile(
                        source, d_stride, lists + i * list_bytes, counts[i], panel, tile, stride, target
                    )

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
