"""Keeping the hash model's occupancy grid close around its density.

Each cell has a life, which falls by one every round. Training renews it whenever a sample there gives a
pixel some of its colour. A cell that is about to die, or lies beside a living one, is asked for its density
at a random point, and lives on if it has some. So hidden parts stay, and a part cut too close grows back.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from nerfkit.host.team import Team
from nerfkit.kernels import Marching, Tracer, Work
from nerfkit.kernels.hash_types import LEASE
from nerfkit.render.occupancy import Occupancy

_FAINT = 0.015  # a sample's optical thickness that does not count as density
_PROBES_AT_ONCE = 1 << 19


class Upkeep:
    def __init__(self, bounds: Occupancy, life: Tensor | None = None) -> None:
        """Nothing outside `bounds` is ever occupied. `life` is an earlier Upkeep's, which may have been refined."""
        self.bounds = bounds
        self.life = bounds.cells.to(torch.uint8) * LEASE if life is None else life
        self._allowed = _split(bounds.cells, len(self.life) // len(bounds.cells))

    @property
    def side(self) -> float:
        return self.bounds.side * len(self.bounds.cells) / len(self.life)

    def grid(self) -> Occupancy:
        return replace(self.bounds, cells=self._allowed & self.life.bool(), side=self.side)

    def refine(self) -> None:
        """Halve the cells."""
        self.life, self._allowed = _split(self.life, 2), _split(self._allowed, 2)

    def age(
        self,
        tracer: Tracer,
        marching: Marching,
        random: np.random.Generator,
        work: Work,
        grow: bool,
        team: Team,
    ) -> None:
        """One round. The ranks share the asking, and end with the same cells."""
        asked = (_grown(self.life.bool()) if grow else self.life.bool()) & self._allowed
        self.life.clamp_(min=1).sub_(1)
        for cells in (asked & ~self.life.bool()).nonzero().split(_PROBES_AT_ONCE):
            within = torch.from_numpy(random.random(cells.shape, np.float32)).to(cells.device)
            cells, within = cells[team.rank :: team.size], within[team.rank :: team.size]
            dense = tracer.logits((cells + within) * self.side, work) > math.log(_FAINT / marching.fog)
            self.life[cells[dense].unbind(dim=1)] = LEASE
        team.max_(self.life)


def _split(cells: Tensor, factor: int) -> Tensor:
    for axis in (2, 1, 0):
        cells = cells.repeat_interleave(factor, dim=axis)
    return cells


def _grown(cells: Tensor) -> Tensor:
    """With the six neighbours of each."""
    grown = cells.clone()
    for axis, size in enumerate(cells.shape):
        for start in (0, 1):
            grown.narrow(axis, start, size - 1).bitwise_or_(cells.narrow(axis, 1 - start, size - 1))
    return grown
