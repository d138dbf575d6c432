"""Tracing training rays, with unbiased estimates of their pixels and derivatives. `reference` has the method.

The samples of a group's rays are interleaved, and each ray's are in order from near to far.
"""

import numpy as np

from nerfkit.compute.jit import Array, stage
from nerfkit.compute.vectors import NATIVE, Code, Memory, Value, emitted
from nerfkit.rays.kernels.types import JITTER

from .. import types
from ..types import DISTORTION, GRADIENT_COLUMNS, OPACITY, STEP_SUM, VALID, WIDTH, HashNet, Marching
from . import network
from .compositing import exponentials
from .encoding import log_densities
from .layout import BLOCK, COLOUR_AT, COLOUR_WEIGHT, ROW, VIEW_AT, Scratch
from .marching import Grids, advance, launch

_F = np.float32


@emitted
def _move_sample(code: Code, rows: Memory, colours: Memory, source: Value, place: Value) -> None:
    for column in (*range(0, VIEW_AT, NATIVE), *range(COLOUR_AT, COLOUR_AT + WIDTH, NATIVE)):
        rows[place * ROW + column] = rows.vector(source * ROW + column, NATIVE)
    colours[place * 4] = colours.vector(source * 4, 4)


@stage
def trace(
    net: HashNet, grids: Grids, marching: Marching, rays: Array, out: Array, scratch: Scratch
) -> tuple[int, int]:
    """Estimate a group of rays in `out`. Returns the samples kept, or -1 if they do not fit, and evaluated."""
    live = launch(rays, grids, marching, scratch)
    kept = evaluated = 0
    network.view_terms(net.weights, scratch, len(rays))
    begin(marching, rays, out, scratch)
    while live:
        if kept + 2 * BLOCK > len(scratch.rows):
            return -1, 0
        live, count = advance(grids, scratch, live, kept)
        log_densities(net, scratch, kept, count)
        network.colour(net.weights, scratch, kept, count)
        kept = add_block(marching, scratch, kept, count, out)
        evaluated += count
    finish(scratch, kept, out)
    return kept, evaluated


@stage
def begin(marching: Marching, rays: Array, out: Array, scratch: Scratch) -> None:
    """Draw each ray's two roulette thresholds, and clear its sums."""
    for ray in range(len(rays)):
        for which in range(2):
            slot = rays[ray, JITTER + which] * _F(types.ROULETTE_SLOTS)
            uniform = slot - np.floor(slot) + _F(0.5 / types.ROULETTE_SLOTS)
            scratch.thresholds[ray, which] = uniform * _F(marching.min_transmittance)
        scratch.stops[ray] = min(scratch.thresholds[ray, 0], scratch.thresholds[ray, 1])
        for column in range(VALID):
            out[ray, column] = scratch.sums[ray, column] = 0
        out[ray, VALID] = 1


@stage
def _surviving(transmittance: np.float32, threshold: np.float32, floor: np.float32) -> np.float32:
    return max(transmittance, floor) * _F(transmittance > threshold)


@stage
def add_block(marching: Marching, scratch: Scratch, first: int, count: int, out: Array) -> int:
    """Add a block's logits and colours to `out`, and move the samples that are kept to its front. Returns their end."""
    thickness, colours = scratch.thickness, scratch.colours
    sums, derivatives = scratch.sums, scratch.derivatives
    floor = _F(marching.min_transmittance)
    per_weight = _F(1 / marching.min_weight)
    exponentials(thickness[first:], count, 1.0, marching.thickness_scale, thickness[first:])
    exponentials(thickness[first:], count, -1.0, 1.0, scratch.passed)
    end = first
    sources = scratch.corners[0, 0]
    for sample in range(first, first + count):  # without branches, which could not be predicted
        ray, step, passed = scratch.owners[sample], scratch.steps[sample], scratch.passed[sample - first]
        before = scratch.transmittance[ray]
        for_pixel, for_gradient = scratch.thresholds[ray, 0], scratch.thresholds[ray, 1]
        scratch.transmittance[ray] = after = before * passed
        seen = _surviving(before, for_pixel, floor) - _surviving(after, for_pixel, floor)
        front, behind = _surviving(before, for_gradient, floor), _surviving(after, for_gradient, floor)
        distance = _F(2) * (step * out[ray, OPACITY] - out[ray, STEP_SUM])
        values = colours[sample, 0], colours[sample, 1], colours[sample, 2], _F(1), step, distance
        for column in range(DISTORTION):
            out[ray, column] += seen * values[column]
        for column in range(GRADIENT_COLUMNS):
            sums[ray, column] += (front - behind) * values[column]
            derivatives[end, column] = behind * values[column] + sums[ray, column]

        chance = min(max(front * (_F(1) - passed), front - behind) * per_weight, _F(1))
        total = scratch.faint[ray] + chance
        inverse = _F(1) / max(chance, _F(1e-12))
        scratch.faint[ray] = total - _F(total >= 1)
        derivatives[end, COLOUR_WEIGHT] = (front - behind) * inverse
        thickness[end] = thickness[sample] * _F(behind > 0) * inverse
        scratch.owners[end], sources[end - first] = ray, sample
        end += total >= 1
    for place in range(first, end):
        source = sources[place - first]
        for axis in range(3):
            scratch.points[axis, place] = scratch.points[axis, source]
        _move_sample(scratch.rows, colours, source, place)
    return end


@stage
def finish(scratch: Scratch, count: int, out: Array) -> None:
    """Complete the `derivatives` of the kept samples, now that all that lies behind them is known."""
    derivatives = scratch.derivatives
    for ray in range(len(out)):
        out[ray, DISTORTION] = scratch.sums[ray, DISTORTION]
    for sample in range(count):
        ray = scratch.owners[sample]
        for column in range(GRADIENT_COLUMNS):
            own_less_hidden = derivatives[sample, column] - scratch.sums[ray, column]
            derivatives[sample, column] = scratch.thickness[sample] * own_less_hidden
        for_opacity, for_step_sum = derivatives[sample, OPACITY], derivatives[sample, STEP_SUM]
        to_all = out[ray, STEP_SUM] * for_opacity - out[ray, OPACITY] * for_step_sum
        derivatives[sample, DISTORTION] = _F(2) * (derivatives[sample, DISTORTION] + to_all)
        out[ray, types.KEPT] += 1


@stage
def backward(scratch: Scratch, count: int) -> None:
    """From `upstream`, find the gradients for the logits of density and colour, in `thickness` and `colours`."""
    upstream, colours, derivatives = scratch.upstream, scratch.colours, scratch.derivatives
    for sample in range(count):
        ray = scratch.owners[sample]
        total = _F(0)
        for column in range(GRADIENT_COLUMNS):
            total += upstream[ray, column] * derivatives[sample, column]
        for channel in range(3):
            slope = colours[sample, channel] * (_F(1) - colours[sample, channel])
            colours[sample, channel] = upstream[ray, channel] * derivatives[sample, COLOUR_WEIGHT] * slope
        scratch.thickness[sample] = total
        colours[sample, 3] = 0
