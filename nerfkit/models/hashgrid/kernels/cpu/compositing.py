"""Choosing the samples that count in an image, and compositing them.

The samples of a group's rays are interleaved, and each ray's are in order from near to far.
"""

import numpy as np

from nerfkit.compute.jit import Array, stage
from nerfkit.compute.vectors import NATIVE, Code, Memory, Value, emitted

from ..types import DISTORTION, GEOMETRY, KEPT, MIDDLE, OPACITY, STEP_SUM, VALID, Marching
from .layout import GEOMETRY_AT, Scratch

_F = np.float32


@emitted
def exponentials(code: Code, source: Memory, count: Value, inner: Value, outer: Value, out: Memory) -> None:
    with code.loop(count, NATIVE) as place:
        out[place] = (source.vector(place, NATIVE) * inner).exp() * outer


@emitted
def _move_geometry(code: Code, source: Memory, row: Memory) -> None:
    row[GEOMETRY_AT] = source.vector(GEOMETRY_AT, GEOMETRY)


@stage
def thin(marching: Marching, scratch: Scratch, first: int, count: int) -> int:
    """Turn a block's logits into `thickness`, and move the samples that count to its front. Returns their end."""
    thickness, transmittance = scratch.thickness, scratch.transmittance
    faint, points = scratch.faint, scratch.points
    min_weight, min_transmittance = _F(marching.min_weight), _F(marching.min_transmittance)
    exponentials(thickness[first:], count, 1.0, marching.thickness_scale, thickness[first:])
    exponentials(thickness[first:], count, -1.0, 1.0, scratch.passed)
    end = first
    sources = scratch.corners[0, 0]
    for index in range(count):  # without branches, which could not be predicted
        ray, own = scratch.owners[first + index], thickness[first + index]
        before = transmittance[ray]
        transmittance[ray] = before * scratch.passed[index]
        is_faint = before * own < min_weight
        total = faint[ray] + (before * own / min_weight if is_faint else _F(0))
        chosen = total >= 1
        faint[ray] = total - _F(chosen)
        thickness[end] = min_weight / before if is_faint else own
        scratch.owners[end] = ray
        sources[end - first] = first + index
        end += (before > min_transmittance) & (chosen | (not is_faint))
    for place in range(first, end):
        source = sources[place - first]
        for axis in range(3):
            points[axis, place] = points[axis, source]
        scratch.steps[place] = scratch.steps[source]
        _move_geometry(scratch.rows[source], scratch.rows[place])
    return end


@stage
def composite(scratch: Scratch, count: int, out: Array) -> None:
    """From the `thickness` and `colours` of `count` samples, fill in each ray's row of `out`, except for MIDDLE."""
    transmittance = scratch.transmittance
    exponentials(scratch.thickness, count, -1.0, 1.0, scratch.passed)
    for ray in range(len(out)):
        for column in range(VALID):
            out[ray, column] = 0
        transmittance[ray] = 1
        out[ray, VALID] = 1
    for sample in range(count):
        ray, step = scratch.owners[sample], scratch.steps[sample]
        behind = transmittance[ray] * scratch.passed[sample]
        weight = transmittance[ray] - behind
        transmittance[ray] = behind
        scratch.weights[sample] = weight
        for channel in range(3):
            out[ray, channel] += weight * scratch.colours[sample, channel]
        out[ray, DISTORTION] += _F(2) * weight * (step * out[ray, OPACITY] - out[ray, STEP_SUM])
        out[ray, OPACITY] += weight
        out[ray, STEP_SUM] += weight * step
        out[ray, KEPT] += 1


@stage
def find_middles(scratch: Scratch, count: int, out: Array) -> None:
    """After `composite`, fill in the column MIDDLE."""
    sums = scratch.sums
    for ray in range(len(out)):
        sums[ray, 0] = 0
    for sample in range(count):
        ray = scratch.owners[sample]
        before = sums[ray, 0]
        quarter = _F(0.25) * out[ray, OPACITY]
        sums[ray, 0] = after = before + scratch.weights[sample]
        share = max(min(after, _F(3) * quarter) - max(before, quarter), _F(0))
        out[ray, MIDDLE] += share * scratch.steps[sample]
    for ray in range(len(out)):
        out[ray, MIDDLE] /= max(_F(0.5) * out[ray, OPACITY], _F(1e-12))
