"""Looking samples up in a grid."""

import torch
from torch import Tensor

from nerfkit.cameras.rays import Rays


def cell_indices(shape: torch.Size, low: Tensor, side: float, rays: Rays, depths: Tensor) -> Tensor:
    """[R, S] flat int32 indices. A sample outside the grid falls in the nearest cell."""
    origins, steps = (rays.origins.detach() - low) / side, rays.directions.detach() / side
    index = torch.zeros(depths.shape, dtype=torch.int32, device=depths.device)
    for axis, size in enumerate(shape):
        along = torch.addcmul(origins[:, axis, None], steps[:, axis, None], depths)
        index.mul_(size).add_(along.nan_to_num_().clamp_(0, size - 1).int())
    return index
