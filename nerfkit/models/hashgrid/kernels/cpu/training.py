"""The forward and backward passes of training, each as one call from every thread.

Threads take tasks from a shared counter. A task is a part of the batch, so nothing needs a lock, and no result depends
on the thread that computed it.
"""

from typing import Any, NamedTuple

from nerfkit.compute.jit import Array, stage
from nerfkit.compute.vectors import Code, Memory, Value, emitted, fetch_add

from ..types import GRADIENT_COLUMNS
from . import estimator
from .layout import TRACED_COLUMNS, MarchedField, SavedSamples, Scratch


class StepJob(NamedTuple):
    """What all the threads share, and what lasts from step to step."""

    field: MarchedField
    time_to_live: Array
    shares: Array  # [tasks + 1] how far through the batch each task begins
    saved: SavedSamples
    sums: Array  # [tasks, WEIGHTS] the networks' gradient
    counters: Array  # [3, 8] int64, 0 at the start of a pass


@stage
def rays_of(job: StepJob, task: int, rays: int) -> tuple[int, int]:
    """Return the first of a task's rays, and their end."""
    return int(job.shares[task] * rays), int(job.shares[task + 1] * rays)


@stage
def trace_task(job: StepJob, task: int, rays: Array, traced: Array, scratch: Scratch) -> None:
    start, stop = rays_of(job, task, len(rays))
    estimator.trace(job.field, scratch, rays, start, stop, traced, job.saved, task)
    estimator.renew_cells(job.saved, task, job.field.marching.side, job.time_to_live)


@stage
def forward(job: StepJob, rays: Array, traced: Array, scratch: Scratch) -> None:
    """Estimate rays in [R, TRACED_COLUMNS] `traced`, and save the kept samples with their features."""
    while True:
        task = fetch_add(job.counters)
        if task >= len(job.sums):
            return
        trace_task(job, task, rays, traced, scratch)


@stage
def backward(job: StepJob, traced: Array, upstream: Array, rigid: Array | None, scratch: Scratch) -> None:
    """Find the gradients of the saved features, each task's for the networks, and the rays' unless `rigid` is None."""
    while True:
        task = fetch_add(job.counters)
        if task >= len(job.sums):
            return
        start, stop = rays_of(job, task, len(traced))
        _set_upstream(traced, upstream, start, stop)
        estimator.backward(job.field, scratch, job.saved, task, traced, job.sums[task], rigid)


@emitted
def _set_upstream(code: Code, traced: Any, upstream: Memory, start: Value, stop: Value) -> None:
    with code.loop(stop - start) as index:
        given = upstream + (start + index) * GRADIENT_COLUMNS
        row = traced + (start + index) * TRACED_COLUMNS
        estimator.set_upstream(row, [given[column] for column in range(GRADIENT_COLUMNS)])
