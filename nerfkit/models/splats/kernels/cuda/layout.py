"""The rows that the kernels pass to each other, and how one thread reads and writes a row of its own."""

import triton
import triton.language as tl

from nerfkit.compute.triton_language import Ptr, Val

# The fullest tile decides how long blending takes, so tiles are small.
TILE_WIDTH, TILE_HEIGHT = tl.constexpr(8), tl.constexpr(8)
CHUNK = tl.constexpr(4)  # of a tile's Gaussians, that are loaded at once
BLOCK = tl.constexpr(128)  # Gaussians in a program, with one in each thread
WARPS = int(BLOCK) // 32

PROJECTED = tl.constexpr(12)
"""The length of a projected Gaussian's row, and of its row of sums over pixels."""
# At an offset (x, y) from the centre, the base-2 logarithm of alpha is LOG_OPACITY + XX x x + XY x y + YY y y.
X, Y, XX, XY, YY, LOG_OPACITY, RED, DEPTH = map(tl.constexpr, (0, 1, 2, 3, 4, 5, 6, 9))
# The first six sums are moments of the gradient for the natural logarithm of alpha.
SUM, SUM_X, SUM_XX, SUM_RED, SUM_DEPTH, SUM_WEIGHT, SUM_ERROR = map(tl.constexpr, (0, 1, 3, 6, 9, 10, 11))

PLANES = tl.constexpr(6)
"""An image has the sums of the colour and of the inverse depth, the transmittance, and the median inverse depth.

Its gradient has those of the colour and the depth, the dot product of the result with its gradient, and the error.
"""


@triton.jit
def load_row(rows: Ptr, mask: Val, LENGTH: tl.constexpr) -> Val:
    """Return a tuple of the numbers at each of [N] pointers. They are read four at a time, as one instruction can."""
    values: Val = ()
    for first in tl.static_range(0, LENGTH, 4):
        four = tl.load(rows[:, None] + (first + tl.arange(0, 4))[None, :], mask[:, None], 0)
        evens, odds = tl.split(tl.reshape(four, [rows.shape[0], 2, 2]))
        a, c = tl.split(evens)
        b, d = tl.split(odds)
        values += (a, b, c, d)
    return values


@triton.jit
def store_row(rows: Ptr, values: Val, mask: Val, LENGTH: tl.constexpr) -> None:
    for first in tl.static_range(0, LENGTH, 4):
        evens = tl.join(values[first], values[first + 2])
        odds = tl.join(values[first + 1], values[first + 3])
        four = tl.reshape(tl.join(evens, odds), [rows.shape[0], 4])
        tl.store(rows[:, None] + (first + tl.arange(0, 4))[None, :], four, mask[:, None])


@triton.jit
def own_gaussians(count: Val) -> Val:
    """Return the indices of this program's Gaussians, and which of them exist."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    return index, index < count
