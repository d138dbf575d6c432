"""The named terms of the loss, and their sums over a step.

R  rays
"""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from nerfkit.errors import InputError
from nerfkit.host.process_group import ProcessGroup
from nerfkit.kernels import Work
from nerfkit.kernels.graphs import LAG, DelayedReader, GpuTimer
from nerfkit.kernels.pixel_types import TILE
from nerfkit.models.base import Model
from nerfkit.models.schedule import StepResult
from nerfkit.rendering.batch import RayBatch, RayOutput

ExtraLoss = Callable[[RayOutput, RayBatch], Tensor | Mapping[str, Tensor]]

_MOST_TERMS = 24
_SQUARES, _COUNTED, _ABANDONED, _LOSS, _STATISTICS, _TERMS = 0, 1, 2, 3, 4, 8  # places in the sums
_FIGURES = _TERMS + _MOST_TERMS


def loss_terms(
    model: Model, output: RayOutput, batch: RayBatch, extra_loss: ExtraLoss | None
) -> dict[str, Tensor]:
    """Return the model's losses and the user's, by name."""
    losses = dict(model.get_loss_dict(output, batch))
    if extra_loss:
        extra = extra_loss(output, batch)
        extra = extra if isinstance(extra, Mapping) else {"extra": extra}
        if taken := losses.keys() & extra.keys():
            raise InputError(
                f"extra_loss gives a term called {min(taken)!r}, and so does the model. Choose another name"
            )
        losses |= extra
    for name, term in losses.items():
        if not isinstance(term, Tensor | float | int) or (isinstance(term, Tensor) and term.numel() != 1):
            given = f"of the shape {list(term.shape)}" if isinstance(term, Tensor) else type(term).__name__
            raise InputError(
                f"the loss {name!r} must be one number, such as a mean over the rays, and is {given}"
            )
    return {
        str(name): term.float().reshape(()) if isinstance(term, Tensor) else batch.origins.new_full((), term)
        for name, term in losses.items()
    }


def terms_seen(earlier: Mapping[str, bool], later: Mapping[str, bool]) -> dict[str, bool]:
    """Join two records of a loss's terms, each of which maps a name to whether the loss always had it."""
    if not (earlier and later):
        return dict(earlier or later)
    return {name: earlier.get(name, False) and later.get(name, False) for name in (*earlier, *later)}


class StepTotals:
    """Sums over a step's parts and ranks. They stay on the device until the step is done."""

    def __init__(self, device: torch.device, keeps_errors: bool, is_delayed: bool) -> None:
        """`keeps_errors` adds each ray's tile and error. `is_delayed` reads the sums late, to keep a GPU busy."""
        self._buffer, self._keeps_errors, self._is_delayed = (
            torch.zeros(_FIGURES, device=device),
            keeps_errors,
            is_delayed,
        )
        self._finished, self._names = torch.zeros_like(self._buffer), dict[str, int]()
        self._reader = DelayedReader(self._finished, LAG * is_delayed)

    def begin(self, rays: int) -> bool:
        """Make room for a step of this many rays. Returns whether the buffer had to be replaced."""
        self._rays, size = rays, _FIGURES + 2 * rays * self._keeps_errors
        if is_short := size > len(self._buffer):
            self._buffer = self._buffer.new_zeros(4 * size)
        self._sums = self._buffer[:size]
        return is_short

    def clear(self) -> None:
        self._sums.zero_()

    def abandon(self) -> None:
        self._sums[_ABANDONED] = 1

    @torch.no_grad()
    def add(self, batch: RayBatch, output: RayOutput, losses: Mapping[str, Tensor], share: float) -> None:
        """Add a part that has this share of the step's rays."""
        sums, importance = self._sums, batch.weight
        errors = (output.colour - batch.colour).square().mean(dim=1) * (importance > 0)
        sums[_SQUARES].add_(errors @ importance)
        sums[_COUNTED].add_(len(batch) if output.valid is None else output.valid.sum())
        if output.statistics is not None:
            sums[_STATISTICS : _STATISTICS + len(output.statistics)].add_(output.statistics)
        for name, term in losses.items():
            if self._names.setdefault(name, len(self._names)) >= _MOST_TERMS:
                raise InputError(f"a loss may have at most {_MOST_TERMS} named terms")
            sums[_TERMS + self._names[name]].add_(term, alpha=share)
        if self._keeps_errors:
            tiles = (batch.columns(TILE)[:, 0] + 1) * (1 if output.valid is None else output.valid)
            sums[_FIGURES:].view(-1, 2).index_copy_(0, batch.index, torch.stack([tiles, errors], dim=1))

    def all_reduce(self, world: ProcessGroup) -> bool:
        """Add the other ranks' sums, but not their terms, whose names may differ. Returns whether any gave up."""
        self._sums[_LOSS].add_(self._sums[_TERMS:_FIGURES].sum())
        world.sum_(self._sums[:_TERMS])
        if self._keeps_errors:
            world.max_(self._sums[_FIGURES:])
        return not self._is_delayed and bool(self._sums[_ABANDONED])

    def checksum(self) -> Tensor:
        """Return a number that is finite if all the sums are."""
        return self._sums[:_TERMS].sum()

    def ray_errors(self) -> tuple[Tensor, Tensor]:
        """Return each ray's [R] tile, counted from 1 and with 0 for none, and its [R] squared error."""
        tiles, errors = self._sums[_FIGURES:].view(-1, 2).unbind(dim=1)
        return tiles.long(), errors

    def finish(self, is_finite: Tensor) -> None:
        self._finished.copy_(self._sums[:_FIGURES]).masked_fill_(~is_finite, math.nan)
        self.clear()

    def read(self, timer: GpuTimer, work: Work) -> StepResult:
        """Return the result of the step that was finished, or of an earlier one, whose GPU time is added to `work`."""
        sums, note, _ = self._reader.exchange(self._finished, rays=self._rays, timer=timer)
        work.gpu_s += note["timer"].seconds()
        losses = {name: sums[_TERMS + place] for name, place in self._names.items()}
        return StepResult(
            sums[_SQUARES] / max(1, sums[_COUNTED]), losses, sums[_STATISTICS:_TERMS], note["rays"]
        )
