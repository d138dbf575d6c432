"""Rendering an image's rays, and querying densities. Threads take tasks from a shared counter until none is left."""

from typing import Any

from nerfkit.compute.jit import Array, stage
from nerfkit.compute.vectors import I32, NATIVE, Code, Memory, Packet, Value, Variable, emitted, fetch_add

from ..types import DISTORTION, GEOMETRY, KEPT, MIDDLE, OPACITY, RENDERED_COLUMNS, STEP_SUM
from . import encoding, network
from . import layout as at
from .layout import POOL, Scratch, Volume, pool_packet
from .marching import refill


@stage
def find_logits(volume: Volume, points: Array, out: Array, scratch: Scratch, counter: Array) -> None:
    while True:
        first = fetch_add(counter) * POOL
        if first >= len(points):
            return
        encoding.find_logits(volume, scratch, points[first], min(POOL, len(points) - first), out[first:])


@stage
def render(
    volume: Volume, rays: Array, out: Array, task_rays: int, scratch: Scratch, counter: Array
) -> tuple[int, int]:
    """Render tasks until none is left. Returns the samples that this thread kept, or -1 if they do not fit, and evaluated."""
    all_kept = evaluated = 0
    while True:
        start = fetch_add(counter) * task_rays
        if start >= len(out):
            return all_kept, evaluated
        stop = min(start + task_rays, len(out))
        live = kept = coloured = 0
        while True:
            live, start = refill(volume, scratch, live, rays, start, stop, out)
            if kept + 2 * POOL > scratch.shown.shape[1]:
                return -1, 0
            kept = _add_samples(volume, scratch, live, coloured, kept)
            coloured = _colour(volume, scratch, coloured, kept & -NATIVE if live else kept)
            evaluated += live
            if not live:
                break
        _composite(scratch, kept, out)
        all_kept += kept


def _waiting(scratch: Any, first: Any) -> Packet:
    return Packet(scratch.waiting + first, scratch.waiting.shape[1])


def _shown(scratch: Any, first: Value) -> Packet:
    return Packet(scratch.shown + first, scratch.shown.shape[1])


@emitted
def _add_samples(code: Code, volume: Any, scratch: Any, live: Value, coloured: Value, kept: Value) -> Value:
    """Evaluate the pool's samples, thin them as `reference.renderer.thin` does, and return the new count kept."""
    marching = volume.marching
    end = Variable(kept)
    with code.loop(live, NATIVE) as first:
        own = encoding.log_densities(code, volume, scratch, first, live).exp() * marching.thickness_scale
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
        seen[DISTORTION] += 2 * weight * (step * front - seen[STEP_SUM])
        seen[OPACITY] += weight
        seen[STEP_SUM] += weight * step
        seen[KEPT] = is_kept.choose(seen[KEPT] + 1, seen[KEPT])

        order, count = code.compaction(is_kept)
        shown = pool[at.OWNER], weight, step, front
        _shown(scratch, end.get()).set_rows(at.SHOWN_OWNER, (each.permuted(order) for each in shown))
        inputs = *Packet(scratch.activations).rows(at.GEOMETRY_AT, GEOMETRY), *pool.rows(at.HEADING)
        _waiting(scratch, end.get() - coloured).set_rows(0, (each.permuted(order) for each in inputs))
        end.set(end.get() + count)
    return end.get()


@emitted
def _colour(code: Code, volume: Any, scratch: Any, start: Value, end: Value) -> Value:
    """Colour the kept samples from `start` to `end`, which is returned. Those after it go on waiting."""
    rows = Packet(scratch.activations)
    with code.loop(end - start, NATIVE) as first:
        waiting = _waiting(scratch, first)
        rows.set_rows(at.GEOMETRY_AT, waiting.rows(0, GEOMETRY))
        colours = network.colour(code, volume.matrices, scratch, rows, waiting.rows(GEOMETRY))
        shown = _shown(scratch, start + first)
        shown.set_rows(at.SHOWN_COLOUR, (each * shown[at.SHOWN_WEIGHT] for each in colours))
    _waiting(scratch, 0).set_rows(0, _waiting(scratch, end - start).rows(0, GEOMETRY + 3))
    return end


@emitted
def _composite(code: Code, scratch: Any, count: Value, out: Memory) -> None:
    """Add up the rays' colours, and the steps at the `middle` of their weights, now that their opacities are known."""
    with code.loop(count) as sample:
        shown = _shown(scratch, sample)
        weight, step, front, *colour = ((shown + row).memory[0] for row in range(1, at.SHOWN_COLOUR + 3))
        ray = out + shown.memory.viewed(I32)[0] * RENDERED_COLUMNS
        quarter = ray[OPACITY] * 0.25
        share = ((front + weight).at_most(3 * quarter) - front.at_least(quarter)).at_least(0)
        ray[MIDDLE] += share * step / (2 * quarter).at_least(1e-12)
        for channel in range(3):
            ray[channel] += colour[channel]
