"""The classic model: a coarse and a fine network, each trained on its own picture."""

import logging
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from nerfkit.config.settings import Settings
from nerfkit.data.pixels import PixelStore
from nerfkit.data.scene import Scene
from nerfkit.host.limits import require_memory
from nerfkit.kernels import Requirements, Work, query_network
from nerfkit.kernels.nerf_renderer import NerfRenderer
from nerfkit.kernels.optimizers import ParameterGroup
from nerfkit.kernels.types import Composited, RaySamples, Samples
from nerfkit.models.base import TABLE_BYTES, Model, flat_inputs
from nerfkit.models.nerf import peer_weights
from nerfkit.models.nerf.field import FieldShape, NerfField
from nerfkit.models.nerf.placing import choose_space
from nerfkit.models.schedule import Plan, Schedule, StepResult
from nerfkit.rendering.batch import RayBatch, RayOutput
from nerfkit.rendering.space import Space

log = logging.getLogger(__name__)

_DEAD_STEPS = 20  # steps in which a network has no density anywhere before it is given some
_BYTES_A_WEIGHT = 28  # with its gradient, its two moments, and a copy of those three as it is saved
_HULL_THICKNESS = 4.0  # optical, across a cube of the hull's volume, before the first step


class NerfModel(Model):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.configure(settings)
        model, generator = settings.model, torch.Generator().manual_seed(settings.train.seed)
        octaves = (0, 0) if model.i_embed == -1 else (model.multires, model.multires_views)
        sizes = [(model.netdepth, model.netwidth), (model.netdepth_fine, model.netwidth_fine)]
        sizes = sizes[: 2 if settings.sampling.N_importance else 1]
        if torch.get_default_device().type != "meta":  # as it is while a checkpoint is read
            weights = sum(depth * width**2 for depth, width in sizes)
            require_memory(_BYTES_A_WEIGHT * weights, "a network of this size", "Lower netwidth or netdepth")
        self.fields = [
            NerfField(FieldShape(*size, *octaves, model.use_viewdirs, 3 + model.embed_depth), generator)
            for size in sizes
        ]
        for name, field in zip(("coarse", "fine"), self.fields, strict=False):
            self.add_module(name, field)

    def forward(self, points: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        """Query the last network. Under `embed_depth` outside NDC, points are taken to be halfway from near to far."""
        field, space = self.fields[-1], self.space
        points, directions, shape = flat_inputs(points, directions, field.density.bias)
        rays, depths, stretch = space.locate(points, directions)
        if self.occupancy:
            stretch = stretch * self.occupancy.holds(rays, depths)[:, 0]
        scaled, along = space.scaled(rays, depths)
        fourth = along if space.is_ndc else along + space.scale * (self.near + self.far) / 2
        inputs, zeros = torch.cat([scaled.at(along)[:, 0], fourth], dim=1), torch.zeros_like(stretch)
        samples = Samples(
            inputs[:, : field.shape.coordinates], zeros, zeros, zeros.long() + 1, space.views(rays)
        )
        density, colour = query_network(field.network(), samples, Work())
        return (density * stretch * space.density_scale).view(shape), colour.view(*shape, 3)

    def get_loss_dict(self, output: RayOutput, batch: RayBatch) -> dict[str, Tensor]:
        losses = {"rgb": batch.mse(output.colour)}
        if len(self.fields) == 2:
            losses["rgb_coarse"] = batch.mse(output.extras["coarse"])
        return losses

    def _render_level(
        self, batch: RayBatch, kernels: NerfRenderer, samples: RaySamples, level: int
    ) -> Composited:
        with torch.set_grad_enabled(
            torch.is_grad_enabled() and (batch.is_training or level == len(self.fields) - 1)
        ):
            return self.render_network(kernels, samples, level)

    def render_network(self, kernels: NerfRenderer, samples: RaySamples, level: int) -> Composited:
        """Render samples with the coarse network, whose `level` is 0, or the fine one."""
        rays, depths = self._device_space.scaled(samples.rays, samples.depths)
        result = kernels.render(
            self.fields[level].network(), samples._replace(rays=rays, depths=depths), level
        )
        return result._replace(density=result.density * self.space.density_scale)

    def get_extra_state(self) -> Tensor:
        return self.space.row()

    def set_extra_state(self, state: Tensor) -> None:
        self.space = Space.from_row(state)

    def fit_to_scene(self, scene: Scene, for_peer_weights: bool) -> None:
        self.space = choose_space(self.settings, scene, self.subject, for_peer_weights)

    def import_weights(self, path: Path) -> tuple[int, float]:
        step = peer_weights.import_weights(path, self.fields)
        log.info("nerf-pytorch casts rays through pixel corners, so this run's cameras move by half a pixel.")
        return step, peer_weights.PIXEL_SHIFT

    def requirements(self, training: bool) -> Requirements:
        largest = max((field.network() for field in self.cpu().fields), key=lambda network: network.flops)
        counts = self.settings.sampling.N_samples, self.settings.sampling.N_importance
        units, refines = (
            sum(len(layer.bias) for layer in largest.layers()),
            training and self.settings.train.refine_poses,
        )
        if refines and self.settings.compute.backend != "reference":
            log.info(
                "Refining poses needs gradients that the tuned kernels leave out, so the networks run in plain torch."
            )
        return Requirements("nerf", TABLE_BYTES * sum(counts), 2 * units, largest, counts, refines)

    def new_schedule(self, store: PixelStore, state: Mapping[str, Tensor]) -> Schedule:
        return NerfSchedule(self, store, state)


class NerfSchedule(Schedule):
    """A schedule that also revives a network whose density, a ReLU, is zero everywhere and so has no gradient."""

    model: NerfModel

    def _start(self, store: PixelStore, state: Mapping[str, Tensor]) -> list[ParameterGroup]:
        model, had_grid = self.model, self.model.occupancy is not None
        self._dead_for = state["dead_for"].tolist() if "dead_for" in state else [0] * len(model.fields)
        optimizers = super()._start(store, state)
        if model.occupancy and not had_grid and not model.ray_sampler.updater:
            for field in model.fields:
                if field.is_uniform:  # most of a hull is the object, and density is slow to grow from nothing
                    field.reset_density(
                        _HULL_THICKNESS / model.occupancy.volume ** (1 / 3) / model.space.scale
                    )
        return optimizers

    def after_step(self, step: int, elapsed: float, plan: Plan, result: StepResult) -> bool:
        for level, (name, field) in enumerate(zip(("coarse", "fine"), self.model.fields, strict=False)):
            has_samples, has_density = result.statistics[2 * level : 2 * level + 2]
            self._dead_for[level] = 0 if has_density else self._dead_for[level] + bool(has_samples)
            if self._dead_for[level] >= _DEAD_STEPS:
                log.warning(
                    "By step %d the %s network had lost all its density, so it gets some back.",
                    step + 1,
                    name,
                )
                field.reset_density()
                self._dead_for[level] = 0
        return super().after_step(step, elapsed, plan, result)

    def state(self) -> dict[str, Tensor]:
        return super().state() | {"dead_for": torch.tensor(self._dead_for)}
