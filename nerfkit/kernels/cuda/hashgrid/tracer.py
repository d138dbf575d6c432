"""The hash model's Tracer on a card."""

from collections.abc import Callable

import torch
from torch import Tensor

from nerfkit.cameras.rays import Rays
from nerfkit.host.team import Team
from nerfkit.kernels.cuda.hashgrid.learner import Learner
from nerfkit.kernels.cuda.hashgrid.stage import Stage
from nerfkit.kernels.cuda.replay import Replayer
from nerfkit.kernels.hash_types import (
    LOGIT_LIMIT,
    Draw,
    HashNet,
    Ledger,
    Marching,
    Outcome,
    Rates,
    Source,
    count_work,
)
from nerfkit.kernels.reference.hashgrid.rays import steady_shots
from nerfkit.kernels.room import Room
from nerfkit.kernels.types import FIRST_LOSS_SCALE, Work


class CardTracer:
    def __init__(
        self,
        net: HashNet,
        dtype: torch.dtype,
        room: Room,
        team: Team,
        on_failure: Callable[[str], None],
        loss_scale: float = FIRST_LOSS_SCALE,
    ) -> None:
        self._stage, self._room, self._team = Stage(net, dtype), room, team
        self._replayer, self._loss_scale = Replayer(self._stage.device, on_failure), loss_scale
        self._learner: Learner | None = None

    def enter(self, cells: Tensor, marching: Marching) -> None:
        if not self._stage.enter(cells, marching):
            self._replayer.clear()

    def logits(self, points: Tensor, work: Work) -> Tensor:
        count_work(work, len(points), 0)
        logits = self._room.retrying(lambda: list(map(self._stage.logits, points.split(self._room.samples))))
        return torch.cat(logits).clamp(-LOGIT_LIMIT, LOGIT_LIMIT)

    def render(self, rays: Rays, background: float, work: Work) -> Tensor:
        size, seen = min(self._room.rays, self._stage.most_rays), [rays.origins.new_zeros(0, 5)]
        for start in range(0, len(rays.origins), size):
            with torch.cuda.device_of(rays.origins):  # Triton launches on the current card
                part, evaluated, kept = self._stage.render(
                    steady_shots(rays.take(slice(start, start + size)), background)
                )
            count_work(work, evaluated, kept)
            seen.append(part)
        return torch.cat(seen)

    def learn(self, source: Source, ledger: Ledger, draw: Draw, rates: Rates, work: Work) -> Outcome:
        if self._learner is None or source.pictures is not self._learner.source.pictures:
            self._replayer.clear()
            self._learner = None  # frees its pictures before the next are weighed
            self._learner = Learner(
                self._stage, self._replayer, self._room, self._team, source, ledger, self._loss_scale
            )
        return self._learner.learn(source, ledger, draw, rates, work)

    def settle(self) -> None:
        if self._learner:
            self._learner.settle()
