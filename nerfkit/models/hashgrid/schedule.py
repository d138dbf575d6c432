"""What changes as the hash model trains.

A run starts coarse, with long steps along rays and small batches, which is worth most when time is short.
It grows finer by its count of steps, whatever its length. Only the learning rate is fitted to the length.
"""

import logging
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, NoReturn

import numpy as np
import torch
from torch import Tensor

from nerfkit.data.pixels import PixelStore
from nerfkit.errors import RunError
from nerfkit.host.threads import thread_count
from nerfkit.kernels.graphs import bucket
from nerfkit.kernels.hash_types import TIME_TO_LIVE
from nerfkit.kernels.optimizers import Muon, ParameterGroup
from nerfkit.kernels.pixel_types import TileBatch
from nerfkit.models.hashgrid.bounds import BaselineErrors, Scale, lay_out, random_background_for
from nerfkit.models.registry import HASH_RATE
from nerfkit.models.schedule import PROBES, Plan, Restart, Schedule, StepResult
from nerfkit.rendering.occupancy import OccupancyGrid, OccupancyUpdater

if TYPE_CHECKING:
    from nerfkit.models.hashgrid.model import HashModel

log = logging.getLogger(__name__)

_WARM_UP_STEPS = 20
_HOLD, _LAST_RATE = 0.7, 0.02  # the share of the run at the full rate, and the share of that rate at the end
# The networks' rate as a share of the table's, at first and later. Muon's short steps would make a slow start.
_NETWORK_RATES, _NETWORK_STEPS = (2.0, 1 / 3), 40
_FIRST_LEVELS, _ALL_LEVELS_AT = 1 / 3, 0.4  # while poses are refined: shares of the levels, and of the run
_FIRST_BATCH, _BATCH_STEPS, _BATCH_POWER, _MOST_GROWTH = 2048, 100, 0.5, 8
_THREADS_A_BATCH, _MOST_BATCHES = 2, 32  # many cores, or a GPU, need a larger one to be busy
_LEAST_RAYS, _LEAST_SAMPLES_A_RAY = 16, 0.25  # the second keeps rays that all miss from swelling a batch
_FIRST_STEPS_ACROSS, _LEAST_SPACING_PIXELS = 75, 1.0
_HULL_SPACING_STEPS, _OPEN_SPACING_STEPS = 120, 60  # in which the spacing first falls by a root of 2
_SPACINGS_IN_A_CELL, _MOST_CELLS = 1.8, 1 << 24
# The steps between updates of the grid, the spacing and the error map.
_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 16, 512
_FAINT = 0.03  # a sample's optical thickness that does not count as density
# Where a plain surface leaves the depth open, the distortion loss keeps a model from settling for a cloud. It would
# also harden the first floaters, so its weight rises from 0 over some steps.
_DISTORTION_WEIGHT = 0.012  # for two samples that are as far apart as the cameras are from their subject
_DISTORTION_STEPS = 4500
# Density forms in the first place that will do, so it is kept out of the air until the far surfaces stand.
_HELD_STEPS, _MOST_HELD = 300, 0.15  # the second is a share of the run
_MOST_RESTARTS = 3
_GRACE_STEPS = 150  # by which a sound model has learnt something
_CLEARLY_BETTER, _RELAPSE = 0.6, 5.0  # factors on an error

_STORED = {
    "course.age": "age",
    "course.next_round": "_next_update",
    "course.samples_a_ray": "samples_a_ray",
    "course.error": "_recent_error",
    "course.restarts": "_restarts",
    "course.rate_limit": "_rate_limit",
    "course.best": "best_error",
}
"""A checkpoint's keys for the numbers that carry over from step to step."""


