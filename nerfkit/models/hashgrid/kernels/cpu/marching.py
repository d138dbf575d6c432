"""Stepping along rays, past empty space.

A ray is tested a span of 16 steps at a time. A coarse grid, tested 16 spans at a time, says which spans
may meet anything. It only saves work: the samples are those of the fine grid.

Step k of a ray is at (A + B u + C u^2) / (1 + e u^2), where u = u0 + k du. That is a line if C and e are 0,
and in a contracted space a circle. A row of `lines` holds A, B, C, e, u0, du and the count of steps.
"""

import math
from typing import NamedTuple

import numpy as np

from nerfkit.compute.buffers import aligned
from nerfkit.compute.jit import Array, stage
from nerfkit.compute.vectors import Code, Memory, Value, emitted, lowest_bit
from nerfkit.rays.kernels.types import DIRECTION, JITTER

from ..types import Marching
from .layout import BLOCK, Scratch
from .network import encode_view

_SPAN = 16
_MAX_STEPS = 1 << 20
_MAX_AT_ONCE = 8  # samples of one ray in a block. Those behind the place where it stops are wasted.
_F = np.float32
_A, _B, _C, _E, _U0, _DU, _STEPS = 0, 3, 6, 9, 10, 11, 12


class Bits(NamedTuple):
    """A grid of booleans in bricks of 8 x 8 x 8, each of which is one cache line."""

    words: Array  # int32
    shape: Array  # [5] int32: the last cell on each axis, and the bricks along y and z
    scale: float  # cells in a unit of length


class Grids(NamedTuple):
    fine: Bits
    coarse: Bits


def pack_grids(cells: Array, marching: Marching) -> Grids:
    # A span reaches one coarse cell each way.
    factor = math.ceil(_SPAN / 2 * marching.spacing / marching.side)
    pooled = np.zeros([math.ceil(size / factor) + 2 for size in cells.shape], bool)
    fine = _empty(cells.shape, marching.side)
    coarse = _empty([n - 2 for n in pooled.shape], marching.side * factor)
    _pack(cells, fine, factor, pooled)
    grown = pooled[:-2] | pooled[1:-1] | pooled[2:]
    grown = grown[:, :-2] | grown[:, 1:-1] | grown[:, 2:]
    _pack(grown[..., :-2] | grown[..., 1:-1] | grown[..., 2:], coarse, 1, pooled)
    return Grids(fine, coarse)


def _empty(shape: list[int] | tuple[int, ...], side: float) -> Bits:
    bricks = [math.ceil(size / 8) for size in shape]
    sizes = np.array([*(size - 1 for size in shape), *bricks[1:]], np.int32)
    return Bits(aligned((16 * math.prod(bricks),), np.int32), sizes, 1 / side)


