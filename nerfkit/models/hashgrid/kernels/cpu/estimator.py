"""Tracing training rays, with unbiased estimates of their pixels and derivatives. `reference` has the method."""

from typing import Any

import numpy as np

from nerfkit.compute.jit import Array, stage
from nerfkit.compute.vectors import I32, NATIVE, Code, Memory, Packet, Value, Variable, emitted

from .. import types
from ..types import DISTORTION, FEATURES, GRADIENT_COLUMNS, KEPT, LEVELS, OPACITY, STEP_SUM
from . import encoding, network
from . import layout as at
from .layout import (
    ACTIVATIONS,
    BLOCK,
    POOL,
    TOTALS,
    TRACED_COLUMNS,
    MarchedField,
    SavedSamples,
    Scratch,
    pool_packet,
)
from .marching import refill


@stage
def trace(
    field: MarchedField,
    scratch: Scratch,
    rays: Array,
    start: int,
    stop: int,
    out: Array,
    saved: SavedSamples,
    task: int,
) -> None:
    """Estimate a task's rays in [R, TRACED_COLUMNS] `out`, and save the samples that are kept."""
    owner = start
    end = saved.starts[task]
    live = evaluated = 0
    while True:
        live, start = refill(field, scratch, live, rays, start, stop, out)
        if not live:
            break
        if end + POOL + BLOCK > saved.starts[task + 1]:
            saved.counts[task] = -1
            return
        end = _add_samples(field, scratch, live, saved, end)
        evaluated += live
    _pad(saved, end, -end % BLOCK, owner)
    saved.counts[task] = end - saved.starts[task]
    saved.evaluated[task] = evaluated


def kept_packet(saved: Any, first: Value) -> Packet:
    return Packet(saved.rows + first, saved.rows.shape[1])


@emitted
def _add_samples(code: Code, field: Any, scratch: Any, live: Value, saved: Any, kept: Value) -> Value:
    """Evaluate the pool's samples, and add them to their rays. Those that are kept go from `kept` to the result."""
    marching = field.marching
    floor = marching.min_transmittance
    end = Variable(kept)
    with code.loop(live, NATIVE) as first:
        own = encoding.log_densities(code, field, scratch, first, live).exp() * marching.thickness_scale
        pool = pool_packet(scratch, first)
        seen, step, heading = pool + at.SEEN, pool[at.STEP], pool.rows(at.HEADING)
        colours = network.colour(code, field.matrices, scratch, Packet(scratch.activations), heading)

        before, passed = pool[at.TRANSMITTANCE], (-own).exp()
        pool[at.TRANSMITTANCE] = after = before * passed
        for_pixel, (front, behind) = (
            [
                each.at_least(floor) * (each > threshold).choose(code.floats([1] * NATIVE), 0)
                for each in (before, after)
            ]
            for threshold in pool.rows(at.THRESHOLDS, 2)
        )
        weight = front - behind
        values = [*colours, code.floats([1] * NATIVE), step, 2 * (step * seen[OPACITY] - seen[STEP_SUM])]
        derivatives = []
        for column, value in enumerate(values):
            if column < DISTORTION:
                seen[column] += (for_pixel[0] - for_pixel[1]) * value
            total = TOTALS + column if column < DISTORTION else DISTORTION
            seen[total] += weight * value
            derivatives.append(behind * value + seen[total])

        chance = ((front * (1 - passed)).at_least(weight) * (1 / marching.min_weight)).at_most(1)
        inverse = 1 / chance.at_least(1e-12)
        faint = pool[at.FAINT] + chance
        is_kept = ~(faint < 1) & (code.lanes() + first < live)
        pool[at.FAINT] = is_kept.choose(faint - 1, faint)
        seen[KEPT] = is_kept.choose(seen[KEPT] + 1, seen[KEPT])

        order, count = code.compaction(is_kept)
        thickness = (behind > 0).choose(own * inverse, 0)
        rows = *pool.rows(at.POINT), *heading, pool[at.OWNER], weight * inverse, thickness, *derivatives
        kept_packet(saved, end.get()).set_rows(0, (row.permuted(order) for row in rows))
        scratch.lanes[0] = order
        with code.loop(count) as index:
            for level in range(LEVELS):
                features = scratch.blended.vector(
                    (scratch.lanes[index] + level * NATIVE) * FEATURES, FEATURES
                )
                saved.features[(saved.rows.shape[1] * level + end.get() + index) * FEATURES] = features
        end.set(end.get() + count)
    return end.get()


@emitted
def _pad(code: Code, saved: Any, end: Value, count: Value, owner: Value) -> None:
    """Fill up the last block with samples that have no gradient."""
    rows, capacity = saved.rows.shape
    with code.loop(count) as index:
        sample = saved.rows.viewed(I32) + (end + index)
        with code.loop(rows) as row:
            sample[row * capacity] = index * 0
        sample[capacity * at.KEPT_OWNER] = owner
        with code.loop(LEVELS) as level:
            saved.features[(level * capacity + end + index) * FEATURES] = code.floats([0] * FEATURES)


