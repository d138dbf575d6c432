"""Occupancy learned during training, for scenes whose pictures give no hull.

Asking so large a network about every cell would cost more than it saves, so the evidence is the
samples that training evaluates anyway. A cell is skipped once no density has been met in or beside
it for a while. A few scout rays in each batch ignore the grid, which lets a cell come back.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from nerfkit.cameras.rays import Rays
from nerfkit.host.team import Team
from nerfkit.kernels import sampling
from nerfkit.render.classic import ClassicModel

RESOLUTION = 96
SCOUT_EVERY = 16
_RAYS_PER_ROUND = 32_768
_PATIENCE = 4  # rounds without density before a cell is skipped
_FAINT = 0.01  # an optical thickness, over one coarse step, that does not count as density


class Pruner:
    def __init__(self, model: ClassicModel, quiet: Tensor | None = None) -> None:
        """`quiet` is the count of rounds since each cell last showed density, from an earlier Pruner."""
        assert model.occupancy is not None
        self._model, self._grid = model, model.occupancy
        self._step = (model.far - model.near) / model.sampling.N_samples
        cells = self._grid.cells
        self.quiet = torch.zeros_like(cells, dtype=torch.uint8) if quiet is None else quiet.to(cells.device)

    def scouts(self, rays: Tensor, step: int) -> Tensor:
        """[R] bool, for indices into the batch."""
        return (rays + step) % SCOUT_EVERY == 0

    def observe(self, rays: Rays, depths: Tensor, density: Tensor) -> None:
        """[R, S], [R, S]. Like `finish_step`, it reads nothing back from a card."""
        lengths = sampling.interval_lengths(depths, rays.directions).clamp(min=self._step)
        dense = density.detach() * lengths > _FAINT
        # The other samples go to cell 0, which is in the grid's empty outer layer.
        self.quiet.view(-1).index_fill_(0, (self._grid.cell_of(rays, depths) * dense).flatten().long(), 0)

    def pool(self, team: Team) -> None:
        """Take in what the other ranks have seen."""
        team.min_(self.quiet)

    def finish_step(self, step: int, rays_per_step: int, team: Team) -> None:
        """Call after each step whose rays came from whole images."""
        if step % max(1, _RAYS_PER_ROUND // rays_per_step):
            return
        self.pool(team)
        assert self._model.occupancy is not None
        inner = self.quiet[1:-1, 1:-1, 1:-1] < _PATIENCE
        beside = F.pad(F.max_pool3d(inner[None].float(), 3, stride=1, padding=1)[0].bool(), (1,) * 6)
        # A model that has lost all its density needs the room to find it again.
        self._model.occupancy = replace(
            self._grid, cells=torch.where(inner.any(), beside, self._model.occupancy.cells)
        )
        self.quiet.clamp_(max=_PATIENCE).add_(1)
