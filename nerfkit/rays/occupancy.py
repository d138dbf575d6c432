"""The grid that says where a model may have density, and keeping it up to date. Space outside it is empty."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.rays import Rays, camera_rays
from nerfkit.host.process_group import ProcessGroup
from nerfkit.rays import sampling
from nerfkit.rays.space import Space

_WORLD = Space()
_MAX_PROBES = 8  # in one stretch
_PROBES_AT_ONCE = 1 << 19


@dataclass(frozen=True)
class OccupancyGrid:
    cells: Tensor  # [X, Y, Z] bool, whose outermost layer is empty
    low: Tensor  # [3] the corner of cell (0, 0, 0)
    side: float  # of a cell

    @classmethod
    def around(
        cls, cameras: Sequence[Camera], near: float, far: float, resolution: int, space: Space = _WORLD
    ) -> "OccupancyGrid":
        """Make a full grid that holds every sample of these cameras, with `resolution` cells on its longest side."""
        corners = []
        for camera in cameras:
            # With distortion, the middle of an edge may reach farther than its ends. A fisheye's samples end on
            # a sphere, any part of which may.
            count = 33 if camera.lens.fisheye else 3
            columns = torch.linspace(0, camera.width - 1, count).long()
            rows = torch.linspace(0, camera.height - 1, count).long()
            rays = space.rays(camera_rays(camera, (rows[:, None] * camera.width + columns).ravel()))
            corners.append(rays.at(torch.tensor([near, far]).expand(count**2, 2)).flatten(0, 1))
        low, high = torch.cat(corners).aminmax(dim=0)
        side = float((high - low).max()) / resolution
        shape = ((high - low) / side).long() + 1
        return cls(F.pad(torch.ones(shape.tolist(), dtype=torch.bool), (1,) * 6), low - side, side)

    def full(self) -> "OccupancyGrid":
        """Return the same grid with every cell occupied, but for its outermost layer."""
        return replace(self, cells=F.pad(torch.ones_like(self.cells[1:-1, 1:-1, 1:-1]), (1,) * 6))

    def to(self, device: torch.device) -> "OccupancyGrid":
        return OccupancyGrid(self.cells.to(device), self.low.to(device), self.side)

    @property
    def volume(self) -> float:
        """The volume of the occupied cells."""
        return int(self.cells.count_nonzero()) * self.side**3

    def holds(self, rays: Rays, depths: Tensor) -> Tensor:
        """Return [R, S] bool: whether each sample lies in an occupied cell."""
        return sampling.occupied(self.cells, self.low, self.side, rays, depths[:, None])

    def contains(self, points: Tensor) -> Tensor:
        """Return [N] bool: whether each point lies in an occupied cell."""
        return self.holds(Rays(points, points), torch.zeros_like(points[:, :1]))[:, 0]

    def probes(self, edges: Tensor) -> Tensor:
        """Return [P, S] depths, about a cell apart, within each stratum between [S + 1] edges."""
        lengths = edges.diff()
        count = min(_MAX_PROBES, math.ceil(float(lengths.max()) / self.side))
        return edges[:-1] + lengths * (torch.arange(count, device=edges.device)[:, None] + 0.5) / count

    def box_depths(self, rays: Rays) -> tuple[Tensor, Tensor]:
        """Return the [R] depths at which each ray enters and leaves the grid. A ray that misses leaves first."""
        high = self.low + self.side * torch.tensor(self.cells.shape, device=self.low.device)
        return rays.box_depths(self.low, high)

    def state(self) -> dict[str, Tensor]:
        bits = torch.from_numpy(np.packbits(self.cells.cpu().numpy()))
        side = torch.tensor([self.side], dtype=torch.float64)
        return {"bits": bits, "shape": torch.tensor(self.cells.shape), "low": self.low.clone(), "side": side}

    @classmethod
    def from_state(cls, state: dict[str, Tensor]) -> "OccupancyGrid":
        shape = state["shape"].tolist()
        cells = np.unpackbits(state["bits"].numpy())[: np.prod(shape)].reshape(shape).astype(bool)
        return cls(torch.from_numpy(cells), state["low"], float(state["side"]))


class OccupancyUpdater:
    """Keeps a grid close around a model's density, by a time to live for each cell.

    It falls by one in each update, and training renews it wherever it meets density. So a large network need not be
    asked about every cell, which would cost more than the grid saves.
    """

    def __init__(self, bounds: OccupancyGrid, lifetime: int, time_to_live: Tensor | None = None) -> None:
        """Nothing outside `bounds` is ever occupied. A `time_to_live` to start from may have smaller cells."""
        self.bounds = bounds
        self._lifetime = lifetime
        first = bounds.cells * lifetime if time_to_live is None else time_to_live
        self.time_to_live = first.to(bounds.cells.device, torch.uint8)
        self._allowed = _split(bounds.cells, len(self.time_to_live) // len(bounds.cells))
        if self._allowed.shape != self.time_to_live.shape:
            raise ValueError("the cells' times to live do not fit the grid")

    @property
    def side(self) -> float:
        return self.bounds.side * len(self.bounds.cells) / len(self.time_to_live)

    def grid(self, margin: bool = False) -> OccupancyGrid:
        """Return the living cells. With `margin`, their 26 neighbours are occupied too."""
        cells = self._allowed & self.time_to_live.bool()
        if margin:
            cells = self._allowed & F.max_pool3d(cells[None].float(), 3, stride=1, padding=1)[0].bool()
        return replace(self.bounds, cells=cells, side=self.side)

    def subdivide(self) -> None:
        """Halve the cells."""
        self.time_to_live, self._allowed = _split(self.time_to_live, 2), _split(self._allowed, 2)

    def renew(self, rays: Rays, depths: Tensor, dense: Tensor) -> None:
        """Renew the cells of the [R, S] samples that are `dense`, without reading anything back from a GPU."""
        cells = sampling.cell_indices(self.time_to_live.shape, self.bounds.low, self.side, rays, depths)
        # The other samples go to cell 0, which is in the grid's empty outer layer.
        self.time_to_live.view(-1).index_fill_(0, (cells * dense).flatten().long(), self._lifetime)

    def synchronize(self, world: ProcessGroup) -> Tensor:
        """Take in what the other ranks have met, and return `time_to_live`."""
        return world.max_(self.time_to_live)

    def update(
        self,
        world: ProcessGroup,
        is_dense: Callable[[Tensor], Tensor] | None = None,
        grow: bool = False,
        seed: Any = 0,
    ) -> None:
        """Age the cells. Every rank must call it, and all end with the same.

        `is_dense` is asked about a random point, measured from the grid's corner, in each cell that is about to die,
        and under `grow` in each beside a living one. So hidden parts stay, and a part cut too close grows back.
        """
        alive = self.synchronize(world).bool()
        random = np.random.default_rng(seed)
        self.time_to_live.clamp_(min=1).sub_(1)
        if is_dense is None:
            return
        asked = (_dilated(alive) if grow else alive) & self._allowed & ~self.time_to_live.bool()
        for cells in asked.nonzero().split(_PROBES_AT_ONCE):
            within = torch.from_numpy(random.random(cells.shape, np.float32)).to(cells.device)
            cells, within = cells[world.rank :: world.size], within[world.rank :: world.size]
            self.time_to_live[cells[is_dense((cells + within) * self.side)].unbind(dim=1)] = self._lifetime
        self.synchronize(world)


def _split(cells: Tensor, factor: int) -> Tensor:
    for axis in (2, 1, 0):
        cells = cells.repeat_interleave(factor, dim=axis)
    return cells


def _dilated(cells: Tensor) -> Tensor:
    """Return the cells, and the six neighbours of each."""
    grown = cells.clone()
    for axis, size in enumerate(cells.shape):
        for start in (0, 1):
            grown.narrow(axis, start, size - 1).bitwise_or_(cells.narrow(axis, 1 - start, size - 1))
    return grown
