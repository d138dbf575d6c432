"""Rendering an image's rays, and querying densities. Threads take tasks from a shared counter until none is left."""

from nerfkit.compute.jit import Array, stage
from nerfkit.compute.vectors import fetch_add

from ..types import HashNet, Marching
from . import network
from .compositing import composite, find_middles, thin
from .encoding import log_densities
from .layout import BLOCK, GROUP, Scratch
from .marching import Grids, advance, launch

_TASK_POINTS = 16 * BLOCK


@stage
def trace(
    net: HashNet, grids: Grids, marching: Marching, rays: Array, out: Array, scratch: Scratch
) -> tuple[int, int]:
    """Render a group of rays to `out`. Returns the samples kept, or -1 if they do not fit, and evaluated."""
    live = launch(rays, grids, marching, scratch)
    kept = evaluated = 0
    while live:
        if kept + 2 * BLOCK > len(scratch.rows):
            return -1, 0
        live, count = advance(grids, scratch, live, kept)
        log_densities(net, scratch, kept, count)
        kept = thin(marching, scratch, kept, count)
        evaluated += count
    network.view_terms(net.weights, scratch, len(rays))
    network.colour(net.weights, scratch, 0, kept)
    composite(scratch, kept, out)
    return kept, evaluated


@stage
def find_logits(net: HashNet, points: Array, out: Array, scratch: Scratch, counter: Array) -> None:
    while True:
        task = fetch_add(counter) * _TASK_POINTS
        if task >= len(points):
            return
        for first in range(task, min(task + _TASK_POINTS, len(points)), BLOCK):
            count = min(BLOCK, len(points) - first)
            for index in range(count):
                for axis in range(3):
                    scratch.points[axis, index] = points[first + index, axis]
            log_densities(net, scratch, 0, count)
            for index in range(count):
                out[first + index] = scratch.thickness[index]


@stage
def render(
    net: HashNet, grids: Grids, marching: Marching, rays: Array, out: Array, scratch: Scratch, counter: Array
) -> tuple[int, int]:
    """Render groups of rays until none is left, and return this thread's totals of what `trace` counts."""
    all_kept = all_evaluated = 0
    while True:
        first = fetch_add(counter) * GROUP
        if first >= len(out):
            return all_kept, all_evaluated
        end = min(first + GROUP, len(out))
        kept, evaluated = trace(net, grids, marching, rays[first:end], out[first:end], scratch)
        if kept < 0:
            return -1, 0
        all_kept, all_evaluated = all_kept + kept, all_evaluated + evaluated
        find_middles(scratch, kept, out[first:end])
