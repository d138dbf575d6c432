"""What changes as a model trains: its learning rate, its batches and its occupancy grid."""

import logging
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from nerfkit.data.pixels import PixelStore
from nerfkit.errors import InputError, RunError
from nerfkit.kernels.optimizers import DenseAdam, ParameterGroup
from nerfkit.kernels.pixel_types import TileBatch
from nerfkit.rendering.hull import trusted_hull
from nerfkit.rendering.occupancy import OccupancyGrid, OccupancyUpdater

if TYPE_CHECKING:
    from nerfkit.models.base import Model

log = logging.getLogger(__name__)

PIXELS, ORDER, JITTER, PROBES, SWAPS, NOISE = range(6)  # separate streams of random numbers
_MOST_CROPPED = 0.25  # of `max_time`: a short run must still see the whole of its images
_LARGEST_USEFUL = 0.25  # of the sampled space; the density says more than a hull larger than this
_GRID_RESOLUTION, _RAYS_PER_UPDATE, _LIFETIME = 96, 32_768, 5  # of a grid that is learned from the density


class Plan(NamedTuple):
    """What a step is to do."""

    rays: int  # over all its batches and ranks
    rates: Sequence[float]  # one for each of the schedule's `optimizers`
    cropped: bool = False  # whether the rays come from the centres of the images only


class StepResult(NamedTuple):
    """What a step found, over all the ranks. A GPU reports that of a few steps ago."""

    mse: float  # of the colours. It is NaN if the step was skipped because it was not finite.
    losses: Mapping[str, float] = {}  # this rank's share of each term
    statistics: Sequence[float] = ()  # the sums of `RayOutput.statistics`
    rays: int = 0

    @property
    def is_skip(self) -> bool:
        return not np.isfinite(self.mse)


class Restart(Exception):
    """A model has started afresh, so the optimiser, the error map and the poses must too."""


class Schedule:
    """The schedule of the NeRF paper, with empty space skipped. Methods take the steps done and the run's clock."""

    samples_by_error = False  # whether pixels are sampled from an error map, and not from a shuffle
    random_background = 0.0  # as in TrainingImages
    poses_after, poses_every = 200, 1  # steps. Poses need a rough scene to be held against.
    grows = False  # whether its steps get heavier by design

    def __init__(self, model: "Model", store: PixelStore, state: Mapping[str, Tensor]) -> None:
        self.model, self.train, self.world = model, model.settings.train, model.backend.world
        self.age = 0  # steps since the model was fresh
        self.optimizers = self._start(store, state)

    @property
    def pivot(self) -> np.ndarray:
        """The point about which a checkpoint's pose gradients turn."""
        return np.zeros(3)

    def plan(self, step: int, elapsed: float) -> Plan:
        train, used = self.train, self.train.time_used(elapsed)
        # A run that ends by the clock ends at the rate that `N_iters` steps would have reached.
        decay = 0.1 ** (
            max(step, train.N_iters * used) / (1000 * train.lrate_decay) if train.lrate_decay else 0
        )
        cropped = bool(train.no_batching) and step < train.precrop_iters and used < _MOST_CROPPED
        return Plan(train.N_rand * train.accumulate, [rate * decay for rate in self._rates], cropped)

    def fused_step(self, batch: TileBatch, plan: Plan) -> StepResult:
        """Take a whole step in one kernel. It is called only if `can_fuse`."""
        raise NotImplementedError

    @property
    def can_fuse(self) -> bool:
        return False

    def after_step(self, step: int, elapsed: float, plan: Plan, result: StepResult) -> bool:
        """Follow up a step that was not skipped. Returns whether the error map is due to be rebuilt."""
        model, updater, self.age = self.model, self.model.ray_sampler.updater, step + 1
        if (
            updater
            and model.occupancy
            and not plan.cropped
            and self.age % max(1, _RAYS_PER_UPDATE // plan.rays) == 0
        ):
            updater.update(self.world)
            cells = updater.grid(margin=True).cells
            # A model that has lost all its density needs the room to find it again. A graph needs the same memory.
            model.occupancy.cells.copy_(torch.where(cells.any(), cells, model.occupancy.cells))
        with torch.no_grad():
            model.after_step(self.age)
        if [id(each) for each in model.parameters()] != self._identities:
            raise RunError(
                f"by step {self.age} the model has replaced a parameter. It may change them only in place"
            )
        return False

    def diverged(self, step: int, count: int) -> NoReturn:
        """Raise RunError or Restart, after `count` steps in a row that were not finite."""
        raise RunError(
            f"the {count} steps up to {step + 1} were not finite. Earlier checkpoints are intact. "
            "Try a lower --lrate, or --grad_clip"
        )

    def state(self) -> dict[str, Tensor]:
        """Return what resuming needs, under its keys in a checkpoint. Every rank must call it."""
        updater = self.model.ray_sampler.updater
        return {"quiet": _LIFETIME - updater.synchronize(self.world)} if updater else {}

    def _start(self, store: PixelStore, state: Mapping[str, Tensor]) -> list[ParameterGroup]:
        """Make the model ready to train, and return its optimisers."""
        model, train = self.model, self.train
        if not train.no_batching and (train.precrop_iters or train.valid_ratio >= 0):
            log.info("precrop_iters and valid_ratio have no effect without no_batching.")
        self._set_up_skipping(store, state.get("quiet"))
        self._identities = [id(each) for each in model.parameters()]
        names = {id(each): name for name, each in model.field_module.named_parameters()}
        groups, self._rates = [], []
        for group in model.get_param_groups():
            if unknown := set(group) - {"params", "lr"}:
                raise InputError(f"a parameter group takes only params and lr, not {min(unknown)}")
            given = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
            given = [each for each in given if each.requires_grad]
            if any(id(each) not in names or each.dtype != torch.float32 for each in given):
                raise InputError(
                    "each parameter to train must be float32, the model's own, and in only one group"
                )
            if given:
                groups.append({names.pop(id(each)): each for each in given})
                self._rates.append(float(group.get("lr", train.lrate)))
        if not groups:
            raise InputError("the model has no parameter that requires a gradient")
        return [DenseAdam(group, self.world, model.settings.compute.shard_optimizer) for group in groups]

    def _set_up_skipping(self, store: PixelStore, quiet: Tensor | None) -> None:
        """Give the model a grid if it should have one. `quiet` counts the updates since each cell showed density."""
        model, sampler = self.model, self.model.ray_sampler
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


def wants_skipping(model: "Model") -> bool:
    return model.settings.sampling.skip_empty and not model.backend.is_reference


def apply_hull(model: "Model", store: PixelStore) -> bool:
    """Confine a model to the visual hull of the images, if they have a good one."""
    hull = None if model.space.is_ndc else trusted_hull(store, model.near, model.far)
    if hull is None:
        return False
    if hull.share > _LARGEST_USEFUL:
        log.info("No hull is carved: the outlines leave %.0f%% of the space.", 100 * hull.share)
        return False
    log.info("Skipping empty space: the outlines leave %.1f%% of what the cameras sample.", 100 * hull.share)
    model.occupancy = hull.grid.to(model.backend.device)
    return True
