"""Models as a user would write them."""

import torch
import torch.nn.functional as F
from torch import nn

import nerfkit


class Voxels(nn.Module):
    def __init__(self, side=16):
        super().__init__()
        self.grid = nn.Parameter(0.01 * torch.randn(1, 4, side, side, side))
        self.tied = self.grid

    def forward(self, points, directions):
        values = F.grid_sample(self.grid, points.view(1, -1, 1, 1, 3) / 1.5, align_corners=True).view(4, -1)
        return 10 * F.softplus(values[0] - 3), values[1:].T.sigmoid()


class Whole(nerfkit.Model):
    """It has a sampler, a loss, learning rates and a callback of its own."""

    def __init__(self):
        super().__init__()
        self.voxels, self.gain = Voxels(), nn.Parameter(torch.ones(()))
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, points, directions):
        density, colour = self.voxels(points, directions)
        return density, colour * self.gain

    def get_outputs(self, batch):
        rays = batch.origins, batch.directions, self.near, self.far
        return nerfkit.render_field(self, *rays, samples=24, background=batch.background)

    def get_loss_dict(self, output, batch):
        return super().get_loss_dict(output, batch) | {
            "smooth": 1e-4 * self.voxels.grid.diff().square().mean()
        }

    def get_param_groups(self):
        return [{"params": self.voxels.parameters()}, {"params": self.gain, "lr": 0.0}]

    def after_step(self, step):
        self.steps.fill_(step)
