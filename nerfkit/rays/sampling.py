"""Stratified and importance sampling along rays, and looking samples up in an occupancy grid.

R  rays      S  stratified samples      K  importance samples
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from nerfkit.cameras.rays import Rays

FLOOR = 1e-5  # added to every weight, so that an empty ray samples evenly
LAST_INTERVAL = 1e10  # the last sample stands for all that lies behind it


def even_depths(near: float, far: float, count: int, in_disparity: bool) -> Tensor:
    """Return [S] evenly spaced depths from `near` to `far`."""
    t = torch.linspace(0, 1, count)
    return 1 / ((1 - t) / near + t / far) if in_disparity else near * (1 - t) + far * t


def strata(depths: Tensor) -> Tensor:
    """Return the [S + 1] edges of the intervals that are nearest to each of [S] depths."""
    return torch.cat([depths[:1], _midpoints(depths), depths[-1:]])


def jittered(depths: Tensor, uniform: Tensor) -> Tensor:
    """Return [R, S] depths: each of [S] moved within its stratum by [R, S] numbers in [0, 1)."""
    edges = strata(depths)
    return edges[:-1] + edges.diff() * uniform


def importance_depths(depths: Tensor, weights: Tensor, uniform: Tensor) -> Tensor:
    """Turn [R, K] numbers in [0, 1] into [R, K] depths, distributed as the inner ones of [R, S] weights."""
    edges = _midpoints(depths)  # [R, S - 1]
    mass = weights[:, 1:-1] + FLOOR
    cdf = F.pad((mass / mass.sum(dim=1, keepdim=True)).cumsum(dim=1), (1, 0))  # [R, S - 1]
    above = torch.searchsorted(cdf, uniform.contiguous(), right=True)
    below, above = above - 1, above.clamp(max=cdf.shape[1] - 1)
    start, low = cdf.gather(1, below), edges.gather(1, below)
    span = cdf.gather(1, above) - start
    # A bin with next to no mass would divide by rounding error, so its samples sit at its edge.
    return low + (uniform - start) / torch.where(span < FLOOR, 1, span) * (edges.gather(1, above) - low)


def interval_lengths(depths: Tensor, directions: Tensor, last: float = LAST_INTERVAL) -> Tensor:
    """Return the [R, S] distance from each sample to the next, along rays with [R, 3] directions."""
    return F.pad(depths.diff(dim=1), (0, 1), value=last) * directions.norm(dim=1, keepdim=True)


def cell_indices(shape: torch.Size, low: Tensor, side: float, rays: Rays, depths: Tensor) -> Tensor:
    """Return the [R, S] flat int32 indices of samples in a grid. One outside it falls in the nearest cell."""
    origins, steps = (rays.origins.detach() - low) / side, rays.directions.detach() / side
    index = torch.zeros(depths.shape, dtype=torch.int32, device=depths.device)
    for axis, size in enumerate(shape):
        along = torch.addcmul(origins[:, axis, None], steps[:, axis, None], depths)
        index.mul_(size).add_(along.nan_to_num_().clamp_(0, size - 1).int())
    return index


def occupied(cells: Tensor, low: Tensor, side: float, rays: Rays, probes: Tensor) -> Tensor:
    """Return [R, S] bool: whether any of a sample's probes, at [R, P, S] depths, is in an occupied cell."""
    indices = cell_indices(cells.shape, low, side, rays, probes.flatten(1))
    return cells.view(-1).index_select(0, indices.view(-1)).view(probes.shape).amax(dim=1)


def _midpoints(depths: Tensor) -> Tensor:
    return 0.5 * (depths[..., 1:] + depths[..., :-1])
