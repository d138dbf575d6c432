"""Rendering an image's rays, and querying densities. Threads take tasks from a shared counter until none is left."""

from typing import Any, NamedTuple

from nerfkit.compute.jit import Array, stage
from nerfkit.compute.vectors import (
    I32,
    NATIVE,
    Code,
    Packet,
    Value,
    Variable,
    columns_of,
    emitted,
    fetch_add,
)
from nerfkit.rays.kernels.types import DIRECTION, RAY_COLUMNS

from ..types import GEOMETRY, OPACITY
from . import encoding, network
from . import layout as at
from .layout import IMAGE_COLUMNS, POOL, MarchedField, Scratch, pool_packet
from .marching import depths_at, refill

_BAND = 16  # rows of an image


class Image(NamedTuple):
    """Some rays, and what receives their `Sight`."""

    origins: Array  # [R, 3], or [1, 3] for them all
    directions: Array
    width: int
    background: float
    task_rays: int
    colour: Array
    opacity: Array
    depth: Array  # or empty


@stage
def find_logits(field: MarchedField, points: Array, out: Array, scratch: Scratch, counter: Array) -> None:
    while True:
        first = fetch_add(counter) * POOL
        if first >= len(points):
            return
        encoding.find_logits(field, scratch, points[first], min(POOL, len(points) - first), out[first:])


@stage
def render(field: MarchedField, image: Image, scratch: Scratch, counter: Array) -> tuple[int, int]:
    """Render tasks until none is left. Returns this thread's samples kept, or -1 if they do not fit, and evaluated."""
    all_kept = evaluated = 0
    while True:
        first = fetch_add(counter) * image.task_rays
        count = min(image.task_rays, len(image.opacity) - first)
        if count <= 0:
            return all_kept, evaluated
        _take_rays(image, scratch, first, count)
        start = live = kept = coloured = 0
        while True:
            live, start = refill(field, scratch, live, scratch.rays, start, count, scratch.seen)
            if kept + 2 * POOL > scratch.shown.shape[1]:
                return -1, 0
            kept = _add_samples(field, scratch, live, coloured, kept)
            coloured = _colour(field, scratch, coloured, kept & -NATIVE if live else kept)
            evaluated += live
            if not live:
                break
        _composite(scratch, kept)
        _write_pixels(field, image, scratch, count)
        all_kept += kept


@emitted
def _take_rays(code: Code, image: Any, scratch: Any, first: Value, count: Value) -> None:
    """Copy a task's rays. They go down the columns of a few rows, since a square of pixels shares more of the table."""
    band = image.width * _BAND
    top, within = Variable(first - first % band), Variable(first % band)
    with code.loop(count) as index:
        start, turn = top.get(), within.get()
        is_whole = start + band < image.opacity.shape[0] + 1
        scratch.pixels[index] = pixel = start + is_whole.choose(
            turn % _BAND * image.width + turn // _BAND, turn
        )
        row = scratch.rays + index * RAY_COLUMNS
        row[0] = code.floats([0.5] * RAY_COLUMNS)
        origin = image.origins + pixel.at_most(image.origins.shape[0] - 1) * 3
        for axis in range(3):
            row[axis], row[DIRECTION + axis] = origin[axis], image.directions[pixel * 3 + axis]
        scratch.middles[index] = code.floats([0])[0]
        top.set((turn + 1 < band).choose(start, start + band))
        within.set((turn + 1 < band).choose(turn + 1, 0))


@emitted
def _write_pixels(code: Code, field: Any, image: Any, scratch: Any, count: Value) -> None:
    with code.when(image.depth.shape[0] > 0):
        with code.loop(count, NATIVE) as first:
            rays = columns_of(scratch.rays + first * RAY_COLUMNS, RAY_COLUMNS)
            steps = scratch.middles.vector(first, NATIVE)
            scratch.middles[first] = depths_at(code, field, pool_packet(scratch, first * 0), rays, steps)
        with code.loop(count) as index:
            is_hit = scratch.seen[index * IMAGE_COLUMNS + OPACITY] > 0
            image.depth[scratch.pixels[index]] = is_hit.choose(scratch.middles[index], 0)
    with code.loop(count) as index:
        pixel, seen = scratch.pixels[index], scratch.seen + index * IMAGE_COLUMNS
        image.opacity[pixel] = opacity = seen[OPACITY]
        for channel in range(3):
            image.colour[pixel * 3 + channel] = seen[channel] + (1 - opacity) * image.background


