"""The register tiles of the network's matrix products.

A tile is ROWS neighbouring samples of one ray. Neighbours activate mostly the same ReLUs, about a quarter of them,
so a tile's activations are stored sparse, as a list of the units that are not zero in every row. The products walk
that list and skip the rest, which is exact.

An entry of a list is SLOTS numbers: the unit's ROWS values, and at the end its index as an int32. Lists and weights
are float32 arrays, or int32 arrays that hold bfloat16 in pairs. Sums are always float32.
"""

import math

import numpy as np

from nerfkit.compute.buffers import aligned
from nerfkit.compute.jit import Array, stage
from nerfkit.compute.vectors import FLOAT, I16, I32, NATIVE, Code, Memory, Value, Variable, emitted
from nerfkit.host.threads import on_every_thread, thread_count

ROWS, SLOTS = 6, 8
PANEL = 64 if NATIVE == 16 else 16
"""The outputs that a product finds at once. ROWS times as many fill three quarters of the registers."""

_PARTS = range(0, PANEL, NATIVE)
_UNITS, _REPEATS = 64, 80_000
# x86 interleaves two vectors of bfloat16 within each 16 bytes: the first four of each, or the last four.
_FIRST_FOURS = [start + lane for start in range(0, 2 * NATIVE, 8) for lane in range(4)]
_INTERLEAVED = [[half + lane + side for lane in _FIRST_FOURS for side in (0, 2 * NATIVE)] for half in (0, 4)]
_IN_ORDER = np.argsort([order[::2] for order in _INTERLEAVED], axis=None).reshape(2, NATIVE).tolist()


def _packing(memory: Memory) -> int:
    """Return the numbers in one element of a list or of the weights."""
    return 1 if memory.element == FLOAT else 2


