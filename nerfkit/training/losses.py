"""The named terms of the loss, and their sums over a step.

R  rays
"""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from nerfkit.compute.graphs import LAG, DelayedReader, GpuTimer
from nerfkit.compute.work import Work
from nerfkit.errors import InputError
from nerfkit.host.process_group import ProcessGroup
from nerfkit.models.base import Representation
from nerfkit.models.schedule import StepResult
from nerfkit.rays.batch import Batch
from nerfkit.rays.output import RayOutput

ExtraLoss = Callable[[RayOutput, Any], Tensor | Mapping[str, Tensor]]  # of the output and the batch

_MAX_TERMS = 24
_SQUARES, _COUNTED, _ABANDONED, _LOSS, _STATISTICS, _TERMS = 0, 1, 2, 3, 4, 8  # places in the sums


def loss_terms(
    model: Representation, output: RayOutput, batch: Batch, extra_loss: ExtraLoss | None
) -> dict[str, Tensor]:
    """Return the model's losses and the user's, by name."""
    losses = _checked(model.get_loss_dict(output, batch), batch)
    return losses | extra_terms(output, batch, extra_loss, losses) if extra_loss else losses


def extra_terms(
    output: RayOutput, batch: Batch, extra_loss: ExtraLoss, taken: Collection[str]
) -> dict[str, Tensor]:
    """Return the user's losses by name. The model's own have the names that are `taken`."""
    extra = extra_loss(output, batch)
    extra = extra if isinstance(extra, Mapping) else {"extra": extra}
    if shared := extra.keys() & taken:
        raise InputError(
            f"extra_loss gives a term called {min(shared)!r}, and so does the model. Choose another name"
        )
    return _checked(extra, batch)


def _checked(losses: Mapping[str, Tensor], batch: Batch) -> dict[str, Tensor]:
    for name, term in losses.items():
        if not isinstance(term, Tensor | float | int) or (isinstance(term, Tensor) and term.numel() != 1):
            given = f"of the shape {list(term.shape)}" if isinstance(term, Tensor) else type(term).__name__
            raise InputError(
                f"the loss {name!r} must be one number, such as a mean over the rays, and is {given}"
            )
    return {str(name): _as_scalar(term, batch) for name, term in losses.items()}


def _as_scalar(term: Tensor | float, batch: Batch) -> Tensor:
    return term.float().reshape(()) if isinstance(term, Tensor) else batch.background.new_full((), term)


def terms_seen(earlier: Mapping[str, bool], later: Mapping[str, bool]) -> dict[str, bool]:
    """Join two records of a loss's terms, each of which maps a name to whether the loss always had it."""
    if not (earlier and later):
        return dict(earlier or later)
    return {name: earlier.get(name, False) and later.get(name, False) for name in (*earlier, *later)}


class StepTotals:
    """Sums over a step's parts and ranks. They stay on the device until the step is done."""

    def __init__(self, device: torch.device, is_delayed: bool) -> None:
        """`is_delayed` reads the sums some steps late, to keep a GPU busy."""
        self.terms: dict[str, bool] = {}  # as `terms_seen` gives them
        self._is_delayed = is_delayed
        self._sums = torch.zeros(_TERMS + _MAX_TERMS, device=device)
        self._finished = torch.zeros_like(self._sums)
        self._names: dict[str, int] = {}  # each term's place
        self._reader = DelayedReader(self._finished, LAG if is_delayed else 0)

    def clear(self) -> None:
        self._sums.zero_()

    def abandon(self) -> None:
        self._sums[_ABANDONED] = 1

    @torch.no_grad()
    def add(self, batch: Batch, output: RayOutput, losses: Mapping[str, Tensor], share: float) -> Tensor:
        """Add a part that has this share of the step's rays, and return their [R] squared errors."""
        self.add_terms(losses)
        sums = self._sums
        importance = batch.weight
        errors = (output.colour - batch.colour).square().mean(dim=1) * (importance > 0)
        sums[_SQUARES].add_(errors @ importance)
        sums[_COUNTED].add_(len(batch) if output.valid is None else output.valid.sum())
        if output.statistics is not None:
            sums[_STATISTICS : _STATISTICS + len(output.statistics)].add_(output.statistics)
        for name, term in losses.items():
            sums[_TERMS + self._names[name]].add_(term, alpha=share)
        return errors

    def add_terms(self, names: Collection[str]) -> None:
        """Note the terms that a loss had."""
        self.terms = terms_seen(self.terms, dict.fromkeys(names, True))
        for name in names:
            if self._names.setdefault(name, len(self._names)) >= _MAX_TERMS:
                raise InputError(f"a loss may have at most {_MAX_TERMS} named terms")

    def all_reduce(self, world: ProcessGroup) -> None:
        """Add the other ranks' sums, but not their terms, whose names may differ."""
        self._sums[_LOSS].add_(self._sums[_TERMS:].sum())
        world.sum_later(self._sums[:_TERMS])

    @property
    def is_abandoned(self) -> bool:
        """Whether any rank has abandoned the step."""
        return not self._is_delayed and bool(self._sums[_ABANDONED])

    def checksum(self) -> Tensor:
        """Return a number that is finite if all the sums are."""
        return self._sums[:_TERMS].sum()

    def finish(self, is_finite: Tensor) -> None:
        self._finished.copy_(self._sums).masked_fill_(~is_finite, math.nan)
        self.clear()

    def read(self, rays: int, timer: GpuTimer, work: Work) -> StepResult:
        """Return the result of the step that was finished, or of an earlier one, whose GPU time is added to `work`."""
        sums, note, _ = self._reader.exchange(self._finished, rays=rays, timer=timer)
        work.gpu_s += note["timer"].seconds()
        losses = {name: sums[_TERMS + place] for name, place in self._names.items()}
        mse = sums[_SQUARES] / max(1, sums[_COUNTED])
        return StepResult(mse, losses, sums[_STATISTICS:_TERMS], note["rays"])
