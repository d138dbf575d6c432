"""The hash encoding. The forward pass is fused with the density MLP, so table fetches overlap its products."""

import itertools
from typing import Any

from nerfkit.compute.vectors import (
    NATIVE,
    Code,
    Memory,
    Packet,
    Value,
    Variable,
    columns_of,
    emitted,
    transposed,
)

from ..types import CORNERS, FEATURES, LEVELS, LOGIT_LIMIT
from . import network
from .layout import ENCODING, GEOMETRY_AT, POINT, pool_packet

_LOOKUPS = LEVELS * CORNERS * NATIVE  # of a packet
_CACHED = CORNERS * NATIVE  # those of the coarsest level, which are not prefetched


def tetrahedron(net: Any, level: Value, points: list[Value]) -> tuple[list[Value], ...]:
    """Return four of a level's entries for a vector of points, their weights, and the skewed fractions."""
    scale, hashing = net.scales[level], net.hashing + level * 5
    x, y, z = (each * scale for each in points)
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


def _located(scratch: Any, first: Value) -> tuple[Memory, Memory]:
    """Return the corners and the shares of the pool's packet from column `first`."""
    start = (first & NATIVE) * (_LOOKUPS // NATIVE)
    return scratch.corners + start, scratch.shares + start


def _locate(code: Code, net: Any, scratch: Any, first: Value) -> None:
    points = pool_packet(scratch, first).rows(POINT)
    corners, shares = map(Packet, _located(scratch, first))
    with code.loop(LEVELS) as level:
        entries, weights, _ = tetrahedron(net, level, points)
        start = net.hashing[level * 5 + 4]
        (corners + level * CORNERS).set_rows(0, (entry + start for entry in entries))
        (shares + level * CORNERS).set_rows(0, weights)


def log_densities(code: Code, field: Any, scratch: Any, first: Value, end: Value) -> Value:
    """Emit the logarithms of density for the pool's packet from column `first`, of those from 0 to `end` in turn.

    Its features stay in `blended`, and its geometry in the first packet of `activations`.
    """
    net = field.net
    table = net.table
    with code.when(first < 1):
        _locate(code, net, scratch, first)
        with code.loop(_LOOKUPS - _CACHED) as lookup:
            table.prefetch(scratch.corners[lookup + _CACHED] * FEATURES)
    corners, shares = _located(scratch, first)
    blended = scratch.blended
    with code.loop(NATIVE) as lane:
        for level in range(LEVELS):
            places = [lane + (level * CORNERS + corner) * NATIVE for corner in range(CORNERS)]
            one, *rest = (table.vector(corners[at] * FEATURES, FEATURES) * shares[at] for at in places)
            blended[(lane + level * NATIVE) * FEATURES] = sum(rest, one)
    has_next = first + NATIVE < end
    with code.when(has_next):
        _locate(code, net, scratch, first + NATIVE)
    following = _located(scratch, has_next.choose(first + NATIVE, first))[0]
    steps = network.fetching_steps(field.matrices)
    each = -(-(_LOOKUPS - _CACHED) // steps)

    def fetch(step: Value) -> None:
        places = following + (_LOOKUPS - 1 - (step * each).at_most(_LOOKUPS - each))  # the finest level first
        for lookup in range(each):
            table.prefetch(places[-lookup] * FEATURES)

    rows = Packet(scratch.activations)
    load_features(code, blended, NATIVE, rows)
    network.density(code, field.matrices, scratch, rows, fetch)
    return rows[GEOMETRY_AT].at_least(-LOGIT_LIMIT).at_most(LOGIT_LIMIT)


def load_features(code: Code, features: Memory, capacity: Value | int, rows: Packet) -> None:
    """Emit a copy of a packet's features from [LEVELS, capacity, FEATURES] to its rows."""
    with code.loop(LEVELS) as level:
        columns = columns_of(features + level * capacity * FEATURES, FEATURES)
        (rows + level * FEATURES).set_rows(ENCODING, columns)


def store_features(code: Code, rows: Packet, features: Memory, capacity: Value) -> None:
    """Emit the opposite of `load_features`."""
    with code.loop(LEVELS) as level:
        columns = (rows + level * FEATURES).rows(ENCODING, FEATURES)
        Packet(features + level * capacity * FEATURES).set_rows(0, transposed(columns))


@emitted
def find_logits(code: Code, field: Any, scratch: Any, points: Memory, count: Value, out: Memory) -> None:
    """Write the logarithms of density for at most POOL [count, 3] points. `out` is padded to whole packets."""
    with code.loop(count) as index:
        column = pool_packet(scratch, index)
        for axis in range(3):
            (column + (POINT + axis)).memory[0] = points[index * 3 + axis]
    with code.loop(count, NATIVE) as first:
        out[first] = log_densities(code, field, scratch, first, count)


def point_gradients(code: Code, net: Any, points: list[Value], gradients: Packet) -> list[Value]:
    """Emit the gradient for a packet's points, from that for its ENCODING."""
    totals = [Variable(code.floats([0] * NATIVE)) for _ in points]
    with code.loop(LEVELS) as level:
        entries, _, (a, b, c) = tetrahedron(net, level, points)
        table = net.table + net.hashing[level * 5 + 4] * FEATURES
        # The loss's gradient for each weight.
        heights = [Variable(code.floats([0] * NATIVE)) for _ in entries]
        with code.loop(FEATURES) as feature:
            gradient = gradients[level * FEATURES + feature + ENCODING]
            for height, entry in zip(heights, entries, strict=True):
                height.set(height.get() + gradient * (table + feature).gather(entry * FEATURES))
        # The walk from corner to corner takes the skewed axes in the order of their fractions.
        steps = itertools.pairwise(heights)
        high, middle, low = ((after.get() - before.get()) * net.scales[level] for before, after in steps)
        above, below = c > a.at_least(b), c > a.at_most(b)
        for_c = above.choose(high, below.choose(middle, low))
        for_upper, for_lower = above.choose(middle, high), below.choose(low, middle)
        for_a, for_b = (a < b).choose(for_lower, for_upper), (a < b).choose(for_upper, for_lower)
        for total, gradient in zip(totals, (for_b + for_c, for_a + for_c, for_a + for_b), strict=True):
            total.set(total.get() + gradient)
    return [total.get() for total in totals]
