"""The classic model's step under autograd, a piece at a time. It runs on any device."""

import logging
import math

import numpy as np
import torch
from torch import Tensor

from nerfkit.cameras.rays import Rays
from nerfkit.host.signals import Abandoned
from nerfkit.kernels.classic_types import Lesson, Moments
from nerfkit.render.classic import Draws
from nerfkit.train.classic.optimiser import Optimiser
from nerfkit.train.classic.step import ClassicStepper
from nerfkit.train.schedule import Schedule
from nerfkit.train.step import Errors

log = logging.getLogger(__name__)

_POSES_AFTER = 200  # steps, in which a rough scene forms for the poses to be held against
_SQUARES, _ASKED, _DENSE, _ABANDONED = range(4)  # each level's figures


class EagerStepper(ClassicStepper):
    def _begin(self, moments: Moments | None) -> None:
        if self._train.refine_poses and not self.backend.is_reference:
            log.info(
                "Refining poses needs gradients that the tuned kernels leave out, so the networks run in plain torch."
            )
            self.backend = self.backend.with_point_gradients()
        self._optimiser = Optimiser(list(self.model.parameters()), self.backend, self._is_sharded, moments)
        self._figures = self._optimiser.figures.view(2, -1)[: len(self.model.fields)]
        self._forces = torch.zeros(len(self._store.cameras), 6, dtype=torch.float64)

    def _moments(self) -> Moments:
        return self._optimiser.moments()

    def step(self, step: int, elapsed: float) -> Errors:
        errors = super().step(step, elapsed)
        if self._train.refine_poses and self.refiner and step >= _POSES_AFTER and not errors.is_skip:
            forces = self.backend.team.sum_(self._forces).numpy()
            self.refiner.step(forces, np.zeros(3), Schedule(self._train).progress(step, elapsed))
            self.refiner.write_into(self._batches.cameras)
        return errors

    def _learn(self, step: int, rate: float, cropped: bool) -> Lesson:
        def attempt() -> None:
            self._optimiser.clear()
            self._forces.zero_()
            for number in self._batches.of_step(step):
                self._add_batch(step, number, cropped)

        try:
            self.backend.room.retrying(attempt)
        except Abandoned:  # a large step can take minutes. The other ranks must hear of it.
            self._figures[0, _ABANDONED] = 1
        with self.phase("optimiser"):
            self._optimiser.add_ranks()
            if self._figures[0, _ABANDONED]:
                raise Abandoned
            taken = self._optimiser.step(rate, self._train.grad_clip or math.inf)
        levels = self._figures.tolist()
        alive = {index: level[_DENSE] > 0 for index, level in enumerate(levels) if level[_ASKED]}
        return Lesson([level[_SQUARES] for level in levels], alive, taken)

    def _add_batch(self, step: int, number: int, cropped: bool) -> None:
        """This rank's share of it."""
        device, share = self.backend.device, self.backend.team.share(self._train.N_rand)
        with self.phase("input"):
            rays, targets, images = self._batches.batch(number, cropped)
            mine, refines = slice(share.start, share.stop), self._train.refine_poses
            rays = Rays(*(part[mine].contiguous().to(device).requires_grad_(refines) for part in rays))
            indices = torch.arange(share.start, share.stop, device=device)
            draws = self.model.draw(indices, self._batches.keys(number))
            if self._pruner:
                draws = draws._replace(scouts=self._pruner.scouts(indices, step))
        if len(share):
            self._add_gradients(self.model.space.rays(rays), targets[mine].to(device), draws)
        if rays.origins.grad is not None and rays.directions.grad is not None:
            push, along = (
                part.cpu().double() / self._optimiser.scale
                for part in (rays.origins.grad, rays.directions.grad)
            )
            origins, directions = (part.detach().cpu().double() for part in rays)
            turn = torch.linalg.cross(origins, push) + torch.linalg.cross(directions, along)
            self._forces.index_add_(0, torch.from_numpy(images[mine]), torch.cat([push, turn], dim=1))

    def _add_gradients(self, rays: Rays, targets: Tensor, draws: Draws) -> None:
        model, count = self.model, 3 * self._train.N_rand * self._train.accumulate
        squares = ((model.background - targets) ** 2).repeat(len(model.fields), 1, 1)  # [levels, R, 3]
        pieces = model.pieces(rays, self.backend, draws)
        while True:
            self.between()
            with self.phase("forward"):
                piece = next(pieces, None)
            if piece is None:
                self._figures[:, _SQUARES] += squares.sum(dim=(1, 2)) / count
                return
            with self.phase("backward"):
                square = (piece.colour - targets[piece.rays]) ** 2
                (square.sum() * (self._optimiser.scale / count)).backward(
                    retain_graph=self._train.refine_poses
                )
            squares[piece.level, piece.rays] = square.detach()
            self._figures[piece.level, _ASKED] += 1
            self._figures[piece.level, _DENSE] += piece.density.any()
            if self._pruner:
                self._pruner.observe(rays.take(piece.rays), piece.depths, piece.density)