def _waiting(scratch: Any, first: Any) -> Packet:
    return Packet(scratch.waiting + first, scratch.waiting.shape[1])


def _shown(scratch: Any, first: Value) -> Packet:
    return Packet(scratch.shown + first, scratch.shown.shape[1])


@emitted
def _add_samples(code: Code, field: Any, scratch: Any, live: Value, coloured: Value, kept: Value) -> Value:
    """Evaluate the pool's samples, thin them as `reference.renderer.thin` does, and return the new count kept."""
    marching = field.marching
    end = Variable(kept)
    with code.loop(live, NATIVE) as first:
        own = encoding.log_densities(code, field, scratch, first, live).exp() * marching.thickness_scale
        pool = pool_packet(scratch, first)
        before = pool[at.TRANSMITTANCE]
        pool[at.TRANSMITTANCE] = before * (-own).exp()
        units = before * own * (1 / marching.min_weight)
        is_faint = units < 1
        faint = pool[at.FAINT] + is_faint.choose(units, 0)
        pool[at.FAINT] = (faint < 1).choose(faint, faint - 1)
        is_kept = ~(is_faint & (faint < 1)) & (code.lanes() + first < live)

        seen, step = pool + at.SEEN, pool[at.STEP]
        front = seen[OPACITY]
        thickness = is_faint.choose(marching.min_weight / before, own)
        weight = is_kept.choose((1 - front) * (1 - (-thickness).exp()), 0)
        seen[OPACITY] += weight

        order, count = code.compaction(is_kept)
        shown = pool[at.OWNER], weight, step, front
        _shown(scratch, end.get()).set_rows(at.SHOWN_OWNER, (each.permuted(order) for each in shown))
        inputs = *Packet(scratch.activations).rows(at.GEOMETRY_AT, GEOMETRY), *pool.rows(at.HEADING)
        _waiting(scratch, end.get() - coloured).set_rows(0, (each.permuted(order) for each in inputs))
        end.set(end.get() + count)
    return end.get()


@emitted
def _colour(code: Code, field: Any, scratch: Any, start: Value, end: Value) -> Value:
    """Colour the kept samples from `start` to `end`, which is returned. Those after it go on waiting."""
    rows = Packet(scratch.activations)
    with code.loop(end - start, NATIVE) as first:
        waiting = _waiting(scratch, first)
        rows.set_rows(at.GEOMETRY_AT, waiting.rows(0, GEOMETRY))
        colours = network.colour(code, field.matrices, scratch, rows, waiting.rows(GEOMETRY))
        shown = _shown(scratch, start + first)
        shown.set_rows(at.SHOWN_COLOUR, (each * shown[at.SHOWN_WEIGHT] for each in colours))
    _waiting(scratch, 0).set_rows(0, _waiting(scratch, end - start).rows(0, GEOMETRY + 3))
    return end


@emitted
def _composite(code: Code, scratch: Any, count: Value) -> None:
    """Add up the rays' colours, and the steps at the `middle` of their weights, now that their opacities are known."""
    with code.loop(count) as sample:
        shown = _shown(scratch, sample)
        weight, step, front, *colour = ((shown + row).memory[0] for row in range(1, at.SHOWN_COLOUR + 3))
        owner = shown.memory.viewed(I32)[0]
        ray = scratch.seen + owner * IMAGE_COLUMNS
        quarter = ray[OPACITY] * 0.25
        share = ((front + weight).at_most(3 * quarter) - front.at_least(quarter)).at_least(0)
        scratch.middles[owner] += share * step / (2 * quarter).at_least(1e-12)
        for channel in range(3):
            ray[channel] += colour[channel]
