"""The grid that says where a model may have density. Space outside it is empty."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.rays import Rays, camera_rays
from nerfkit.kernels import cell_indices
from nerfkit.render.space import Space

_WORLD = Space()
_MOST_PROBES = 8  # in one stretch


@dataclass(frozen=True)
class Occupancy:
    cells: Tensor  # [X, Y, Z] bool, whose outermost layer is empty
    low: Tensor  # [3] the corner of cell (0, 0, 0)
    side: float  # of a cell

    @classmethod
    def around(
        cls, cameras: Sequence[Camera], near: float, far: float, resolution: int, space: Space = _WORLD
    ) -> "Occupancy":
        """A full grid that holds every sample of these cameras, with `resolution` cells on its longest side."""
        corners = []
        for camera in cameras:
            # With a lens, the middle of an edge may reach farther than its ends.
            columns, rows = (torch.linspace(0, size - 1, 3).long() for size in (camera.width, camera.height))
            rays = space.rays(camera_rays(camera, (rows[:, None] * camera.width + columns).ravel()))
            corners.append(rays.at(torch.tensor([near, far]).expand(9, 2)))
        low, high = torch.cat(corners).flatten(0, 1).aminmax(dim=0)
        side = float((high - low).max()) / resolution
        shape = ((high - low) / side).long() + 1
        return cls(F.pad(torch.ones(shape.tolist(), dtype=torch.bool), (1,) * 6), low - side, side)

    def to(self, device: torch.device) -> "Occupancy":
        return Occupancy(self.cells.to(device), self.low.to(device), self.side)

    @property
    def volume(self) -> float:
        """Of the occupied cells."""
        return int(self.cells.count_nonzero()) * self.side**3

    def cell_of(self, rays: Rays, depths: Tensor) -> Tensor:
        """[R, S] flat indices. A sample outside the grid falls in its empty outer layer."""
        return cell_indices(self.cells.shape, self.low, self.side, rays, depths)

    def holds(self, rays: Rays, depths: Tensor) -> Tensor:
        """[R, S] bool: whether each sample lies in an occupied cell."""
        return self.cells.view(-1).index_select(0, self.cell_of(rays, depths).view(-1)).view(depths.shape)

    def probes(self, edges: Tensor) -> Tensor:
        """[P, S] depths, spread over each stretch between [S + 1] others."""
        lengths = edges.diff()
        count = min(_MOST_PROBES, math.ceil(float(lengths.max()) / self.side))
        return edges[:-1] + lengths * (torch.arange(count, device=edges.device)[:, None] + 0.5) / count

    def touches(self, rays: Rays, edges: Tensor) -> Tensor:
        """[R, S] bool: whether each stretch between [S + 1] depths meets an occupied cell."""
        probes = self.probes(edges)
        held = self.holds(rays, probes.view(1, -1).expand(len(rays.origins), -1))
        return held.view(-1, *probes.shape).amax(dim=1)

    def box_depths(self, rays: Rays) -> tuple[Tensor, Tensor]:
        """[R] depths at which each ray enters and leaves the grid. A ray that misses leaves first."""
        high = self.low + self.side * torch.tensor(self.cells.shape, device=self.low.device)
        directions = torch.where(rays.directions == 0, 1e-20, rays.directions)  # avoids 0 / 0 on a face
        first, second = (self.low - rays.origins) / directions, (high - rays.origins) / directions
        return torch.minimum(first, second).amax(dim=1), torch.maximum(first, second).amin(dim=1)

    def state(self) -> dict[str, Tensor]:
        bits = torch.from_numpy(np.packbits(self.cells.cpu().numpy()))
        side = torch.tensor([self.side], dtype=torch.float64)
        return {"bits": bits, "shape": torch.tensor(self.cells.shape), "low": self.low.clone(), "side": side}

    @classmethod
    def from_state(cls, state: dict[str, Tensor]) -> "Occupancy":
        shape = state["shape"].tolist()
        cells = np.unpackbits(state["bits"].numpy())[: np.prod(shape)].reshape(shape).astype(bool)
        return cls(torch.from_numpy(cells), state["low"], float(state["side"]))
