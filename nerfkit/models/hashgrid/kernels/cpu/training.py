"""The forward and backward passes of training, each as one call from every thread.

Threads take tasks from a shared counter. A task is a part of the batch, or afterwards a part of a level of the
table, so nothing needs a lock, and no result depends on the thread that computed it.
"""

from typing import NamedTuple

import numpy as np

from nerfkit.compute.jit import Array, stage
from nerfkit.compute.vectors import Code, Memory, Value, emitted, fetch_add, load_acquire

from .. import types
from ..types import FEATURES, LEVELS, SURFACE_WEIGHT, WEIGHTS, HashNet, Marching
from . import estimator, layout, network, rmsprop
from .encoding import add_ray_gradients, scatter
from .layout import BLOCK, EVALUATED, GROUP, SAVED, Lists, SavedSamples, Scratch
from .marching import Grids, launch

STARTED, FINISHED, UPDATING = range(3)  # rows of the counters
_MAX_SPINS = 2_000_000  # about a millisecond


class StepJob(NamedTuple):
    """What all the threads share, and what lasts from step to step."""

    net: HashNet
    transposed: Array  # `net.weights[network.TRANSPOSING]`
    grids: Grids
    marching: Marching
    time_to_live: Array
    shares: Array  # [tasks + 1] how far through the batch each task begins
    saved: SavedSamples
    entries: Array  # the table's gradient, as `CpuSparseRmsprop` lists it
    sums: Array
    counts: Array
    counters: Array  # [3, 8] int64, 0 at the start of a pass


@stage
def forward(job: StepJob, rays: Array, out: Array, scratch: Scratch) -> None:
    """Render rays to `out`, and save the kept samples with their features."""
    saved = job.saved
    while True:
        task = fetch_add(job.counters[STARTED])
        if task >= len(saved.counts):
            break
        start, stop = begin_task(job, task, len(rays))
        for first in range(start, stop, GROUP):
            end = min(first + GROUP, stop)
            place, kept = trace_group(job, task, rays[first:end], out[first:end], scratch)
            if kept < 0:
                break
            _by_level(scratch.rows, kept, saved.features[0, place], len(saved.owners))
            for sample in range(kept):
                for column in range(layout.DERIVATIVES):
                    saved.derivatives[place + sample, column] = scratch.derivatives[sample, column]
                saved.owners[place + sample] = scratch.owners[sample]


@stage
def backward(
    job: StepJob,
    rays: Array,
    rendered: Array,
    upstream: Array,
    rigid: Array,
    levels: int,
    scratch: Scratch,
    slots: Array,
) -> bool:
    """Add to the table's gradient, and find each task's for the networks, and the rays' unless `rigid` is empty.

    False means that another thread is late: call again.
    """
    saved = job.saved
    while True:
        task = fetch_add(job.counters[STARTED])
        if task >= len(saved.counts):
            break
        start, stop = int(job.shares[task] * len(rays)), int(job.shares[task + 1] * len(rays))
        place = saved.starts[task]
        for first in range(start, stop, GROUP):
            end = min(first + GROUP, stop)
            kept = 0
            for ray in range(first, end):
                kept += int(rendered[ray, types.KEPT])
                for column in range(types.GRADIENT_COLUMNS):
                    scratch.upstream[ray - first, column] = upstream[ray, column]
            _recompute(job, place, kept, rays[first:end], scratch)
            backward_group(job, task, place, kept, rigid[first:end], scratch)
            place += kept
        fetch_add(job.counters[FINISHED])
    if not all_finished(job):
        return False
    parts = len(job.counts) // LEVELS
    while True:
        index = levels * parts - 1 - fetch_add(job.counters[UPDATING])  # the largest first
        if index < 0:
            break
        lists = Lists(slots, job.entries[index], job.sums[index])
        rmsprop.set_slots(lists, job.counts[index], True)
        job.counts[index] = scatter(job.net, index, parts, saved, scratch, lists, job.counts[index])
        rmsprop.set_slots(lists, job.counts[index], False)
    return True


@stage
def begin_task(job: StepJob, task: int, rays: int) -> tuple[int, int]:
    """Clear a task's totals, and return the first of its rays and their end."""
    job.saved.counts[task, SAVED] = job.saved.counts[task, EVALUATED] = 0
    for index in range(WEIGHTS):
        job.saved.network[task, index] = 0
    return int(job.shares[task] * rays), int(job.shares[task + 1] * rays)


