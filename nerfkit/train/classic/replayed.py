"""The classic model's step on a card, which the backend takes whole."""

import logging
import math

import torch
from torch import Tensor

from nerfkit.cameras.rays import Rays
from nerfkit.kernels import sampling
from nerfkit.kernels.classic_types import Batch, Course, Grid, Lesson, Moments
from nerfkit.render.occupancy import Occupancy
from nerfkit.render.pruning import SCOUT_EVERY
from nerfkit.train.classic.step import ClassicStepper

log = logging.getLogger(__name__)


class ReplayedStepper(ClassicStepper):
    def _begin(self, moments: Moments | None) -> None:
        model, device, space = self.model, self.backend.device, self.model.space.to(self.backend.device)

        def warp(rays: Rays) -> tuple[Rays, Tensor]:
            sampled = space.rays(rays)
            return sampled, space.views(sampled)

        even, centre = model.even_depths(), (0, 0, 0) if space.is_ndc else model.space.pose[:, 3]
        course = Course(
            networks=[field.network() for field in model.fields],
            rays=self._train.N_rand,
            even=even.to(device),
            steady=torch.linspace(0, 1, model.sampling.N_importance, device=device),
            perturbs=model.sampling.perturb > 0,
            noise=model.sampling.raw_noise_std,
            background=model.background,
            warp=warp,
            frame=torch.tensor([*centre, space.density_scale], dtype=torch.float32, device=device),
            scale=space.density_scale,
            is_sharded=self._is_sharded,
        )
        if self._pruner:
            course = course._replace(scout_every=SCOUT_EVERY, observe=self._pruner.observe)
        if (album := self._batches.album()) is None:
            log.info("With masks or valid_ratio, each batch is drawn on the host, which is slower.")
        self._trainer = self.backend.trainer(course, album)
        if moments:
            self._trainer.restore(moments)
        self._probes = (model.occupancy.probes(sampling.strata(even)) if model.occupancy else even).to(device)
        self._entered: Occupancy | None = None

    def _moments(self) -> Moments:
        return self._trainer.moments()

    def _learn(self, step: int, rate: float, cropped: bool) -> Lesson:
        if (grid := self.model.occupancy) is not None and grid is not self._entered:
            self._entered = grid
            self._trainer.enter(Grid(grid.cells, grid.low, grid.side, self._probes))
        with self.phase("input"):
            batches = [self._batch(number, cropped) for number in self._batches.of_step(step)]
        with self.phase("learning"):
            return self._trainer.learn(
                batches, step, rate, self._train.grad_clip or math.inf, self.backend.work
            )

    def _batch(self, number: int, cropped: bool) -> Batch:
        batch = Batch(self._batches.window(number, cropped), self._batches.keys(number))
        if self._trainer.draws_rays:
            return batch
        rays, colours, _ = self._batches.batch(number, cropped)
        return batch._replace(table=torch.cat([*rays, colours], dim=1))