def _entry(entries: Memory, index: Value | int) -> Memory:
    return entries + index * (SLOTS // _packing(entries))


def _unit(entry: Memory) -> Value:
    return entry.viewed(I32)[SLOTS // _packing(entry) - 1]


def _store(entry: Memory, values: Value, unit: Value) -> None:
    words = values.viewed(I32) if _packing(entry) == 1 else values.to_bfloat16()
    entry[0] = words.with_lane(words.lanes - 1, unit)


def _column(code: Code, dense: Memory, stride: Value) -> Value:
    values = code.floats([0] * SLOTS)
    for row in range(ROWS):
        values = values.with_lane(row, dense[stride * row])
    return values


@emitted
def used_units(code: Code, dense: Memory, stride: Value, first: Value) -> Value:
    """Return a bit for each of PANEL columns of a [ROWS, stride] matrix: whether it is not all zero."""
    merged = dense.viewed(I32).vector(first, PANEL)
    for row in range(1, ROWS):
        merged = merged | dense.viewed(I32).vector(stride * row + first, PANEL)
    return ((merged < 0) | (merged > 0)).bits()


@emitted
def set_entry(
    code: Code, entries: Memory, index: Value, dense: Memory, stride: Value, column: Value, unit: Value
) -> None:
    """Copy a column of a [ROWS, stride] matrix to a list."""
    _store(_entry(entries, index), _column(code, dense + column, stride), unit)


@emitted
def set_bias_entry(code: Code, entries: Memory, index: Value, unit: Value) -> None:
    """Give a list a unit that is 1 in every row, whose weights are the bias."""
    _store(_entry(entries, index), code.floats([1] * SLOTS), unit)


@emitted
def relu_backward(
    code: Code,
    entries: Memory,
    count: Value,
    dense: Memory,
    stride: Value,
    columns: Memory,
    gradients: Memory,
) -> None:
    """List these `columns` of `dense` for the units of `entries`, with zeros where their values are not positive."""
    with code.loop(count) as index:
        entry = _entry(entries, index)
        stored = entry.vector(0, SLOTS // _packing(entry))
        unit = _unit(entry)
        is_on = (stored if stored.is_float else stored.from_bfloat16()) > 0
        _store(_entry(gradients, index), is_on.choose(_column(code, dense + columns[unit], stride), 0), unit)


@emitted
def multiply(
    code: Code,
    entries: Memory,
    count: Value,
    panels: Memory,
    strides: tuple,
    width: Value,
    floor: Value,
    dense: Memory,
    stride: Value,
    pairs: Memory,
) -> None:
    """Write a list's product with a matrix of `width` columns to [ROWS, stride] `dense`, clamped below to `floor`.

    `strides` are the numbers from one of the matrix's rows to the next, and from one panel to the next. `pairs` is
    scratch memory for a list.
    """
    packing = _packing(entries)
    down, across = (each >> packing - 1 for each in strides)
    steps, terms = (count, entries) if packing == 1 else (_pair_up(code, entries, count, pairs), pairs)
    with code.loop(width, PANEL) as left:
        panel = panels + left // PANEL * across
        totals = [[Variable(code.floats([0] * NATIVE)) for _ in _PARTS] for _ in range(ROWS)]
        with code.loop(steps) as step:
            term = terms + step * SLOTS
            factors = _weights(panel, down, term)
            for row, parts in enumerate(totals):
                code.keep_order()
                value = term[row].broadcast(NATIVE)
                for total, factor in zip(parts, factors, strict=True):
                    total.set(total.get().plus_product(factor, value))
        for row, parts in enumerate(totals):
            sums = [total.get() for total in parts]
            if packing == 2:
                halves = zip(sums[::2], sums[1::2], strict=True)
                sums = [a.shuffled(order, b) for a, b in halves for order in _IN_ORDER]
            for part, vector in zip(_PARTS, sums, strict=True):
                dense[stride * row + left + part] = vector.at_least(floor)


def _pair_up(code: Code, entries: Memory, count: Value, pairs: Memory) -> Value:
    """Interleave a bfloat16 list's entries two by two, each pair followed by its two indices. Returns their count."""
    order = [row + SLOTS * which for row in range(ROWS) for which in (0, 1)] + [6, 7, 14, 15]
    with code.loop(count, 2) as index:
        one, other = (_entry(entries, index + which).vector(0, SLOTS // 2) for which in (0, 1))
        other = (index + 1 < count).choose(other, 0)
        pairs[index * (SLOTS // 2)] = one.viewed(I16).shuffled(order, other.viewed(I16))
    return count + 1 >> 1


def _weights(panel: Memory, down: Value, term: Memory) -> list[Value]:
    """Return the weights of an entry, or those of a pair of entries interleaved."""
    if _packing(panel) == 1:
        return [panel.vector(_unit(term) * down + part, NATIVE) for part in _PARTS]
    rows = [panel + term[ROWS + which] * down for which in (0, 1)]
    found = []
    for part in range(0, PANEL // 2, NATIVE):
        one, other = (row.vector(part, NATIVE).viewed(I16) for row in rows)
        found += [one.shuffled(order, other).viewed(I32) for order in _INTERLEAVED]
    return found


@emitted
def mark_units(code: Code, entries: Memory, count: Value, marks: Memory) -> None:
    with code.loop(count) as index:
        marks[_unit(_entry(entries, index))] = count


@emitted
def compact(
    code: Code,
    matrix: Memory,
    height: Value,
    width: Value,
    marks: tuple,
    columns: Memory,
    order: Memory,
    out: Memory,
    stride: Value,
) -> Value:
    """Copy the marked columns of a matrix's marked rows to the front of the same rows of `out`, and return their count.

    `marks` are for the rows and for the columns, and are cleared. `columns` receives each one's new place, and `order`
    is scratch memory.
    """
    rows, wanted = marks
    lanes = NATIVE * _packing(matrix)
    source, target = (each if lanes == NATIVE else each.viewed(I16) for each in (matrix, out))
    count = Variable(width * 0)
    with code.loop(width, lanes) as left:
        start = count.get()
        with code.loop(lanes) as lane:
            order[left + count.get() - start] = lane
            columns[left + lane] = count.get()
            count.set((wanted[left + lane] > 0).choose(count.get() + 1, count.get()))
            wanted[left + lane] = lane * 0
        columns[width + left // lanes] = start
    used = Variable(width * 0)
    rows[0] = height  # a pair of entries is padded with this row, times 0
    with code.loop(height) as row:
        order[width + used.get()] = row
        used.set((rows[row] > 0).choose(used.get() + 1, used.get()))
        rows[row] = row * 0
    with code.loop(width, lanes) as left:
        chosen, place = order.vector(left, lanes), target + columns[width + left // lanes]
        with code.loop(used.get()) as index:
            row = order[width + index]
            place[row * stride] = source.vector(row * width + left, lanes).permuted(chosen & lanes - 1)
    return count.get()


@emitted
def expand(
    code: Code, entries: Memory, count: Value, first: Value, width: Value, dense: Memory, stride: Value
) -> None:
    """Write a list as `width` columns, from unit `first` on, of a matrix of its type. In bfloat16, a row holds two."""
    rows = range(ROWS // _packing(entries))
    with code.loop(width, NATIVE) as left:
        for row in rows:
            dense[stride * row + left] = code.floats([0] * NATIVE)
    with code.loop(count) as index:
        entry = _entry(entries, index)
        column = dense + (_unit(entry) - first)
        for row in rows:
            column[stride * row] = entry[row]


@emitted
def add_weight_gradient(
    code: Code, entries: Memory, count: Value, upstream: Memory, stride: Value, panel: Memory, gap: Value
) -> None:
    """Add `x.T @ dy` to a float32 panel, where x is a list and dy is PANEL columns of what `expand` writes.

    The panel has `gap` other numbers after every PANEL rows.
    """
    rows = range(ROWS // _packing(entries))
    gradients = [[upstream.vector(stride * row + part, NATIVE) for part in _PARTS] for row in rows]
    with code.loop(count) as index:
        entry = _entry(entries, index)
        target = panel + (_unit(entry) * PANEL + _unit(entry) // PANEL * gap)
        totals = [target.vector(part, NATIVE) for part in _PARTS]
        for row, parts in enumerate(gradients):
            code.keep_order()
            value = entry[row].broadcast(NATIVE)
            totals = [total.plus_product(part, value) for total, part in zip(totals, parts, strict=True)]
        for part, total in zip(_PARTS, totals, strict=True):
            target[part] = total


@emitted
def fetch(code: Code, memory: Memory, start: Value, count: Value) -> None:
    """Start moving `count` elements into the second-level cache."""
    with code.loop(count, 16) as offset:
        memory.prefetch(start + offset)


def tile_product() -> int:
    """Keep every thread multiplying float32 for a moment, and return the count of operations."""

    def share(thread: int) -> None:
        entries, panel, dense = (aligned((rows * PANEL,), np.float32) for rows in (_UNITS, _UNITS, ROWS))
        entries.view(np.int32)[SLOTS - 1 :: SLOTS][:_UNITS] = range(_UNITS)
        _repeat(entries, panel, dense)

    return len(on_every_thread(share, thread_count())) * _REPEATS * 2 * ROWS * _UNITS * PANEL


@stage
def _repeat(entries: Array, panel: Array, dense: Array) -> None:
    for _ in range(_REPEATS):
        multiply(entries, _UNITS, panel, (PANEL, 0), PANEL, -math.inf, dense, PANEL, entries)
