"""Blending a tile's Gaussians front to back, and the backward pass of that, which goes front to back too.

The unit of work is a pair of a Gaussian and a block of pixels that it reaches. One loop finds some Gaussians'
blocks, the next lists their pairs, a third blends those, and the backward pass reads their alphas again.
In one loop, the chain from a pixel's place to its colour would be too long for a CPU to overlap many.

The backward pass keeps two numbers for a pixel: its transmittance, and what is still to come of its colour, dotted
with its gradient.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from nerfkit.compute.jit import stage
from nerfkit.compute.vectors import NATIVE, Code, Memory, Value, Variable, emitted, lane_sums

from ..types import MAX_ALPHA, MIN_ALPHA, ROW
from . import layout as at
from .binning import sort_by_depth
from .layout import BATCH, BLOCK, BLOCK_SIDE, PLANE, TILE, TILE_BLOCKS, TILE_SIDE, TiledView, TileScratch

_AHEAD = 8  # entries, whose rows are prefetched
_PLACE = 0xFFFFFFFF
_LAST = TILE_BLOCKS - 1
_U = np.uint64  # an index of this type needs no check for being negative


@stage
def blend_tile(
    frame: TiledView, tile: int, has_depth: bool, for_backward: bool, scratch: TileScratch
) -> tuple[int, int]:
    """Fill the tile's planes. Returns the counts of its `hits` and of their pairs, or -1 if those do not fit."""
    pixels, projected, hits = scratch.pixels, frame.projected, scratch.hits
    entries = frame.entries[frame.starts[tile] : frame.starts[tile + 1]]
    keys = scratch.keys[sort_by_depth(entries, scratch)][: len(entries)]
    corner = tile % frame.across * TILE_SIDE, tile // frame.across * TILE_SIDE
    pairs = scratch.alphas, scratch.pairs
    _clear(pixels, frame.width - corner[0], frame.height - corner[1], True)
    unfinished = -1
    count = stop = total = 0
    for first in range(0, len(keys), BATCH):
        start = stop = stop if for_backward else 0
        if start + BATCH * TILE_BLOCKS**2 > len(scratch.pairs):
            return -1, -1
        batch = keys[first : first + BATCH]
        for key in keys[first + BATCH : first + 2 * BATCH]:
            _prefetch(projected, entries[_U(key & _PLACE), 1])
        for place in range(_U(len(batch))):
            scratch.blocks[place] = _blocks_of(projected, entries[_U(batch[place] & _PLACE), 1], corner)
        for place in range(_U(len(batch))):
            blocks = scratch.blocks[place] & unfinished
            if blocks:
                entry = batch[place] & _PLACE
                stop = _add_pairs(projected, entries[_U(entry), 1], corner, blocks, pixels, pairs, stop)
                hits[_U(count), 0] = entry
                hits[_U(count), 1] = stop
                count += 1
        total += stop - start
        if has_depth:
            _blend_with_depth(projected, pairs, start, stop, frame.min_transmittance, pixels)
        else:
            _blend_colour(projected, pairs, start, stop, frame.min_transmittance, pixels)
        unfinished = _clear_blocks(pixels, frame.min_transmittance)
        if not unfinished:
            break
    return count, total


@stage
def blend_tile_backward(
    frame: TiledView, tile: int, count: int, has_depth: bool, scratch: TileScratch
) -> None:
    """Write the sums of the tile's `count` hits, from the gradients in its planes."""
    pixels, projected, hits = scratch.pixels, frame.projected, scratch.hits
    entries = frame.entries[frame.starts[tile] : frame.starts[tile + 1]]
    corner = tile % frame.across * TILE_SIDE, tile // frame.across * TILE_SIDE
    pairs = scratch.alphas, scratch.pairs
    _clear(pixels, frame.width - corner[0], frame.height - corner[1], False)
    start = 0
    for place in range(count):
        _prefetch(frame.sums, entries[_U(hits[_U(min(place + _AHEAD, count - 1)), 0]), 2])
        entry, stop = _U(hits[_U(place), 0]), hits[_U(place), 1]
        index, slot = entries[entry, 1], entries[entry, 2]
        frame.has_sums[_U(slot)] = True
        if has_depth:
            _backward_with_depth(projected, index, corner, pairs, start, stop, pixels, frame.sums, slot)
        else:
            _backward_colour(projected, index, corner, pairs, start, stop, pixels, frame.sums, slot)
        start = stop


