"""What the ranks of a run tell each other between steps."""

import dataclasses
import logging
import platform
import statistics
from typing import NamedTuple

import torch
from torch import nn

from nerfkit.compute.work import Work
from nerfkit.config.settings import Settings
from nerfkit.errors import InputError
from nerfkit.host.process_group import ProcessGroup
from nerfkit.watch.diagnosis.stragglers import suspected_cause
from nerfkit.watch.monitor import Monitor
from nerfkit.watch.records import Rank

log = logging.getLogger(__name__)

_REPORT_EVERY_S = 2.0
_AGREE_EVERY_S, _MAX_UNAGREED = 0.1, 15  # a collective in every step would slow those of a few milliseconds
_TIMED_STEPS = 12  # after which the run warns if one rank would be faster
_FREE_TO_DIFFER = {"datadir", "basedir", "expname", "ft_path", "device", "chunk", "netchunk", "pause_above"}


class StepFlags(NamedTuple):
    """Decisions that depend on a clock or a signal, so that the ranks must agree on them."""

    elapsed_s: float
    stops: bool
    too_hot: bool
    previews: bool
    is_watched: bool  # the viewer has an image to render


class RankReports:
    def __init__(self, world: ProcessGroup, monitor: Monitor) -> None:
        self._world = world
        self._monitor = monitor
        self._next_report = self._agreed_s = 0.0
        self._unagreed = self._to_skip = 0  # steps since the ranks last agreed, and until they next do
        self._steps = self._samples = 0
        self._own_s = 0.0
        self._first: list[tuple[float, float]] = []

    def add_step(self, seconds: float, own_s: float, work: Work) -> None:
        """Count a step, of which `own_s` was this rank's own work. Every rank must call it."""
        if self._world.size > 1 and len(self._first) < _TIMED_STEPS:
            self._first.append((seconds, own_s))
            if len(self._first) == _TIMED_STEPS:
                self._warn_if_slower_than_one()
        self._steps += 1
        self._own_s += own_s
        self._samples += work.samples

    def agree(self, flags: StepFlags) -> StepFlags:
        """Return the latest clock, and whatever any rank wants. Between short steps, that may be a moment old."""
        if self._world.size == 1:
            return flags
        self._unagreed += 1
        if self._unagreed <= self._to_skip:
            return StepFlags(self._agreed_s, stops=False, too_hot=False, previews=False, is_watched=False)
        elapsed_s, *requests = self._world.max_(torch.tensor(flags, dtype=torch.float64)).tolist()
        step_s = max(elapsed_s - self._agreed_s, 1e-6) / self._unagreed
        self._agreed_s, self._unagreed = elapsed_s, 0
        self._to_skip = min(int(_AGREE_EVERY_S / step_s), _MAX_UNAGREED)
        if elapsed_s >= self._next_report:
            self._next_report = elapsed_s + _REPORT_EVERY_S
            self._report()
        return StepFlags(elapsed_s, *map(bool, requests))

    def _warn_if_slower_than_one(self) -> None:
        """Warn if a step takes longer than all the ranks' own work would take one after another."""
        own = [statistics.median(each) for each in zip(*self._first, strict=True)]
        steps, shares = zip(*self._world.all_gather_json(own), strict=True)
        if (seconds := min(steps)) > (alone := sum(shares)):
            words = (
                "A step takes %.3g ms on %d ranks, and their own work adds up to only %.3g ms. The rest goes on "
                "exchanging gradients and waiting, so one rank alone would be faster."
            )
            log.warning(words, 1e3 * seconds, self._world.size, 1e3 * alone)

    def _report(self) -> None:
        found = suspected_cause(self._monitor.recent, self._monitor.session)
        blame = (found.cause, found.evidence, found.advice) if found else ()
        step_s = round(self._own_s / self._steps, 6)
        own = Rank(platform.node(), step_s, round(self._samples / self._steps), *blame)
        reports = self._world.all_gather_json(dataclasses.asdict(own))
        self._monitor.tally.ranks(tuple(Rank(**each) for each in reports))
        self._steps = self._samples = 0
        self._own_s = 0.0


def require_one_run(world: ProcessGroup, settings: Settings, thumbnails: torch.Tensor) -> None:
    """Refuse ranks whose settings or images differ, since each host has its own copies."""
    own = {key: value for key, value in settings.values().items() if key not in _FREE_TO_DIFFER}
    values = world.all_gather_json(own)
    photos = [each.float() for (each,) in world.gather([thumbnails])]
    for rank in range(1, world.size):
        for key, first in values[0].items():
            if values[rank].get(key) != first:
                raise InputError(f"rank {rank} has {key} = {values[rank].get(key)}, and rank 0 has {first}")
        if photos[rank].shape != photos[0].shape or (photos[rank] - photos[0]).abs().max() > 2:
            raise InputError(f"rank {rank} has other training images than rank 0")


def broadcast_weights(world: ProcessGroup, model: nn.Module) -> None:
    """Give every rank the first one's weights, since another processor may round the first weights differently."""
    for parameter in model.parameters() if world.size > 1 else ():
        # A collective takes only contiguous memory.
        parameter.detach().copy_(world.broadcast_(parameter.detach().contiguous(), 0))
