"""A training step in one call from each thread, which takes tasks by ticket until none is left.

The first tasks each trace a part of the batch, forward and backward. The rest each update one thing, and
so need no locks. No result depends on the thread that computed it.
"""

from typing import NamedTuple

import numpy as np

from nerfkit.host.jit import stage
from nerfkit.kernels.cpu.hashgrid import adam, network
from nerfkit.kernels.cpu.hashgrid.compositing import composite_backward
from nerfkit.kernels.cpu.hashgrid.encoding import scatter
from nerfkit.kernels.cpu.hashgrid.forces import add_forces
from nerfkit.kernels.cpu.hashgrid.layout import BLOCK, GROUP, ROW, Lists, Scratch, Trail
from nerfkit.kernels.cpu.hashgrid.marching import Grids
from nerfkit.kernels.cpu.hashgrid.rays import draw_rays, record_errors
from nerfkit.kernels.cpu.hashgrid.tracing import trace
from nerfkit.kernels.cpu.vectors import Code, Memory, Value, emitted, next_ticket, tickets_taken
from nerfkit.kernels.hash_types import (
    FEATURES,
    LEASE,
    LEVELS,
    SURFACE_WEIGHT,
    WEIGHTS,
    Draw,
    HashNet,
    Ledger,
    Marching,
    Rates,
    Shots,
    Source,
    Targets,
)

_STARTED, _FINISHED, _UPDATING = range(3)  # rows of the counters
_MOST_SPINS = 2_000_000  # about a millisecond


class Job(NamedTuple):
    """What all the threads share."""

    net: HashNet
    transposed: np.ndarray  # `net.weights[network.TRANSPOSING]`
    grids: Grids
    marching: Marching
    source: Source
    ledger: Ledger
    shots: Shots
    targets: Targets
    errors: np.ndarray  # [rays + 1] each ray's, and after them the step's
    forces: np.ndarray  # [rays, 6] as the ledger's
    shares: np.ndarray  # [tasks + 1] how far through `span` each task begins
    span: np.ndarray  # [2] the first of the batch's rays that is traced, and their count
    trail: Trail
    counters: np.ndarray  # [3, 8] int64, 0 at the start of a step


@stage
def learn(job: Job, draw: Draw, rates: Rates, update: bool, scratch: Scratch, lists: Lists) -> bool:
    """False means that another thread is late: call again.

    Nothing is updated if a task's samples did not fit, or its gradient is not finite.
    """
    tasks, counters = len(job.trail.counts), job.counters
    while True:
        task = next_ticket(counters[_STARTED])
        if task >= tasks:
            break
        _find_gradients(job, draw, task, scratch)
        next_ticket(counters[_FINISHED])
    spins = 0
    while tickets_taken(counters[_FINISHED]) < tasks:
        spins += 1
        if spins > _MOST_SPINS:
            return False
    for task in range(tasks):
        if job.trail.counts[task, 0] < 0 or job.trail.counts[task, 2]:
            return True
    while True:
        level = LEVELS - 1 - next_ticket(counters[_UPDATING])  # the largest first
        if level >= rates.levels or (not update and (level >= 0 or level == -2 or level == -4)):
            continue
        if level >= 0:
            count, first = scatter(job.net, level, job.trail, scratch, lists), job.net.hashing[level, 4]
            adam.step_entries(job.net.table[first:], job.ledger.table[first:], lists, count, rates.table)
        elif level == -1:
            _renew(job.trail, job.ledger.life, job.marching.side)
        elif level == -2:
            _update_network(
                job.net.weights, job.transposed, job.ledger.weights, job.trail.network, rates.weights
            )
        elif level == -3:
            if len(job.ledger.forces):
                _gather_forces(job)
        elif level == -4:
            job.errors[draw.rays] = record_errors(job.source.deck, job.targets.tiles[: draw.rays], job.errors)
        else:
            return True


@emitted
def _by_level(code: Code, gradients: Memory, count: Value, out: Memory, capacity: Value) -> None:
    with code.loop(LEVELS) as level, code.loop(count) as sample:
        out[(level * capacity + sample) * FEATURES] = gradients.vector(
            sample * ROW + level * FEATURES, FEATURES
        )


