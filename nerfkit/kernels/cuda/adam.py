"""Adam with clipping and loss scaling, all decided on the card. A step that is not finite changes nothing.

N  rows of 8 numbers
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from nerfkit.host.team import Team
from nerfkit.kernels.cuda.language import Ptr, kernel, programs
from nerfkit.kernels.types import LOSS_SCALE_STEPS

ROW, _BLOCK = tl.constexpr(8), tl.constexpr(128)


class Recipe(NamedTuple):
    decays: tuple[float, float]
    epsilon: float  # beside the root
    epsilon_squared: float  # under it
    corrects_bias: bool


class Group(NamedTuple):
    values: Tensor  # [N, 8]
    gradient: Tensor  # [N, 8] times the loss scale. A step leaves it 0.
    means: Tensor  # [N, 8], or only the rows of this rank's share. The rows may be any distance apart.
    squares: Tensor
    rate: Tensor  # [1]
    touched: Tensor | None = None  # [N] uint8. If it is given, the other rows are neither read nor changed.


class Adam:
    def __init__(self, recipe: Recipe, loss_scale: float | None, device: torch.device, team: Team) -> None:
        """`loss_scale` is the first, or None if the loss is not scaled."""
        self._recipe, self._scales_loss, self._team = recipe, loss_scale is not None, team
        self.scale = torch.full((1,), loss_scale or 1.0, device=device)
        # The count of good steps: in all, and in a row.
        self.steps, self.calm = (torch.zeros(1, device=device) for _ in range(2))

    def add_ranks(self, groups: Sequence[Group]) -> None:
        for group in groups:
            self._team.sum_(group.gradient)
            if group.touched is not None:
                self._team.max_(group.touched)

    def step(self, groups: Sequence[Group], clip: Tensor, loss: Tensor) -> Tensor:
        """`clip` is the [1] largest norm. Returns [1] bool: whether the step was taken. It can be captured."""
        recipe, sums = self._recipe, []
        for group in groups:
            count, marks, sparse = len(group.values), *_marks(group)
            sums.append(group.values.new_empty(programs(count, _BLOCK)))
            _squares[(len(sums[-1]),)](group.gradient, marks, self.scale, sums[-1], count, sparse)
        norm = torch.cat(sums).sum().sqrt()
        good = (norm + loss).isfinite().view(1)
        self.steps += good
        first, second = (
            1 - decay**self.steps if recipe.corrects_bias else good.float() for decay in recipe.decays
        )
        terms = torch.cat([good.float(), (clip / norm).clamp(max=1) / self.scale, first, second])
        for group in groups:
            count, owned = len(group.values), len(group.means)
            start = 0 if owned == count else self._team.share(count).start
            marks, sparse = _marks(group)
            tensors = group.values, group.gradient, marks, group.means, group.squares, group.rate, terms
            _update[(programs(count, _BLOCK),)](
                *tensors,
                count,
                start,
                owned,
                group.means.stride(0) // 8,
                *recipe.decays,
                *recipe[1:3],
                sparse,
            )
        if self._scales_loss:
            self.calm.add_(1).mul_(good)
            grows = self.calm >= LOSS_SCALE_STEPS
            self.scale.mul_((0.5 + 0.5 * good) * (1 + grows))
            self.calm.mul_(~grows)
        return good

    def share_out(self, groups: Sequence[Group]) -> None:
        """After a step, fetch the rows that other ranks updated."""
        for group in groups:
            if len(group.means) < len(group.values):
                self._team.complete_(group.values)


def _marks(group: Group) -> tuple[Tensor, bool]:
    return (group.gradient, False) if group.touched is None else (group.touched, True)


@kernel
def _squares(
    gradient: Ptr, touched: Ptr, scale: Ptr, sums: Ptr, count: tl.int32, SPARSE: tl.constexpr
) -> None:
    """A sum for each block. An atomic sum would differ in its last bits from rank to rank."""
    rows = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)[:, None]
    live = rows < count
    if SPARSE:
        live = tl.load(touched + rows, live, 0) != 0
    slope = tl.load(gradient + rows * ROW + tl.arange(0, ROW)[None, :], live, 0.0) / tl.load(scale)
    tl.store(sums + tl.program_id(0), tl.sum(slope * slope))


@kernel
def _update(
    values: Ptr,
    gradient: Ptr,
    touched: Ptr,
    means: Ptr,
    squares: Ptr,
    rate: Ptr,
    terms: Ptr,
    count: tl.int32,
    start: tl.int32,
    owned: tl.int32,
    apart: tl.int32,
    FIRST_DECAY: tl.constexpr,
    SECOND_DECAY: tl.constexpr,
    EPSILON: tl.constexpr,
    EPSILON_SQUARED: tl.constexpr,
    SPARSE: tl.constexpr,
) -> None:
    rows, columns = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)[:, None], tl.arange(0, ROW)[None, :]
    live = rows < count
    if SPARSE:
        live = tl.load(touched + rows, live, 0) != 0
    places, kept = rows * ROW + columns, (rows - start) * apart * ROW + columns
    mine = live & (rows >= start) & (rows < start + owned) & (tl.load(terms + 0 * rows) != 0)
    slope = tl.load(gradient + places, mine, 0.0) * tl.load(terms + 1)
    mean = tl.load(means + kept, mine, 0.0) * FIRST_DECAY + slope * (1 - FIRST_DECAY)
    square = tl.load(squares + kept, mine, 0.0) * SECOND_DECAY + slope * slope * (1 - SECOND_DECAY)
    root = tl.sqrt(square / tl.load(terms + 3) + EPSILON_SQUARED) + EPSILON
    value = tl.load(values + places, mine, 0.0) - tl.load(rate) / tl.load(terms + 2) * mean / root
    tl.debug_barrier()  # several threads read each mark, and one clears it
    tl.store(values + places, value, mine)
    tl.store(means + kept, mean, mine)
    tl.store(squares + kept, square, mine)
    tl.store(gradient + places, 0.0, live)
    if SPARSE:
        tl.store(touched + rows, 0, live)
