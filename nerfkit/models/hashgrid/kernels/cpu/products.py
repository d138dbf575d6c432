"""A small matrix product in registers, of float32 or of pairs of int16."""

from collections.abc import Callable
from typing import Any, NamedTuple

from nerfkit.compute.vectors import I32, NATIVE, Code, Memory, Value, Variable

_TILE = 16 if NATIVE == 16 else 8  # sums in registers


class Matrix(NamedTuple):
    memory: Memory
    down: int  # elements from one row to the next
    across: int = 1

    @property
    def transposed(self) -> "Matrix":
        return Matrix(self.memory, self.across, self.down)


def tile_steps(rows: int, inner: int) -> int:
    """Return how often `multiply` runs its innermost loop, for one vector of columns."""
    return rows // min(rows, _TILE) * inner


def multiply(
    code: Code,
    a: Matrix,
    b: Matrix,
    sizes: tuple[int, int, int],
    finish: Callable[[Value, Any, list[Value]], None],
    meanwhile: Callable[[Value], None] | None = None,
    start: int = 0,
    tile: int = _TILE,
) -> None:
    """Call `finish(first row, column, vectors)` for each tile of `start + a @ b`, with a vector for each of its rows.

    `sizes` are the rows, the inner length and the columns. The rows of `b` must be contiguous. If the elements are
    int32, each is a pair of int16 along the inner axis. `meanwhile(step)` is emitted in the innermost loop. A smaller
    `tile` is slower, and quicker to compile.
    """
    rows, inner, columns = sizes
    lanes, height = min(NATIVE, columns), min(rows, tile)
    has_pairs = a.memory.element == I32
    first = code.lanes(lanes) * 0 + start if has_pairs else code.floats([start] * lanes)
    with code.loop(rows // height) as strip, code.loop(columns, lanes) as left:
        top = strip * height
        totals = [Variable(first) for _ in range(height)]
        with code.loop(inner) as index:
            if meanwhile:
                meanwhile(strip * inner + index)
            factor = b.memory.vector(index * b.down + left, lanes)
            scalars = a.memory + (top * a.down + index * a.across)
            for row, total in enumerate(totals):
                add = total.get().plus_dot if has_pairs else total.get().plus_product
                total.set(add(factor, scalars[row * a.down]))
        finish(top, left, [total.get() for total in totals])
