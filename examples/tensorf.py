"""A field of your own in one file: the vector-matrix decomposition of TensoRF (Chen et al., 2022).

nerfkit train --datadir builtin:ship --model examples/tensorf.py:TensoRF --lrate 0.02 --N_iters 2000
nerfkit eval logs/ship-TensoRF --model examples/tensorf.py:TensoRF
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class TensoRF(nn.Module):
    """Features are products of a plane and the line across it. The scene must lie within `radius` of the origin."""

    def __init__(self, resolution: int = 96, rank: int = 16, radius: float = 1.5) -> None:
        super().__init__()
        self.radius, self.density_rank = radius, rank // 4
        self.planes = nn.Parameter(0.1 * torch.randn(3, rank, resolution, resolution))
        self.lines = nn.Parameter(0.1 * torch.randn(3, rank, resolution, 1))
        inputs = 3 * (rank - self.density_rank) + 3
        self.colour = nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, 3), nn.Sigmoid())

    def forward(self, points: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        """Return [N] densities and [N, 3] colours, for [N, 3] points and unit directions."""
        x, y, z = (points / self.radius).T
        zero = torch.zeros_like(x)
        on_planes = torch.stack([torch.stack(pair, dim=1) for pair in ((x, y), (x, z), (y, z))])  # [3, N, 2]
        on_lines = torch.stack([torch.stack([zero, across], dim=1) for across in (z, y, x)])
        planes = F.grid_sample(self.planes, on_planes[:, None], align_corners=True)[:, :, 0]  # [3, rank, N]
        features = planes * F.grid_sample(self.lines, on_lines[:, None], align_corners=True)[:, :, 0]
        density = 25 * F.softplus(features[:, : self.density_rank].sum(dim=(0, 1)) - 4)
        appearance = features[:, self.density_rank :].flatten(0, 1).T
        return density, self.colour(torch.cat([appearance, directions], dim=1))
