"""The hash model's default training step as one call from every thread.

It only accelerates `training.step.train_step`, as a test checks. A step takes milliseconds, so it pays to keep the
activations in the cache, and to run no Python between the passes while the other cores wait.
"""

from typing import NamedTuple

import numpy as np

from nerfkit.compute.jit import Array, stage
from nerfkit.compute.vectors import fetch_add
from nerfkit.rays.kernels import types as column
from nerfkit.rays.kernels.cpu import sample_rows
from nerfkit.rays.kernels.types import Tiles, TrainingImages

from ..types import DISTORTION, LEVELS, MIDDLE, OPACITY, STEP_SUM, WEIGHTS
from . import muon, network, rmsprop, training
from .encoding import scatter
from .layout import GROUP, NOT_FINITE, SAVED, Lists, Scratch
from .training import FINISHED, STARTED, UPDATING, StepJob

_F = np.float32
_NETWORKS, _RAYS, OTHER_UPDATES = range(3)  # these tasks come first, and then one for each part of the table
_ERROR = MIDDLE  # training has no use for this column, so it holds each ray's squared error


class Update(NamedTuple):
    """What a step samples from, and what it changes besides the parameters."""

    images: TrainingImages
    tiles: Tiles
    key: int
    levels: int  # of the table that are trained
    rigid: Array  # [rays, 6] for each ray's gradient, or empty if the poses are fixed
    sampled: tuple[Array, ...]  # receives each ray's pixel, tile, importance weight and row of the batch
    table_moments: Array
    network_moments: Array
    tile_errors: Array
    pose_gradient: Array
    gains: Array
    gain_gradient: Array
    means: Array  # [2] the colour loss and the distortion loss


@stage
def step(job: StepJob, update: Update, out: Array, numbers: tuple, scratch: Scratch, lists: Lists) -> bool:
    """Do this thread's share of a step. Returns False if another thread is late, and it must be called again.

    `numbers` are the two learning rates and the distortion loss's weight. Nothing is updated if a task's samples did
    not fit, or its gradient is not finite.
    """
    counts = job.saved.counts
    while True:
        task = fetch_add(job.counters[STARTED])
        if task >= len(counts):
            break
        _forward_and_backward(job, task, update, out, numbers[2], scratch)
        fetch_add(job.counters[FINISHED])
    if not training.all_finished(job):
        return False
    for task in range(len(counts)):
        if counts[task, SAVED] < 0 or counts[task, NOT_FINITE]:
            return True
    while True:
        task = fetch_add(job.counters[UPDATING])
        if task >= OTHER_UPDATES + len(job.counts):
            break
        _update(job, task, update, out, numbers, scratch, lists)
    return True


@stage
def _update(
    job: StepJob, task: int, update: Update, out: Array, numbers: tuple, scratch: Scratch, lists: Lists
) -> None:
    if task == _NETWORKS:
        _update_networks(job, update.network_moments, numbers[1], scratch)
    elif task == _RAYS:
        _record_rays(update, update.sampled[3], out, numbers[2])
    else:
        index = len(job.counts) - 1 - (task - OTHER_UPDATES)  # the largest first
        parts = len(job.counts) // LEVELS
        if index >= update.levels * parts:
            return
        count = scatter(job.net, index, parts, job.saved, scratch, lists, 0)
        first = job.net.hashing[index // parts, 4]
        table, moments = job.net.table[first:], update.table_moments[first:]
        rmsprop.set_slots(lists, count, False)
        rmsprop.step_entries(table, moments, lists, count, numbers[0], 1.0)


@stage
def _forward_and_backward(
    job: StepJob, task: int, update: Update, out: Array, distortion_weight: float, scratch: Scratch
) -> None:
    batch = update.sampled[3]
    total = _F(0)
    start, stop = training.begin_task(job, task, len(batch))
    sample_rows(update.images, update.tiles, update.key, start, stop, update.sampled)
    for first in range(start, stop, GROUP):
        rays, rendered = batch[first : min(first + GROUP, stop)], out[first : min(first + GROUP, stop)]
        rigid = update.rigid[first : first + len(rays)]
        rigid[:] = 0
        place, kept = training.trace_group(job, task, rays, rendered, scratch)
        if kept < 0:
            return
        for ray in range(len(rays)):
            row, upstream = rays[ray], scratch.upstream[ray]
            error = _F(0)
            share = row[column.WEIGHT] / _F(len(batch))
            upstream[OPACITY] = upstream[STEP_SUM] = 0
            upstream[DISTORTION] = share * distortion_weight
            for channel in range(3):
                behind, truth = row[column.BACKGROUND + channel], row[column.COLOUR + channel]
                gain = update.gains[int(row[column.IMAGE]), channel] if len(update.gains) else _F(1)
                residual = gain * rendered[ray, channel] + (_F(1) - rendered[ray, OPACITY]) * behind - truth
                if len(update.gains) and truth > column.CLIPPED:
                    residual = min(residual, _F(0))
                slope = share * _F(2 / 3) * residual
                upstream[channel] = slope * gain
                upstream[OPACITY] -= slope * behind
                rendered[ray, channel] *= slope  # now the gradient for the gain
                error += residual * residual
            rendered[ray, _ERROR] = error * _F(1 / 3) * _F(row[column.WEIGHT] > 0)
            total += error
        training.backward_group(job, task, place, kept, rigid, scratch)
    for index in range(WEIGHTS):  # the first layer's gradient has every feature's gradient as a factor
        total += job.saved.network[task, index]
    job.saved.counts[task, NOT_FINITE] = not abs(total) < np.inf  # `isfinite` is optimised away


@stage
def _update_networks(job: StepJob, moments: Array, rate: float, scratch: Scratch) -> None:
    sums = job.saved.network
    total, gradient = sums[0], sums[1]
    for task in range(1, len(sums)):
        for index in range(WEIGHTS):
            total[index] += sums[task, index]
    for index in range(WEIGHTS):
        gradient[index] = total[network.SUM_OF[index]]
    muon.step(job.net.weights, moments, gradient, rate, scratch.muon)
    for index in range(WEIGHTS):
        job.transposed[index] = job.net.weights[network.TRANSPOSING[index]]


@stage
def _record_rays(update: Update, batch: Array, out: Array, distortion_weight: float) -> None:
    colour = distortion = 0.0
    for ray in range(len(batch)):
        row = batch[ray]
        tile, error = int(row[column.TILE]), out[ray, _ERROR]
        colour += row[column.WEIGHT] * error
        distortion += row[column.WEIGHT] * out[ray, DISTORTION] * distortion_weight
        for axis in range(6 if len(update.rigid) else 0):
            update.pose_gradient[int(row[column.IMAGE]), axis] += update.rigid[ray, axis]
        for channel in range(3 if len(update.gains) else 0):
            update.gain_gradient[int(row[column.IMAGE]), channel] += out[ray, channel]
        if ray + 1 == len(batch) or batch[ray + 1, column.TILE] != tile:
            update.tile_errors[tile] += _F(column.TILE_MOMENTUM) * (error - update.tile_errors[tile])
    update.means[0], update.means[1] = colour / len(batch), distortion / len(batch)