class HashSchedule(Schedule):
    model: "HashModel"
    samples_by_error, grows, poses_after, poses_every = True, True, 100, 4

    def _start(self, store: PixelStore, state: Mapping[str, Tensor]) -> list[ParameterGroup]:
        model, backend, is_fresh = self.model, self.model.backend, self.model.occupancy is None
        self._reset(restarts=0, rate_limit=math.inf)
        if is_fresh:
            self._scale, self.updater = lay_out(model, store)
            self._grow_finer()
        else:
            self._restore(state)
        self.random_background, self._is_unbounded, self._has_warned = (
            random_background_for(store),
            model.is_unbounded,
            False,
        )
        self._baseline = BaselineErrors.of(store, self.random_background)
        self._batch_scale = backend.world.all_gather_json(self._own_batch_scale())[0]
        self._muon = Muon(model.field.weights, model.field.shape, self.world)
        self.renderer = backend.hash_renderer(model.field.net())
        table_optimizer = self.renderer.table_optimizer(self.world, model.settings.compute.shard_optimizer)
        model.distortion_weight = model.fog.new_zeros(()) if self._is_unbounded else None
        self._use_grid()
        return [table_optimizer, self._muon]

    @property
    def pivot(self) -> np.ndarray:
        return np.array(self.renderer.marching.centre)

    @property
    def batch_samples(self) -> float:
        """How many samples should get a gradient in a batch."""
        growth = min(_MOST_GROWTH, (1 + self.age / _BATCH_STEPS) ** _BATCH_POWER)
        return self.model.settings.hash.batch_samples or _FIRST_BATCH * growth * self._batch_scale

    def plan(self, step: int, elapsed: float) -> Plan:
        train, progress = self.train, self.train.progress(step, elapsed)
        rays = max(_LEAST_RAYS, round(self.batch_samples * train.accumulate / self.samples_a_ray))
        if self.model.backend.uses_triton:  # a graph serves one size of batch, so take the nearest of a few
            rays = bucket(0.92 * rays, _LEAST_RAYS)
        fall, warm_up = min(1.0, (1 - progress) / (1 - _HOLD)), min(1.0, (self.age + 1) / _WARM_UP_STEPS)
        rate = min(train.lrate, self._rate_limit) * warm_up * (_LAST_RATE + (1 - _LAST_RATE) * fall)
        if train.refine_poses:
            # Fine levels would fit each wrong pose's picture where it is, and leave nothing to pull the pose right.
            levels = self.model.field.shape.levels
            share = _FIRST_LEVELS + (1 - _FIRST_LEVELS) * progress / _ALL_LEVELS_AT
            self.renderer.set_trained_levels(min(max(int(share * levels), 1), levels))
        first, later = _NETWORK_RATES
        return Plan(rays, (rate, rate * (later + (first - later) * math.exp(-self.age / _NETWORK_STEPS))))

    @property
    def can_fuse(self) -> bool:
        return self.renderer.can_fuse

    def fused_step(self, batch: TileBatch, plan: Plan) -> StepResult:
        numbers = plan.rates[0], plan.rates[1], self._distortion_weight
        (rgb, distortion), kept = self.renderer.fused_step(batch, self._muon.moments, numbers)
        losses = {"rgb": rgb, "distortion": distortion} if self._is_unbounded else {"rgb": rgb}
        return StepResult(rgb, losses, [kept], plan.rays)

    def after_step(self, step: int, elapsed: float, plan: Plan, result: StepResult) -> bool:
        self.age += 1
        self._recent_error += max(0.1, 1 / self.age) * (result.mse - self._recent_error)
        self.samples_a_ray += 0.3 * (
            max(result.statistics[0] / result.rays, _LEAST_SAMPLES_A_RAY) - self.samples_a_ray
        )
        if self.age < self._next_update:
            return False
        self._next_update += min(max(_SHORTEST_INTERVAL, self.age // 8), _LONGEST_INTERVAL)
        least = math.log(_FAINT / self.renderer.marching.thickness_scale)
        grow = (
            not self._is_unbounded
            or self.age > _HELD_STEPS
            or self.train.progress(step, elapsed) > _MOST_HELD
        )
        seed = [self.train.seed, PROBES, step]
        self.updater.update(self.world, lambda points: self.renderer.log_density(points) > least, grow, seed)
        self._grow_finer()
        if not self._use_grid().cells.any():
            self._restart(step, "the model has lost all its density")
        if self.age >= _GRACE_STEPS:
            self._check_health(step)
        return True

    def diverged(self, step: int, count: int) -> NoReturn:
        self._restart(step, "the loss has stayed not finite")

    def state(self) -> dict[str, Tensor]:
        numbers = {key: getattr(self, name) for key, name in _STORED.items()} | {"scale": self._scale}
        state = {key: torch.tensor(value, dtype=torch.float64) for key, value in numbers.items()}
        state |= {f"bounds.{key}": part for key, part in self.updater.bounds.state().items()}
        return state | {"life": self.updater.synchronize(self.world)}

    def _restore(self, state: Mapping[str, Tensor]) -> None:
        for key, name in _STORED.items():
            setattr(self, name, type(getattr(self, name))(state[key]))
        stored = {
            key.removeprefix("bounds."): part for key, part in state.items() if key.startswith("bounds.")
        }
        bounds, model = OccupancyGrid.from_state(stored).to(self.model.backend.device), self.model
        assert model.occupancy is not None
        # A compact checkpoint has only the grid.
        time_to_live = state["life"] if "life" in state else model.occupancy.cells * TIME_TO_LIVE
        self._scale, self.updater = (
            Scale(*state["scale"].tolist()),
            OccupancyUpdater(bounds, TIME_TO_LIVE, time_to_live),
        )
        if not model.occupancy.cells.any():
            log.warning(
                "The checkpoint's occupancy grid is empty, so it is filled again from the scene's bounds."
            )
            self.updater = OccupancyUpdater(bounds, TIME_TO_LIVE)
            model.occupancy = self.updater.grid()

    def _reset(self, restarts: int, rate_limit: float) -> None:
        self.age, self._next_update, self.samples_a_ray, self._recent_error = 0, _SHORTEST_INTERVAL, 4.0, 0.0
        self._restarts, self._rate_limit = restarts, rate_limit
        self.best_error = math.inf  # the least so far, once the model has been worth keeping

    def _own_batch_scale(self) -> float:
        """Return a factor on the batch, by the host's cores, however they are divided among ranks."""
        batches = thread_count() * self.world.local_size / _THREADS_A_BATCH
        return (
            min(max(batches, 1), _MOST_BATCHES) if self.model.backend.device.type == "cpu" else _MOST_BATCHES
        )

    def _grow_finer(self) -> None:
        """Bring the spacing of the samples and the size of the grid's cells up to date."""
        model, updater, first = self.model, self.updater, self._scale.size / _FIRST_STEPS_ACROSS
        least = min(first, _LEAST_SPACING_PIXELS * self._scale.pixel)
        steps = _OPEN_SPACING_STEPS if model.is_unbounded else _HULL_SPACING_STEPS
        spacing = max(first / math.sqrt(1 + self.age / steps), least)
        if updater.side > _SPACINGS_IN_A_CELL * spacing and 8 * updater.time_to_live.numel() <= _MOST_CELLS:
            updater.subdivide()
        model.spacing, model.occupancy = model.spacing.new_tensor(spacing), updater.grid()

    def _use_grid(self) -> OccupancyGrid:
        """Train in the model's grid and at its spacing from now on."""
        model, marching = self.model, self.model.marching(training=True)
        assert model.occupancy is not None
        self.renderer.set_grid(model.occupancy.cells, marching, self.updater.time_to_live)
        # By the next update and not by the age, so that resuming changes nothing.
        weight = _DISTORTION_WEIGHT * min(1.0, self._next_update / _DISTORTION_STEPS) * self._is_unbounded
        self._distortion_weight = weight * marching.spacing / self._scale.distance
        if model.distortion_weight is not None:
            model.distortion_weight.fill_(self._distortion_weight)
        return model.occupancy

    def _check_health(self, step: int) -> None:
        """Restart a collapsed model if its rate is above the default. At the default, that would change nothing."""
        error, best = self._recent_error, self.best_error
        if min(self.train.lrate, self._rate_limit) > HASH_RATE:
            if error > (self._baseline.flat if best == math.inf else _RELAPSE * best):
                self._restart(step, "the model has collapsed")
        elif error > _CLEARLY_BETTER * self._baseline.blank:
            if not self._has_warned:
                self._has_warned = True
                log.warning(
                    "At step %d the model is hardly better than a blank picture. If it stays so, check "
                    "--fov_x, --camera_axes, --near, --far and --lrate.",
                    step + 1,
                )
            return
        self.best_error = min(best, error)

    def _restart(self, step: int, fault: str) -> NoReturn:
        """Start again with a lower rate, unless that would throw away a model that was good."""
        train = self.train
        if self.best_error < math.inf or self._restarts >= _MOST_RESTARTS:
            advice = (
                "a lower --lrate" if train.lrate > HASH_RATE else "--fov_x, --camera_axes, --near or --far"
            )
            raise RunError(f"at step {step + 1} {fault}. Earlier checkpoints are intact. Try {advice}")
        rate = min(min(train.lrate, self._rate_limit) / 3, HASH_RATE)
        log.warning("At step %d %s, so it starts again with a learning rate of %g.", step + 1, fault, rate)
        self._reset(self._restarts + 1, rate)
        self.updater = OccupancyUpdater(self.updater.bounds, TIME_TO_LIVE)
        self.model.field.randomise(train.seed + self._restarts)
        self._grow_finer()
        self._use_grid()
        raise Restart