@stage
def _find_gradients(job: Job, draw: Draw, task: int, scratch: Scratch) -> None:
    shots, targets, trail = job.shots, job.targets, job.trail
    start = job.span[0] + int(job.shares[task] * job.span[1])
    stop = job.span[0] + int(job.shares[task + 1] * job.span[1])
    draw_rays(job.source, draw, start, stop, shots, targets)
    sums, place, all_evaluated = trail.network[task], trail.starts[task], 0
    for index in range(WEIGHTS):
        sums[index] = 0
    for ray in range(start, stop):
        for part in range(6):
            job.forces[ray, part] = 0
    for first in range(start, stop, GROUP):
        end = min(first + GROUP, stop)
        kept, evaluated = trace(job.net, job.grids, job.marching, shots, first, end, scratch)
        if kept < 0 or place + kept + BLOCK > trail.starts[task + 1]:
            trail.counts[task, 0] = -1
            return
        for ray in range(first, end):
            scale, squares = job.source.deck.weights[targets.tiles[ray]] * 2 / (3 * draw.rays), 0.0
            for channel in range(3):
                miss = scratch.shown[ray - first, channel] - targets.colours[ray, channel]
                miss *= targets.counted[ray]
                scratch.shown[ray - first, channel] = scale * miss
                squares += miss * miss
            job.errors[ray], scratch.shown[ray - first, 3] = squares / 3, 1.5 * scale * draw.tighten
        composite_backward(scratch, kept, shots.backgrounds[first:end])
        for block in range(0, kept, BLOCK):
            count = min(BLOCK, kept - block)
            network.backward(job.transposed, scratch, block, count, sums)
            _by_level(scratch.gradients, count, trail.features[0, place + block], len(trail.weights))
            if len(job.ledger.forces):
                add_forces(job.net, job.marching, scratch, block, count, job.forces[first:end])
        for sample in range(kept):
            trail.weights[place + sample] = scratch.weights[sample]
            for axis in range(3):
                trail.points[axis, place + sample] = scratch.points[axis, sample]
        place, all_evaluated = place + kept, all_evaluated + evaluated
    trail.counts[task, 0], trail.counts[task, 1] = place - trail.starts[task], all_evaluated
    total = np.float32(0)  # the first layer's gradient has every feature's gradient as a factor
    for index in range(WEIGHTS):
        total += sums[index]
    for ray in range(start, stop):
        total += job.errors[ray]
    trail.counts[task, 2] = not np.isfinite(total)


@stage
def _update_network(
    weights: np.ndarray, transposed: np.ndarray, moments: np.ndarray, sums: np.ndarray, rate: float
) -> None:
    total, gradient = sums[0], sums[1]
    for task in range(1, len(sums)):
        for index in range(WEIGHTS):
            total[index] += sums[task, index]
    for index in range(WEIGHTS):
        gradient[index] = total[network.SUM_OF[index]]
    adam.step_weights(weights, moments, gradient, rate)
    for index in range(WEIGHTS):
        transposed[index] = weights[network.TRANSPOSING[index]]


@stage
def _gather_forces(job: Job) -> None:
    for ray in range(job.span[0], job.span[0] + job.span[1]):
        image = job.source.pictures.tiles[job.targets.tiles[ray], 0]
        for part in range(6):
            job.ledger.forces[image, part] += job.forces[ray, part]


@stage
def _renew(trail: Trail, life: np.ndarray, side: float) -> None:
    scale = np.float32(1 / side)
    for task in range(len(trail.counts)):
        for sample in range(trail.starts[task], trail.starts[task] + trail.counts[task, 0]):
            if trail.weights[sample] > SURFACE_WEIGHT:
                x = min(max(int(trail.points[0, sample] * scale), 0), life.shape[0] - 1)
                y = min(max(int(trail.points[1, sample] * scale), 0), life.shape[1] - 1)
                z = min(max(int(trail.points[2, sample] * scale), 0), life.shape[2] - 1)
                life[x, y, z] = LEASE
