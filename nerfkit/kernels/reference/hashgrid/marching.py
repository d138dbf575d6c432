"""Evenly spaced samples, in the occupied cells only.

R  rays      S  steps      N  samples, packed ray after ray and near to far
"""

from typing import NamedTuple

import torch
from torch import Tensor

from nerfkit.kernels.hash_types import Marching, Shots


class Marched(NamedTuple):
    rays: Tensor  # [N]
    ranks: Tensor  # [N] each sample's place among its ray's
    points: Tensor  # [N, 3] measured from the grid's corner


def march(shots: Shots, cells: Tensor, marching: Marching) -> Marched:
    starts, directions = shots.origins - shots.origins.new_tensor(marching.low), shots.directions
    inverse = 1 / torch.where(directions == 0, 1e-20, directions)  # avoids 0 / 0 on a face
    one, other = -starts * inverse, (starts.new_tensor(cells.shape) * marching.side - starts) * inverse
    enter = torch.minimum(one, other).amax(dim=1).clamp(min=marching.near)
    leave = torch.maximum(one, other).amin(dim=1).clamp(max=marching.far)

    crossing = (enter < leave).nonzero()[:, 0]
    step = marching.spacing / directions[crossing].norm(dim=1)  # in depth
    enter = enter[crossing] + shots.dice[crossing, 0] * step
    counts = ((leave[crossing] - enter) / step).ceil()
    first, stride = (
        starts[crossing] + enter[:, None] * directions[crossing],
        step[:, None] * directions[crossing],
    )

    steps = torch.arange(int(counts.max()) if len(counts) else 0, device=cells.device).float()
    flat = torch.zeros(len(crossing), len(steps), dtype=torch.int32, device=cells.device)
    for axis, size in enumerate(cells.shape):
        along = torch.addcmul(first[:, axis, None], stride[:, axis, None], steps).mul_(1 / marching.side)
        flat.mul_(size).add_(along.clamp_(0, size - 1).int())
    occupied = cells.reshape(-1)[flat] & (steps < counts[:, None])  # [R, S]
    rays, taken = occupied.nonzero().unbind(dim=1)
    ranks = torch.arange(len(rays), device=cells.device) - torch.searchsorted(
        rays.contiguous(), rays.contiguous()
    )
    return Marched(crossing[rays], ranks, first[rays] + stride[rays] * steps[taken, None])