def _offsets(row: Memory, corner: Any, lanes: int) -> Callable[[Memory, Value], tuple[Value, Value]]:
    """Return a function for x and y from a Gaussian's centre to a block's pixels."""
    x, y = (row[at.X + axis].broadcast(lanes) - corner[axis].broadcast(lanes).floats() for axis in range(2))

    def offsets(pixels: Memory, block: Value) -> tuple[Value, Value]:
        columns, rows = pixels + at.COLUMNS, pixels + at.ROWS
        return columns.vector((block & _LAST) * BLOCK, lanes) - x, rows.vector(
            (block >> 3) * BLOCK, lanes
        ) - y

    return offsets


@emitted
def _add_pairs(
    code: Code,
    projected: Memory,
    index: Value,
    corner: Any,
    blocks: Value,
    pixels: Memory,
    pairs: tuple[Memory, Memory],
    first: Value,
) -> Value:
    """Add a Gaussian's pairs with these blocks, each with log2 of its alpha. Returns where they end."""
    row = projected + index * ROW
    offsets = _offsets(row, corner, BLOCK)
    xx, xy, yy, log_opacity = (
        row[column].broadcast(BLOCK) for column in (at.XX, at.XY, at.YY, at.LOG_OPACITY)
    )
    stop = Variable(first)
    with code.each_bit(blocks) as block:
        x, y = offsets(pixels, block)
        power = (xx * x + xy * y) * x + (yy * y * y + log_opacity)
        pair = stop.get()
        pairs[0][pair * BLOCK] = power
        pairs[1][pair] = index << 6 | block
        stop.set(pair + 1)
    return stop.get()


def _blender(has_depth: bool) -> Callable[..., None]:
    def blend(
        code: Code, projected: Memory, pairs: Any, start: Value, stop: Value, limit: Value, pixels: Memory
    ) -> None:
        """Blend some pairs, and replace their logarithms with alpha."""
        alphas, owners = pairs[0] + start * BLOCK, pairs[1] + start
        with code.loop(stop - start) as pair:
            owner = owners[pair]
            row, here = projected + (owner >> 6) * ROW, pixels + (owner & 63) * BLOCK
            power, transmittance = alphas.vector(pair * BLOCK, BLOCK), here.vector(at.TRANSMITTANCE, BLOCK)
            is_used = (power > math.log2(MIN_ALPHA)) & (transmittance > limit)
            alpha = power.quick_exp2()
            alpha = is_used.choose((alpha < MAX_ALPHA).choose(alpha, MAX_ALPHA), 0)
            weight = alpha * transmittance
            alphas[pair * BLOCK] = alpha
            here[at.TRANSMITTANCE] = transmittance - weight
            for channel in range(4 if has_depth else 3):
                plane = at.COLOUR + channel * PLANE
                here[plane] = weight * row[at.RED + channel] + here.vector(plane, BLOCK)
            if has_depth:
                is_in_front = is_used & (transmittance > 0.5)
                here[at.MEDIAN] = is_in_front.choose(row[at.DEPTH], here.vector(at.MEDIAN, BLOCK))

    return emitted(blend)


def _backward_blender(has_depth: bool) -> Callable[..., None]:
    """Without depth it is for the fused step, whose opacities are never so high as to be clamped."""

    def backward(
        code: Code,
        projected: Memory,
        index: Value,
        corner: Any,
        pairs: Any,
        start: Value,
        stop: Value,
        pixels: Memory,
        sums: Memory,
        slot: Value,
    ) -> None:
        row = projected + index * ROW
        offsets = _offsets(row, corner, NATIVE)
        features = [row[at.RED + channel].broadcast(NATIVE) for channel in range(4 if has_depth else 3)]
        totals = [Variable(code.floats([0] * NATIVE)) for _ in range(at.SUM_DEPTH + has_depth)]
        alphas, owners = pairs[0] + start * BLOCK, pairs[1] + start
        with code.loop(stop - start) as pair:
            block = owners[pair] & 63
            for lane in range(0, BLOCK, NATIVE):
                here = pixels + (block * BLOCK + lane)
                alpha = alphas.vector(pair * BLOCK + lane, NATIVE)
                odds = alpha / (1 - alpha)
                if has_depth:
                    odds = (alpha < MAX_ALPHA).choose(odds, 0)
                upstream = [
                    here.vector(at.COLOUR + channel * PLANE, NATIVE) for channel in range(len(features))
                ]
                own = upstream[0] * features[0]
                for gradient, feature in zip(upstream[1:], features[1:], strict=True):
                    own = gradient * feature + own
                transmittance, to_come = (
                    here.vector(plane, NATIVE) for plane in (at.TRANSMITTANCE, at.TO_COME)
                )
                weight = alpha * transmittance
                here[at.TO_COME] = to_come - weight * own
                here[at.TRANSMITTANCE] = transmittance - weight
                # The gradient for the logarithm of alpha. `to_come` still has this Gaussian's own share.
                d = (transmittance * own - to_come) * odds
                x, y = offsets(pixels + lane, block)
                dx, dy = d * x, d * y
                terms = [d, dx, dy, dx * x, dx * y, dy * y, *(weight * gradient for gradient in upstream[:3])]
                terms += [
                    weight,
                    weight * here.vector(at.PIXEL_ERROR, NATIVE),
                    *(weight * g for g in upstream[3:]),
                ]
                for total, term in zip(totals, terms, strict=True):
                    total.set(term + total.get())
        values = [total.get() for total in totals]
        values += [code.floats([0] * NATIVE)] * (at.SUM_DEPTH + 1 - len(values))
        for first in range(0, len(values), NATIVE):
            sums[slot * ROW + first] = lane_sums(values[first : first + NATIVE])

    return emitted(backward)


