"""Small matrix products whose sizes are known when they are compiled."""

from collections.abc import Callable
from typing import Any, NamedTuple

from nerfkit.kernels.cpu.vectors import NATIVE, Code, Memory, Value, Variable

# Registers across one row of a tile, and in the whole tile. AVX2 has 16 in all, and the others 32.
_ACROSS, _TILE = (2, 8) if NATIVE == 8 else (4, 16)
ROWS_AT_ONCE = 8
"""A product may run on to the next multiple of this many rows."""


class Matrix(NamedTuple):
    memory: Memory
    down: int  # floats from one row to the next
    across: int = 1

    @property
    def transposed(self) -> "Matrix":
        return Matrix(self.memory, self.across, self.down)


def multiply(
    code: Code,
    a: Matrix,
    b: Matrix,
    rows: Any,
    inner: Any,
    columns: int,
    finish: Callable[[Value, Any, Value], None],
) -> None:
    """Call `finish(row, column, vector)` for each piece of `a @ b`. The rows of `b` must be contiguous."""
    lanes = min(NATIVE, columns)
    across = max(count for count in range(1, _ACROSS + 1) if columns % (count * lanes) == 0)
    height = ROWS_AT_ONCE if across * ROWS_AT_ONCE <= _TILE else ROWS_AT_ONCE // 2
    if isinstance(rows, int):
        height = min(height, rows)
    with code.loop(columns, across * lanes) as left, code.loop(rows, height) as top:
        totals = [[Variable(code.floats([0] * lanes)) for _ in range(across)] for _ in range(height)]
        with code.loop(inner) as index:
            factors = [b.memory.vector(index * b.down + left + part * lanes, lanes) for part in range(across)]
            column = a.memory + (top * a.down + index * a.across)
            for row, parts in enumerate(totals):
                scalar = column[row * a.down]
                for total, factor in zip(parts, factors, strict=True):
                    total.set(factor * scalar + total.get())
        for row, parts in enumerate(totals):
            for part, total in enumerate(parts):
                finish(top + row, left + part * lanes, total.get())
