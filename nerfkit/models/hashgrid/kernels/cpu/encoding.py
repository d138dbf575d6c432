"""The hash encoding. The forward pass is fused with the density MLP, so table fetches overlap its products."""

import itertools
from functools import partial

import numpy as np

from nerfkit.compute.jit import Array, stage
from nerfkit.compute.vectors import NATIVE, Code, Memory, Value, Variable, emitted

from ..types import CORNERS, FEATURES, LEVELS, LOGIT_LIMIT, HashNet, Marching
from .layout import BLOCK, GEOMETRY_AT, ROW, SAVED, STRIPE_BITS, Lists, SavedSamples, Scratch
from .network import ROWS_AT_ONCE, forward

_LIMIT = np.float32(LOGIT_LIMIT)
_FETCHED_FROM = 3, 1  # the first level that each layer of the density MLP prefetches, while its product runs


def _tetrahedron(points: tuple, first: Value, lattice: tuple) -> tuple[list[Value], ...]:
    """Return four of a level's entries for a vector of points, their weights, and the skewed fractions.

    `points` are three rows, of x, y and z, and their stride. `lattice` is the level's scale and its hashing.
    """
    rows, stride = points
    scale, hashing = lattice
    x, y, z = ((rows + first).vector(stride * axis, NATIVE) * scale for axis in range(3))
    multipliers = [hashing[axis].broadcast(NATIVE) for axis in range(3)]
    skewed = [y + z, x + z, x + y]
    whole = [value.floor() for value in skewed]
    a, b, c = (value - floor for value, floor in zip(skewed, whole, strict=True))
    i, j, k = (floor.integers() * factor for floor, factor in zip(whole, multipliers, strict=True))
    base = i + j + k
    along_a, along_b, along_c = multipliers
    opposite = base + (along_a + along_b + along_c)
    upper, lower = a.at_least(b), a.at_most(b)
    high, low, middle = upper.at_least(c), lower.at_most(c), c.at_most(upper).at_least(lower)
    along_high = (c > upper).choose(along_c, (a < b).choose(along_b, along_a))
    along_low = (c > lower).choose((a < b).choose(along_a, along_b), along_c)
    entries = [each >> hashing[3] for each in (base, base + along_high, opposite - along_low, opposite)]
    return entries, [1 - high, high - middle, middle - low, low], [a, b, c]


@emitted
def _locate(code: Code, points: tuple, count: Value, lattice: tuple, offset: Value, out: tuple) -> None:
    corners, shares = out
    with code.loop(count, NATIVE) as first:
        entries, weights, _ = _tetrahedron(points, first, lattice)
        for corner in range(CORNERS):
            place = first + corner * BLOCK
            corners[place], shares[place] = entries[corner] + offset, weights[corner]


@emitted
def _fetch(code: Code, table: Memory, corners: Memory, count: Value) -> None:
    with code.loop(count) as sample:
        for corner in range(CORNERS):
            table.prefetch(corners[sample + corner * BLOCK] * FEATURES)