_blend_colour, _blend_with_depth = _blender(False), _blender(True)
_backward_colour, _backward_with_depth = _backward_blender(False), _backward_blender(True)


def _any(lanes: Value) -> Value:
    """Return 1 if any of up to 16 lanes is set, and otherwise 0."""
    return lanes.bits() + 0xFFFF >> 16


@emitted
def _blocks_of(code: Code, projected: Memory, index: Value, corner: Any) -> Value:
    """Return the bits of the tile's blocks that a Gaussian's ellipse reaches.

    Half the lanes find its right edge in each row of blocks, and half find the left one, mirrored.
    """
    row = projected + index * ROW
    lanes = 2 * TILE_BLOCKS
    sides = code.floats([1] * TILE_BLOCKS + [-1] * TILE_BLOCKS)
    x, y = (row[at.X + axis].broadcast(lanes) - corner[axis].broadcast(lanes).floats() for axis in range(2))
    tops = code.floats([BLOCK_SIDE * (lane % TILE_BLOCKS) + 0.5 for lane in range(lanes)]) - y
    height = (sides * row[at.TIP]).at_least(tops).at_most(tops + (BLOCK_SIDE - 1))
    square = row[at.WIDTH] - height * height * row[at.TAPER]
    edges = (height * row[at.SLANT] + x + sides * square.at_least(0).sqrt()) * (1 / BLOCK_SIDE)
    # The counts of blocks that start before the right edge, and that end before the left one.
    counts = edges + code.floats([1 - 0.5 / BLOCK_SIDE] * TILE_BLOCKS + [0.5 / BLOCK_SIDE] * TILE_BLOCKS)
    counts = ((square > 0) & (counts > 0)).choose(counts, 0).at_most(TILE_BLOCKS).integers()
    masks = ((counts & 0) + 1 << counts) - 1
    right, left = (masks.shuffled(range(first, first + TILE_BLOCKS)) for first in (0, TILE_BLOCKS))
    return (right & (-1 - left)).low_bytes()


@emitted
def _clear_blocks(code: Code, pixels: Memory, limit: Value) -> Value:
    """Return the bits of the blocks that some light still passes through."""
    is_clear = (pixels.vector(at.TRANSMITTANCE + first, BLOCK) > limit for first in range(0, TILE, BLOCK))
    return functools.reduce(operator.or_, (_any(lanes) << block for block, lanes in enumerate(is_clear)))


@emitted
def _clear(code: Code, pixels: Memory, width: Value, height: Value, sums_too: Value) -> None:
    """Let all the light through to the pixels within this size, and none to others."""
    with code.loop(TILE_BLOCKS**2) as block:
        x = pixels.vector((block & _LAST) * BLOCK + at.COLUMNS, BLOCK)
        y = pixels.vector((block >> 3) * BLOCK + at.ROWS, BLOCK)
        is_inside = (x < width.broadcast(BLOCK).floats()) & (y < height.broadcast(BLOCK).floats())
        pixels[block * BLOCK + at.TRANSMITTANCE] = is_inside.choose(code.floats([1] * BLOCK), 0)
        with code.when(sums_too > 0):
            for plane in range(at.COLOUR, at.TO_COME, PLANE):
                pixels[block * BLOCK + plane] = code.floats([0] * BLOCK)


@emitted
def _prefetch(code: Code, rows: Memory, index: Value) -> None:
    rows.prefetch(index * ROW)