@stage
def renew_cells(saved: SavedSamples, task: int, side: float, ttl: Array) -> None:
    """Renew the time to live of the cells at the surface. Threads may race to write the same value."""
    rows, scale = saved.rows, np.float32(1 / side)
    for sample in range(saved.starts[task], saved.starts[task] + saved.counts[task]):
        if rows[at.KEPT_WEIGHT, sample] > types.SURFACE_WEIGHT:
            x = min(max(int(rows[0, sample] * scale), 0), ttl.shape[0] - 1)
            y = min(max(int(rows[1, sample] * scale), 0), ttl.shape[1] - 1)
            z = min(max(int(rows[2, sample] * scale), 0), ttl.shape[2] - 1)
            ttl[x, y, z] = types.TIME_TO_LIVE


def set_upstream(ray: Memory, upstream: list[Value]) -> None:
    """Emit a traced ray's FACTORS, from the loss's gradient for its GRADIENT_COLUMNS."""
    factors = [*upstream[:DISTORTION], 2 * upstream[DISTORTION]]
    # The distortion has a sample's distance to those behind it too.
    factors[OPACITY] += factors[DISTORTION] * ray[STEP_SUM]
    factors[STEP_SUM] -= factors[DISTORTION] * ray[OPACITY]
    for column, value in enumerate(factors, at.FACTORS):
        ray[column] = value


@emitted
def backward(
    code: Code, field: Any, scratch: Any, saved: Any, task: Value, traced: Memory, sums: Memory, rigid: Any
) -> None:
    """After `set_upstream`, replace a task's features with their gradients, and write the networks' to `sums`.

    The rays' gradient is added to [R, 6] `rigid`, unless that is None.
    """
    matrices, capacity = field.matrices, saved.rows.shape[1]
    with code.loop(types.WEIGHTS, NATIVE) as first:
        sums[first] = code.floats([0] * NATIVE)
    with code.loop(saved.counts[task], BLOCK) as block:
        with code.loop(BLOCK, NATIVE) as offset:
            first = saved.starts[task] + block + offset
            kept, features = kept_packet(saved, first), saved.features + first * FEATURES
            rows, gradients = (
                Packet(each + offset * ACTIVATIONS) for each in (scratch.activations, scratch.gradients)
            )
            # The networks are run again, which costs less than saving their activations.
            encoding.load_features(code, features, capacity, rows)
            network.density(code, matrices, scratch, rows)
            colours = network.colour(code, matrices, scratch, rows, kept.rows(at.KEPT_HEADING))

            factors, owners = Packet(scratch.blended), kept.integers(at.KEPT_OWNER)
            total = Variable(code.floats([0] * NATIVE))
            with code.loop(GRADIENT_COLUMNS) as column:
                factors[column] = (traced + (column + at.FACTORS)).gather(owners * TRACED_COLUMNS)
                place = (column < DISTORTION).choose(column + TOTALS, column)
                own = kept[column + at.KEPT_DERIVATIVES] - (traced + place).gather(owners * TRACED_COLUMNS)
                total.set(factors[column] * own + total.get())
            for_density = kept[at.KEPT_THICKNESS] * total.get()
            slopes = (factors[n] * kept[at.KEPT_WEIGHT] * each * (1 - each) for n, each in enumerate(colours))
            gradients.set_rows(at.LOGITS, [*slopes, code.floats([0] * NATIVE)])
            network.backward(code, matrices, scratch, rows, gradients, for_density)
            encoding.store_features(code, gradients, features, capacity)
            if rigid is not None:
                _add_ray_gradients(code, field, scratch, kept, gradients, rigid)
        network.add_weight_gradients(code, matrices, scratch, sums)


def _add_ray_gradients(
    code: Code, field: Any, scratch: Any, kept: Packet, gradients: Packet, rigid: Memory
) -> None:
    """Add to the rays' gradients for translation and rotation, as `reference.marching.rigid_gradients` does."""
    marching, points = field.marching, kept.rows(at.POINT)
    a, b, c = for_points = encoding.point_gradients(code, field.net, points, gradients)
    x, y, z = places = [each + low for each, low in zip(points, marching.low, strict=True)]
    unit = (marching.radius > 0).choose(0.25 / (marching.radius * marching.radius), 0)
    square = (x * x + y * y + z * z) * unit
    outward = 2 * (x * a + y * b + z * c) * unit / (1 + square)
    shifts = ((1 - square) * (each - outward * place) for each, place in zip(for_points, places, strict=True))
    Packet(scratch.blended).set_rows(0, [*shifts, y * c - z * b, z * a - x * c, x * b - y * a])
    with code.loop(NATIVE) as lane, code.loop(6) as axis:
        owner = (kept + at.KEPT_OWNER).memory.viewed(I32)[lane]
        rigid[owner * 6 + axis] += scratch.blended[axis * NATIVE + lane]
