"""The schedule of the NeRF paper, with empty space skipped."""

import logging
from collections.abc import Mapping

import torch
from torch import Tensor

from nerfkit.compute.optimizers import DenseAdam
from nerfkit.data.pixels import PixelStore
from nerfkit.models.adam import AdamGroups
from nerfkit.models.ray_model import RayModel, RaySchedule
from nerfkit.models.schedule import StepPlan, StepResult
from nerfkit.rays.hull import trusted_hull
from nerfkit.rays.occupancy import OccupancyGrid, OccupancyUpdater
from nerfkit.rays.pixels import PixelSampler
from nerfkit.rays.sampler import RaySampler

log = logging.getLogger(__name__)

_MAX_CROPPED = 0.25  # of `max_time`: a short run must still see the whole of its photos
_MAX_HULL_SHARE = 0.25  # of the sampled space; the density says more than a hull larger than this
_GRID_RESOLUTION, _RAYS_PER_UPDATE, _LIFETIME = 96, 32_768, 5  # of a grid that is learned from the density


class FieldSchedule(RaySchedule):
    """Adam on `N_rand` shuffled rays in each step. The occupancy grid is a visual hull, or is learned."""

    def __init__(
        self,
        model: RayModel,
        sampler: RaySampler,
        store: PixelStore,
        state: Mapping[str, Tensor],
        adam: type[DenseAdam] = DenseAdam,
    ) -> None:
        self._model = model
        self._sampler = sampler
        self._train = train = model.settings.train
        if not train.no_batching and (train.precrop_iters or train.valid_ratio >= 0):
            log.info("precrop_iters and valid_ratio have no effect without no_batching.")
        self._set_up_skipping(store, state.get("quiet"))
        self._adam = AdamGroups(model, adam)
        self.optimizers = self._adam.optimizers
        self.pixels = PixelSampler(store, train, model.backend)

    def plan(self, step: int, elapsed: float) -> StepPlan:
        train = self._train
        centre_steps = train.precrop_iters if train.no_batching else 0
        cropped = step < centre_steps and train.time_used(elapsed) < _MAX_CROPPED
        rays = train.N_rand * train.accumulate
        return StepPlan(step, elapsed, rays, self._adam.rates(step, elapsed), cropped)

    def after_step(self, plan: StepPlan, result: StepResult) -> None:
        super().after_step(plan, result)
        updater = self._sampler.updater
        grid = self._model.occupancy
        if updater and grid and not plan.cropped and self.age % max(1, _RAYS_PER_UPDATE // plan.rays) == 0:
            updater.update(self._model.backend.world)
            cells = updater.grid(margin=True).cells
            # A model that has lost all its density keeps its grid, to find it again. A graph needs the same memory.
            grid.cells.copy_(torch.where(cells.any(), cells, grid.cells))

    def state(self) -> dict[str, Tensor]:
        updater = self._sampler.updater
        return {"quiet": _LIFETIME - updater.synchronize(self._model.backend.world)} if updater else {}

    def _set_up_skipping(self, store: PixelStore, quiet: Tensor | None) -> None:
        """Give the model a grid if it should have one. `quiet` counts the updates since each cell showed density."""
        model, sampler = self._model, self._sampler
        if model.occupancy is not None:
            if not wants_skipping(model):
                log.info("The checkpoint's empty space was never trained, so it is still skipped.")
            if quiet is not None:
                bounds = model.occupancy.full()
                sampler.updater = OccupancyUpdater(bounds, _LIFETIME, _LIFETIME - quiet.clamp(max=_LIFETIME))
        elif not wants_skipping(model):
            log.info("Empty-space skipping is off.")
        elif not apply_hull(model, store):
            log.info("Empty space will be found from the density as training goes on.")
            bounds = OccupancyGrid.around(store.cameras, *model.sampled_range, _GRID_RESOLUTION, model.space)
            sampler.updater = OccupancyUpdater(bounds.to(model.backend.device), _LIFETIME)
            model.occupancy = sampler.updater.grid()


def wants_skipping(model: RayModel) -> bool:
    return model.settings.sampling.skip_empty and not model.backend.is_reference


def apply_hull(model: RayModel, store: PixelStore) -> bool:
    """Confine a model to the visual hull of the images, if they have a good one."""
    hull = None if model.space.is_ndc else trusted_hull(store, model.near, model.far)
    if hull is None:
        return False
    if hull.share > _MAX_HULL_SHARE:
        log.info("No hull is carved: the outlines leave %.0f%% of the space.", 100 * hull.share)
        return False
    log.info("Skipping empty space: the outlines leave %.1f%% of what the cameras sample.", 100 * hull.share)
    model.occupancy = hull.grid.to(model.backend.device)
    return True
