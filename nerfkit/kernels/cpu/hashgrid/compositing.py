"""Choosing the samples that count, and blending them, forward and backward.

The samples of a group's rays are interleaved, and each ray's are in order from near to far.
"""

import numpy as np

from nerfkit.host.jit import stage
from nerfkit.kernels.cpu.hashgrid.layout import VIEW_AT, Scratch
from nerfkit.kernels.cpu.vectors import NATIVE, Code, Memory, Value, emitted
from nerfkit.kernels.hash_types import VIEW, Marching

_F = np.float32


@emitted
def _exponentials(code: Code, source: Memory, count: Value, inner: Value, outer: Value, out: Memory) -> None:
    with code.loop(count, NATIVE) as place:
        out[place] = (source.vector(place, NATIVE) * inner).exp() * outer


@emitted
def _move_row(code: Code, source: Memory, view: Memory, row: Memory) -> None:
    for place in range(0, VIEW_AT, NATIVE):
        row[place] = source.vector(place, NATIVE)
    row[VIEW_AT] = view.vector(0, VIEW)


@stage
def thin(marching: Marching, scratch: Scratch, first: int, count: int) -> int:
    """Turn a block's logits into `thickness`, and move the samples that count to its front. Returns their end."""
    thickness, light, faint, points = scratch.thickness, scratch.light, scratch.faint, scratch.points
    least, dark = _F(marching.least_weight), _F(marching.least_light)
    _exponentials(thickness[first:], count, 1.0, marching.fog, thickness[first:])
    _exponentials(thickness[first:], count, -1.0, 1.0, scratch.passed)
    end, sources = first, scratch.corners[0, 0]
    for index in range(count):  # without branches, which would be coin tosses
        ray, own = scratch.owners[first + index], thickness[first + index]
        before = light[ray]
        light[ray] = before * scratch.passed[index]
        is_faint = before * own < least
        total = faint[ray] + (before * own / least if is_faint else _F(0))
        chosen = total >= 1
        faint[ray] = total - _F(chosen)
        thickness[end], scratch.owners[end] = least / before if is_faint else own, ray
        sources[end - first] = first + index
        end += (before > dark) & (chosen | (not is_faint))
    for place in range(first, end):
        source = sources[place - first]
        for axis in range(3):
            points[axis, place] = points[axis, source]
        scratch.steps[place] = scratch.steps[source]
        _move_row(scratch.rows[source], scratch.views[scratch.owners[place]], scratch.rows[place])
    return end


@stage
def composite(scratch: Scratch, count: int, backgrounds: np.ndarray) -> None:
    """From the `thickness` and `colours` of `count` samples, to the colour `shown` by each ray."""
    light, shown = scratch.light, scratch.shown
    _exponentials(scratch.thickness, count, -1.0, 1.0, scratch.passed)
    for ray in range(len(backgrounds)):
        light[ray], shown[ray, 0], shown[ray, 1], shown[ray, 2] = 1, 0, 0, 0
    for sample in range(count):
        ray = scratch.owners[sample]
        behind = light[ray] * scratch.passed[sample]
        weight = light[ray] - behind
        light[ray], scratch.behind[sample], scratch.weights[sample] = behind, behind, weight
        for channel in range(3):
            shown[ray, channel] += weight * scratch.colours[sample, channel]
    for ray in range(len(backgrounds)):
        for channel in range(3):
            shown[ray, channel] += light[ray] * backgrounds[ray, channel]


@stage
def measure(scratch: Scratch, count: int, out: np.ndarray) -> None:
    """After `composite`, fill in a row of `Tracer.render` for each ray."""
    sums = scratch.sums
    for ray in range(len(out)):
        for channel in range(3):
            out[ray, channel] = scratch.shown[ray, channel]
        out[ray, 3], sums[ray, 0], sums[ray, 1] = 0, 0, 0
    for sample in range(count):
        out[scratch.owners[sample], 3] += scratch.weights[sample]
    for sample in range(count):
        ray = scratch.owners[sample]
        before, quarter = sums[ray, 0], _F(0.25) * out[ray, 3]
        sums[ray, 0] = after = before + scratch.weights[sample]
        sums[ray, 1] += max(min(after, _F(3) * quarter) - max(before, quarter), _F(0)) * scratch.steps[sample]
    for ray in range(len(out)):
        out[ray, 4] = sums[ray, 1] / max(_F(0.5) * out[ray, 3], _F(1e-12))


@stage
def composite_backward(scratch: Scratch, count: int, backgrounds: np.ndarray) -> None:
    """From the gradient in `shown`, to those of the logits of density and colour, which replace the values."""
    upstream, colours, sums = scratch.shown, scratch.colours, scratch.sums
    hidden = scratch.light  # becomes the gradient's product with the colour that comes from behind a sample
    for ray in range(len(backgrounds)):
        along = _F(0)
        for channel in range(3):
            along += upstream[ray, channel] * backgrounds[ray, channel]
        hidden[ray] *= along
        sums[ray, 0], sums[ray, 1] = 0, 0
    for sample in range(count):
        ray = scratch.owners[sample]
        sums[ray, 0] += scratch.weights[sample]
        sums[ray, 1] += scratch.weights[sample] * scratch.steps[sample]
    for sample in range(count - 1, -1, -1):
        ray, weight, along = scratch.owners[sample], scratch.weights[sample], _F(0)
        for channel in range(3):
            value = colours[sample, channel]
            along += upstream[ray, channel] * value
            colours[sample, channel] = upstream[ray, channel] * weight * value * (_F(1) - value)
        colours[sample, 3] = 0
        # The sums are those of the samples in front less those behind, in which this one cancels.
        along += upstream[ray, 3] * _F(2) * (scratch.steps[sample] * sums[ray, 0] - sums[ray, 1])
        sums[ray, 0] -= _F(2) * weight
        sums[ray, 1] -= _F(2) * weight * scratch.steps[sample]
        scratch.thickness[sample] *= scratch.behind[sample] * along - hidden[ray]
        hidden[ray] += weight * along