@stage
def _pack(cells: Array, bits: Bits, factor: int, pooled: Array) -> None:
    """Set `bits`, and the cells of a grid `factor` times coarser that has a border."""
    for x in range(cells.shape[0]):
        for y in range(cells.shape[1]):
            line = cells[x, y]
            coarse = pooled[x // factor + 1, y // factor + 1]
            first = ((x >> 3) * bits.shape[3] + (y >> 3)) * bits.shape[4] * 16 + (x & 7) * 2 + (y >> 2 & 1)
            for z in range(cells.shape[2]):
                if line[z]:
                    bits.words[first + (z >> 3) * 16] |= 1 << ((y & 3) * 8 + (z & 7))
                    coarse[np.uint32(z) // np.uint32(factor) + 1] = True


@emitted
def _probe(
    code: Code, words: Memory, shape: Memory, scale: Value, line: Memory, first: Value, stride: Value
) -> Value:
    """Return a bit for each of 16 steps along `line`: whether its cell is set, or beyond the grid the nearest."""
    u = (code.floats(list(range(_SPAN))) * stride + first) * line[_DU] + line[_U0]
    factor = scale / (u * u * line[_E] + 1)
    places = (((u * line[_C + axis] + line[_B + axis]) * u + line[_A + axis]) * factor for axis in range(3))
    x, y, z = (at.integers().at_least(0).at_most(shape[n].broadcast(_SPAN)) for n, at in enumerate(places))
    brick = ((x >> 3) * shape[3] + (y >> 3)) * shape[4] + (z >> 3)
    found = words.gather(brick << 4 | (x & 7) << 1 | (y >> 2) & 1) >> ((y & 3) << 3 | z & 7)
    return ((found & 1) > 0).bits()


@stage
def _straight(
    origin: Array, direction: Array, step: float, grid: Bits, marching: Marching, line: Array
) -> float:
    """Fill in `line`, and return the ray's length in steps. `step` is a depth."""
    enter, leave = marching.near, marching.far
    for axis in range(3):
        start = origin[axis] - marching.low[axis]
        inverse = 1 / (direction[axis] if direction[axis] != 0 else 1e-20)  # avoids 0 / 0 on a face
        one, other = -start * inverse, ((grid.shape[axis] + 1) * marching.side - start) * inverse
        enter, leave = max(enter, min(one, other)), min(leave, max(one, other))
    for axis in range(3):
        line[_A + axis] = origin[axis] - marching.low[axis] + enter * direction[axis]
        line[_B + axis], line[_C + axis] = step * direction[axis], 0
    line[_E], line[_U0], line[_DU] = 0, 0, 1
    return (leave - enter) / step


@stage
def _curved(origin: Array, direction: Array, shrink: float, marching: Marching, line: Array) -> float:
    """As `_straight`, in a contracted space. `shrink` normalises `direction`. `reference` explains the terms."""
    radius = marching.radius
    closest = square = 0.0
    for axis in range(3):
        start = (origin[axis] - marching.centre[axis]) / radius
        closest = closest - start * direction[axis] * shrink
        square = square + start * start
    height = math.sqrt(1 + max(square - closest * closest, 0.0))
    bend, speed = (height - 1) / (height + 1), 4 * radius * height / (height + 1)
    for axis in range(3):
        heading = direction[axis] * shrink
        apex = 2 * (origin[axis] - marching.centre[axis] + radius * closest * heading) / (height + 1)
        line[_A + axis], line[_B + axis] = apex - marching.low[axis], speed * heading
        line[_C + axis] = -apex - bend * marching.low[axis]
    enter, leave = marching.near / (shrink * radius) - closest, marching.far / (shrink * radius) - closest
    enter = enter / (height + math.sqrt(height**2 + enter**2))
    leave = leave / (height + math.sqrt(height**2 + leave**2))
    line[_E], line[_U0], line[_DU] = bend, enter, marching.spacing / speed
    return (leave - enter) * speed / marching.spacing


@stage
def launch(rays: Array, grids: Grids, marching: Marching, scratch: Scratch) -> int:
    """Start a group of rays. Returns how many are `live`: those that cross the grid's box."""
    live = 0
    for ray in range(len(rays)):
        origin, direction = rays[ray, :DIRECTION], rays[ray, DIRECTION:JITTER]
        line = scratch.lines[ray]
        shrink = 1 / math.sqrt(direction[0] ** 2 + direction[1] ** 2 + direction[2] ** 2)
        if marching.radius:
            steps = _curved(origin, direction, shrink, marching, line)
        else:
            steps = _straight(origin, direction, marching.spacing * shrink, grids.fine, marching, line)
        steps -= rays[ray, JITTER]
        if not steps > 0:
            continue
        line[_U0] += rays[ray, JITTER] * line[_DU]
        line[_STEPS] = min(np.ceil(steps), _MAX_STEPS)
        encode_view(direction[0] * shrink, direction[1] * shrink, direction[2] * shrink, scratch.views[ray])
        cursor = scratch.cursors[ray]
        cursor[0], cursor[1], cursor[2], cursor[3] = -_SPAN * _SPAN, 0, 0, 0
        scratch.transmittance[ray], scratch.faint[ray] = 1, rays[ray, JITTER + 1]
        scratch.stops[ray] = marching.min_transmittance
        scratch.live[live] = ray
        live += 1
    return live


@stage
def _lowest(count: int) -> int:
    return (1 << min(count, _SPAN)) - 1


@stage
def advance(grids: Grids, scratch: Scratch, live: int, first: int) -> tuple[int, int]:
    """Put the next few samples of each live ray in `points` and `owners`, from `first` on.

    Returns the count of rays that may have more, and of samples, which is at most BLOCK.
    """
    fine, coarse = grids.fine, grids.coarse
    points = scratch.points
    going = 0
    for index in range(live):
        ray = scratch.live[index]
        scratch.live[going] = ray
        going += scratch.transmittance[ray] > scratch.stops[ray]
    each = min(BLOCK // max(going, 1), _MAX_AT_ONCE)
    end = first
    live = 0
    for index in range(going):
        ray = scratch.live[index]
        line, cursor = scratch.lines[ray], scratch.cursors[ray]
        # The first step of the current 16 spans, and a bit for each that is left; likewise for the current 16 steps.
        stretch, spans = np.int64(cursor[0]), np.int64(cursor[1])
        span, steps = np.int64(cursor[2]), np.int64(cursor[3])
        total = np.int64(line[_STEPS])
        full = end + each
        while end < full:
            if steps:
                scratch.steps[end] = span + lowest_bit(steps)
                u = line[_U0] + scratch.steps[end] * line[_DU]
                factor = _F(1) / (_F(1) + u * u * line[_E])
                steps &= steps - 1
                for axis in range(3):
                    numerator = (u * line[_C + axis] + line[_B + axis]) * u + line[_A + axis]
                    points[axis, end] = numerator * factor
                scratch.owners[end] = ray
                end += 1
            elif spans:
                span = stretch + _SPAN * lowest_bit(spans)
                spans &= spans - 1
                steps = _probe(fine.words, fine.shape, fine.scale, line, _F(span), 1.0)
                steps &= _lowest(total - span)
            elif stretch + _SPAN * _SPAN < total:
                stretch += _SPAN * _SPAN
                middle = stretch + (_SPAN - 1) / 2
                spans = _probe(coarse.words, coarse.shape, coarse.scale, line, middle, _F(_SPAN))
                spans &= _lowest((total - stretch + _SPAN - 1) >> 4)
            else:
                break
        cursor[0], cursor[1], cursor[2], cursor[3] = stretch, spans, span, steps
        scratch.live[live] = ray
        live += end == full
    return live, end - first
