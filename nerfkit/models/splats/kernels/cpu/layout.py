"""The memory that the CPU's kernels share. An image is cut into tiles of 8 x 8 blocks, each of 4 x 4 pixels.

N  Gaussians      E  entries, of which a Gaussian has one for each tile that it may reach
"""

from typing import NamedTuple

import numpy as np

from nerfkit.compute.buffers import aligned
from nerfkit.compute.jit import Array, stage
from nerfkit.compute.vectors import NATIVE

from ..types import REST, ROW, SSIM_BLOCK

BLOCK_SIDE, BLOCK = SSIM_BLOCK, SSIM_BLOCK**2
TILE_BLOCKS = 8  # along a side, so that a tile's blocks are the bits of one integer
TILE_SIDE = TILE_BLOCKS * BLOCK_SIDE
TILE = TILE_SIDE**2
BATCH = 32  # entries that go through each loop of the blending together

# A projected Gaussian's row. Its alpha is 2 to the power of LOG_OPACITY + XX x x + XY x y + YY y y.
# DEPTH holds the inverse of its depth, which is blended like a colour.
X, Y, XX, XY, YY, LOG_OPACITY, RED, DEPTH = 0, 1, 2, 3, 4, 5, 6, 9
# The ellipse within which that is above MIN_ALPHA. At a height y it runs from SLANT y, to either side, for the root of
# WIDTH - TAPER y y. It reaches farthest to the right at the height TIP.
SLANT, WIDTH, TAPER, TIP = 10, 11, 12, 13
# The rows of `TiledView.boxes`: a Gaussian's first and last tiles, and its depth.
LEFT, RIGHT, TOP, BOTTOM, DEPTH_BITS = range(5)

# An entry's row of sums over pixels. The first six are moments of the gradient for the logarithm of alpha.
SUM, SUM_X, SUM_XX, SUM_RED, SUM_WEIGHT, SUM_ERROR, SUM_DEPTH = 0, 1, 3, 6, 9, 10, 11

# A tile's planes of pixels, block after block. The backward pass has their gradients in the colours' and depth's place.
PLANE = TILE + BLOCK  # the padding keeps the planes from competing for the same sets of the cache
TRANSMITTANCE, COLOUR = 0, PLANE
DEPTH_SUM, MEDIAN, TO_COME, PIXEL_ERROR, USABLE = (PLANE * n for n in range(4, 9))
COLUMNS = 9 * PLANE  # x of a block's pixel centres, for each column of blocks
ROWS = COLUMNS + TILE_BLOCKS * BLOCK  # and y, for each row


class TiledView(NamedTuple):
    """One view's projected Gaussians, and their lists by tile. Threads take parts of the Gaussians, or tiles."""

    width: int
    height: int
    across: int  # tiles in a row
    min_transmittance: float
    background: Array  # [3]
    projected: Array  # [N, ROW]
    boxes: Array  # [5, N] int32. RIGHT is negative for a Gaussian that is not drawn.
    parts: Array  # [parts + 1] the first Gaussian of each
    places: Array  # [parts, tiles] the count of a part's entries in a tile, and then where the next one goes
    first_slots: Array  # [parts] where a part's rows of `sums` start, which are in the order of the Gaussians
    starts: Array  # [tiles + 1] of each tile's entries
    entries: Array  # [E, 3] int32: the depth's bits, the Gaussian, and its slot
    sums: Array  # [E, ROW] by slot
    has_sums: Array  # [E] bool, by slot


class TileScratch(NamedTuple):
    """A thread's own memory."""

    pixels: Array
    photo: Array  # [TILE] int32 of RGBA
    keys: Array  # [2, entries of the fullest tile] int64: the depth's bits, and the entry's place in its tile
    histograms: Array
    hits: Array  # [entries of the fullest tile, 2] int32: an entry that has pairs, and where they end
    blocks: Array  # [BATCH] int64: a bit for each block that an entry reaches
    alphas: Array  # [pairs, BLOCK]
    pairs: Array  # [pairs] int64: 64 times the Gaussian, plus the block
    sums: Array  # [NATIVE, ROW] these three are for the Gaussians in a vector's lanes
    gradient: Array
    rest_gradient: Array


def new_scratch(entries: int = 0, pairs: int = 8 * BATCH * TILE_BLOCKS**2) -> TileScratch:
    pixels = aligned((ROWS + TILE_BLOCKS * BLOCK,), np.float32)
    starts = BLOCK_SIDE * np.arange(TILE_BLOCKS)[:, None] + 0.5
    pixels[COLUMNS:ROWS] = (starts + np.arange(BLOCK) % BLOCK_SIDE).ravel()
    pixels[ROWS:] = (starts + np.arange(BLOCK) // BLOCK_SIDE).ravel()
    sorting = np.zeros((2, entries), np.int64), np.zeros((4, 256), np.int32), np.zeros((entries, 2), np.int32)
    blending = np.zeros(BATCH, np.int64), aligned((pairs, BLOCK), np.float32), np.zeros(pairs, np.int64)
    lanes = (aligned((NATIVE, columns), np.float32) for columns in (ROW, ROW, REST))
    return TileScratch(pixels, aligned((TILE,), np.int32), *sorting, *blending, *lanes)


@stage
def place_in_tile(x: int, y: int) -> int:
    """Return a pixel's place in a tile's plane."""
    return ((y >> 2) * TILE_BLOCKS + (x >> 2)) * BLOCK + (y & 3) * BLOCK_SIDE + (x & 3)