@stage
def trace_group(job: StepJob, task: int, rays: Array, out: Array, scratch: Scratch) -> tuple[int, int]:
    """Render a group, save its points and renew their cells. Returns their first place, and their count or -1."""
    saved, ttl = job.saved, job.time_to_live
    scale = np.float32(1 / job.marching.side)
    place = saved.starts[task] + saved.counts[task, SAVED]
    kept, evaluated = estimator.trace(job.net, job.grids, job.marching, rays, out, scratch)
    if kept < 0 or place + kept + BLOCK > saved.starts[task + 1]:
        saved.counts[task, SAVED] = -1
        return place, -1
    saved.counts[task, SAVED] += kept
    saved.counts[task, EVALUATED] += evaluated
    for sample in range(kept):
        for axis in range(3):
            saved.points[axis, place + sample] = scratch.points[axis, sample]
        # Threads may race to write the same value.
        if scratch.derivatives[sample, layout.COLOUR_WEIGHT] > SURFACE_WEIGHT:
            x = min(max(int(scratch.points[0, sample] * scale), 0), ttl.shape[0] - 1)
            y = min(max(int(scratch.points[1, sample] * scale), 0), ttl.shape[1] - 1)
            z = min(max(int(scratch.points[2, sample] * scale), 0), ttl.shape[2] - 1)
            if ttl[x, y, z] != types.TIME_TO_LIVE:  # a write would take the cache line from other cores
                ttl[x, y, z] = types.TIME_TO_LIVE
    return place, kept


@stage
def backward_group(job: StepJob, task: int, place: int, kept: int, rigid: Array, scratch: Scratch) -> None:
    """From `scratch.upstream` and a group's activations, find the networks' gradient and save the features'."""
    estimator.backward(scratch, kept)
    for block in range(0, kept, BLOCK):
        count = min(BLOCK, kept - block)
        network.backward(job.transposed, scratch, block, count, job.saved.network[task])
        _by_level(scratch.gradients, count, job.saved.features[0, place + block], len(job.saved.owners))
        if len(rigid):
            add_ray_gradients(job.net, job.marching, scratch, block, count, rigid)


@stage
def all_finished(job: StepJob) -> bool:
    """Wait a short while for the other threads to finish their parts of the batch."""
    spins = 0
    while load_acquire(job.counters[FINISHED]) < len(job.saved.counts) and spins < _MAX_SPINS:
        spins += 1
    return spins < _MAX_SPINS


@stage
def _recompute(job: StepJob, place: int, kept: int, rays: Array, scratch: Scratch) -> None:
    """Run the networks again on a group's saved features. Their activations would not have stayed in the cache."""
    saved = job.saved
    launch(rays, job.grids, job.marching, scratch)  # for the encoded directions
    _by_sample(saved.features[0, place], len(saved.owners), kept, scratch.rows)
    for block in range(0, kept, BLOCK):
        network.density(job.net.weights, scratch, block, min(BLOCK, kept - block))
    for sample in range(kept):
        for column in range(layout.DERIVATIVES):
            scratch.derivatives[sample, column] = saved.derivatives[place + sample, column]
        scratch.owners[sample] = saved.owners[place + sample]
        for axis in range(3):
            scratch.points[axis, sample] = saved.points[axis, place + sample]
    network.view_terms(job.net.weights, scratch, len(rays))
    network.colour(job.net.weights, scratch, 0, kept)


@emitted
def _by_level(code: Code, rows: Memory, count: Value, levels: Memory, capacity: Value) -> None:
    with code.loop(LEVELS) as level, code.loop(count) as sample:
        features = rows.vector(sample * layout.ROW + level * FEATURES, FEATURES)
        levels[(level * capacity + sample) * FEATURES] = features


@emitted
def _by_sample(code: Code, levels: Memory, capacity: Value, count: Value, rows: Memory) -> None:
    with code.loop(LEVELS) as level, code.loop(count) as sample:
        features = levels.vector((level * capacity + sample) * FEATURES, FEATURES)
        rows[sample * layout.ROW + level * FEATURES] = features
