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
from nerfkit.render.classic import ClassicModel, Piece
from nerfkit.render.sampling import interval_lengths

RESOLUTION = 96
_SCOUT_EVERY = 16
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

    def scouts(self, count: int, step: int) -> Tensor:
        return (torch.arange(count, device=self.quiet.device) + step) % _SCOUT_EVERY == 0

    def observe(self, rays: Rays, piece: Piece) -> None:
        rays = rays.take(piece.rays)
        lengths = interval_lengths(piece.depths, rays.directions).clamp(min=self._step)
        dense = piece.density.detach() * lengths > _FAINT
        self.quiet.view(-1)[self._grid.cell_of(rays, piece.depths)[dense]] = 0

    def finish_step(self, step: int, rays_per_step: int) -> None:
        """Call after each step whose rays came from whole images."""
        if step % max(1, _RAYS_PER_ROUND // rays_per_step):
            return
        inner = self.quiet[1:-1, 1:-1, 1:-1] < _PATIENCE
        if inner.any():  # a model that has lost all its density needs the room to find it again
            beside = F.max_pool3d(inner[None].float(), 3, stride=1, padding=1)[0].bool()
            self._model.occupancy = replace(self._grid, cells=F.pad(beside, (1,) * 6))
        self.quiet.clamp_(max=_PATIENCE).add_(1)