@emitted
def _blend_and_multiply(
    code: Code, table: Memory, weights: Memory, corners: Memory, shares: Memory, count: Value, rows: Memory
) -> None:
    """Run the density network a few rows at a time, and fetch the next few's entries during its products."""
    with code.loop(count, ROWS_AT_ONCE) as first:
        with code.loop(ROWS_AT_ONCE) as offset:
            for level in range(LEVELS):
                places = [first + offset + (level * CORNERS + corner) * BLOCK for corner in range(CORNERS)]
                one, *rest = (table.vector(corners[at] * FEATURES, FEATURES) * shares[at] for at in places)
                rows[(first + offset) * ROW + level * FEATURES] = sum(rest, one)

        def fetch(level: int, top: Value, height: int, index: Value) -> None:
            following = corners + (first + ROWS_AT_ONCE + top + level * CORNERS * BLOCK)
            row = index & height - 1
            table.prefetch(following[(index - row) * (BLOCK // height) + row] * FEATURES)

        for layer, level in enumerate(_FETCHED_FROM):
            forward(code, layer, weights, rows + first * ROW, ROWS_AT_ONCE, partial(fetch, level))


@stage
def log_densities(net: HashNet, scratch: Scratch, first: int, count: int) -> None:
    """From the points of at most BLOCK rows, fill in their features and geometry, and their logits in `thickness`."""
    points = scratch.points[0, first:], scratch.points.shape[1]
    padded = count + -count % ROWS_AT_ONCE
    # The finest levels miss the cache most, so they are prefetched first.
    for level in range(LEVELS - 1, -1, -1):
        corners, shares = scratch.corners[level], scratch.shares[level]
        lattice = net.scales[level], net.hashing[level]
        _locate(points, padded, lattice, net.hashing[level, 4], (corners, shares))
        if level:
            _fetch(net.table, corners, min(count, ROWS_AT_ONCE))
    _blend_and_multiply(net.table, net.weights, scratch.corners, scratch.shares, count, scratch.rows[first])
    for row in range(first, first + count):
        logit = scratch.rows[row, GEOMETRY_AT]  # the clamp must keep a NaN
        scratch.thickness[row] = -_LIMIT if logit < -_LIMIT else _LIMIT if logit > _LIMIT else logit


@emitted
def _pick(
    code: Code, corners: Memory, count: Value, part: Value, parts: Value, slots: Memory, places: Memory
) -> Value:
    """List the places of the corners in one part of their level, and fetch their slots. Returns their count."""
    picked = Variable(count * 0)
    with code.loop(count) as sample:
        for corner in range(CORNERS):
            # Without a branch, which could not be predicted: always write, and move on only past a hit.
            entry = corners[sample + corner * BLOCK]
            end = picked.get()
            is_foreign = ((entry >> STRIPE_BITS) - part & parts - 1) > 0
            places[end] = sample + corner * BLOCK
            slots.prefetch(is_foreign.choose(0, entry))
            picked.set(is_foreign.choose(end, end + 1))
    return picked.get()


@emitted
def _add_to_lists(
    code: Code, block: tuple, count: Value, upstream: Memory, lists: tuple, used: Value
) -> Value:
    corners, shares, places = block
    slots, entries, sums = lists
    filled = Variable(used)
    with code.loop(count) as index:
        place = places[index]
        end = filled.get()
        entry = corners[place]
        known = slots[entry]
        slot = (known < 0).choose(end, known)
        slots[entry], entries[end] = slot, entry
        filled.set(end + (known >> 63))
        gradient = upstream.vector((place & BLOCK - 1) * FEATURES, FEATURES)
        sums[slot * FEATURES] = sums.vector(slot * FEATURES, FEATURES) + gradient * shares[place]
    return filled.get()


@stage
def scatter(
    net: HashNet, index: int, parts: int, saved: SavedSamples, scratch: Scratch, lists: Lists, used: int
) -> int:
    """Add the saved samples' gradients to `lists`, which hold `used` entries, and return the new count.

    Each level has `parts` parts, a power of two, and `index` counts them through the table.
    """
    level, part = divmod(index, parts)
    corners, shares = scratch.corners[0], scratch.shares[0]
    places = scratch.corners[1]
    lattice = net.scales[level], net.hashing[level]
    for task in range(len(saved.counts)):
        end = saved.starts[task] + saved.counts[task, SAVED]
        for first in range(saved.starts[task], end, BLOCK):
            count = min(BLOCK, end - first)
            _locate((saved.points[0, first:], saved.points.shape[1]), count, lattice, 0, (corners, shares))
            picked = _pick(corners, count, part, parts, lists.slots, places)
            used = _add_to_lists((corners, shares, places), picked, saved.features[level, first], lists, used)
    return used


@emitted
def _add_point_grads(
    code: Code, points: tuple, count: Value, lattice: tuple, table: Memory, upstream: Memory, out: Memory
) -> None:
    scale = lattice[0]
    with code.loop(count, NATIVE) as first:
        entries, _, (a, b, c) = _tetrahedron(points, first, lattice)
        rows = (code.floats(list(range(NATIVE))).integers() + first) * ROW
        # The loss's gradient for each weight.
        heights = [Variable(code.floats([0] * NATIVE)) for _ in entries]
        with code.loop(FEATURES) as feature:
            gradient = (upstream + feature).gather(rows)
            for height, entry in zip(heights, entries, strict=True):
                height.set(height.get() + gradient * (table + feature).gather(entry * FEATURES))
        # The walk from corner to corner takes the skewed axes in the order of their fractions.
        steps = itertools.pairwise(heights)
        high, middle, low = ((after.get() - before.get()) * scale for before, after in steps)
        above, below = c > a.at_least(b), c > a.at_most(b)
        for_c = above.choose(high, below.choose(middle, low))
        for_upper, for_lower = above.choose(middle, high), below.choose(low, middle)
        for_a, for_b = (a < b).choose(for_lower, for_upper), (a < b).choose(for_upper, for_lower)
        for axis, grad in enumerate((for_b + for_c, for_a + for_c, for_a + for_b)):
            out[first + axis * BLOCK] = out.vector(first + axis * BLOCK, NATIVE) + grad


@stage
def add_ray_gradients(
    net: HashNet, marching: Marching, scratch: Scratch, first: int, count: int, rigid: Array
) -> None:
    """From a block's feature `gradients`, add to each ray's [6] gradient for translation and rotation."""
    points, grads = scratch.points, scratch.point_grads
    low = marching.low
    for axis in range(3):
        for sample in range(BLOCK):
            grads[axis, sample] = 0
    block = points[0, first:], points.shape[1]
    for level in range(LEVELS):
        table, upstream = net.table[net.hashing[level, 4]], scratch.gradients[0, level * FEATURES :]
        _add_point_grads(block, count, (net.scales[level], net.hashing[level]), table, upstream, grads)
    for sample in range(count):
        place = first + sample
        total = rigid[scratch.owners[first + sample]]
        x, y, z = points[0, place] + low[0], points[1, place] + low[1], points[2, place] + low[2]
        a, b, c = np.float64(grads[0, sample]), np.float64(grads[1, sample]), np.float64(grads[2, sample])
        total[3] += y * c - z * b  # the contraction commutes with rotation
        total[4] += z * a - x * c
        total[5] += x * b - y * a
        if marching.radius:
            unit = 1 / (2 * marching.radius) ** 2
            square = (x * x + y * y + z * z) * unit
            outward = 2 * (x * a + y * b + z * c) * unit / (1 + square)
            a = (1 - square) * (a - outward * x)
            b = (1 - square) * (b - outward * y)
            c = (1 - square) * (c - outward * z)
        total[0] += a
        total[1] += b
        total[2] += c
