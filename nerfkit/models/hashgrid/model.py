"""The hash model: a field, the grid that says where it has density, and the spacing of its samples."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from nerfkit.cameras.rays import Rays
from nerfkit.config.settings import Settings
from nerfkit.data.pixels import PixelStore
from nerfkit.errors import RunError
from nerfkit.kernels import Requirements, Sight, depths_at, query_hash_field
from nerfkit.kernels.hash_renderer import HashRenderer, unjittered
from nerfkit.kernels.hash_types import MIDDLE, OPACITY, HashShape, Marching
from nerfkit.kernels.pixel_types import JITTER
from nerfkit.kernels.types import split_evenly
from nerfkit.models.base import Model, flat_inputs
from nerfkit.models.hashgrid.field import HashField
from nerfkit.models.hashgrid.schedule import HashSchedule
from nerfkit.rendering.batch import RayBatch, RayOutput, RenderOptions
from nerfkit.rendering.space import contract

# The least transmittance and the least weight. In training they only trade noise for speed, and it gains more from
# many rays than from exact ones. A picture has no second chance at a pixel.
_TRAINING_CUTOFFS, _PICTURE_CUTOFFS = (0.05, 0.14), (0.003, 0.01)
_PICTURE_SPACING = 0.75  # of training's
_RAY_BYTES, _SAMPLE_FLOATS = 32_768, 512  # of plain torch, which needs the most


class HashModel(Model):
    # Checkpoints hold these four under these names.
    spacing: Tensor  # between samples along a ray
    fog: Tensor  # the initial density, which is that where the field's logit is 0
    contraction: Tensor  # its centre and its radius, or zeros in a bounded scene
    cutoffs: Tensor  # the least transmittance and the least weight in its pictures

    _renderer: HashRenderer  # for training
    _picture_renderer: tuple[tuple[object, ...], HashRenderer] | None = None
    distortion_weight: Tensor | None = None  # a tensor, so that it can change between the replays of a graph

    def __init__(self, settings: Settings) -> None:
        """The model is empty until training lays the field out, or a checkpoint fills it."""
        super().__init__()
        self.configure(settings)
        shape = settings.hash
        self.field = HashField(HashShape(shape.hash_levels, shape.hash_features, shape.hash_width))
        self.register_buffer("spacing", torch.tensor(1.0))
        self.register_buffer("fog", torch.tensor(1.0))
        self.register_buffer("contraction", torch.zeros(4))
        self.register_buffer("cutoffs", torch.tensor(_PICTURE_CUTOFFS))

    def forward(self, points: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        """Query the field. Under a contraction, density depends a little on the direction, as the spacing does."""
        points, directions, shape = flat_inputs(points, directions, self.fog)
        grid, factor, radius = self.occupancy, self.fog, float(self.contraction[3])
        assert grid is not None
        if radius:
            points = points - self.contraction[:3]
            squares = (each.square().sum(dim=1) for each in (points, torch.linalg.cross(points, directions)))
            far, height = ((1 + square / radius**2).sqrt() for square in squares)
            factor, points = (
                factor * 4 * height**2 / ((height + 1) * far * (height + far)),
                contract(points, radius),
            )
        logits, colour = query_hash_field(self.field.net(), points - grid.low, directions)
        return (logits.exp() * factor * grid.contains(points)).view(shape), colour.view(*shape, 3)

    def get_outputs(self, batch: RayBatch) -> RayOutput:
        renderer, jitter = self._renderer, batch.columns(JITTER, 2)
        colour, opacity, step_sum, distortion, _, kept, valid = renderer(batch.rays, jitter)

        def depth() -> Tensor:
            """This takes the spacing from the host, so a loss that uses it cannot be replayed as a CUDA graph."""
            rays, steps = torch.cat([*batch.rays, jitter], dim=1), step_sum / opacity.clamp(min=1e-6)
            return torch.where(opacity > 0, depths_at(rays, renderer.cells, renderer.marching, steps), 0)

        colour = colour + (1 - opacity[:, None]) * batch.background
        output = RayOutput(colour, opacity, depth, {"distortion": distortion})
        output.statistics, output.valid = (
            kept.sum(dim=0, keepdim=True),
            valid if self.backend.uses_triton else None,
        )
        return output

    def get_loss_dict(self, output: RayOutput, batch: RayBatch) -> dict[str, Tensor]:
        losses = {"rgb": batch.mse(output.colour)}
        if self.distortion_weight is not None:
            losses["distortion"] = (
                self.distortion_weight * (batch.weight * output.extras["distortion"]).mean()
            )
        return losses

    @property
    def is_unbounded(self) -> bool:
        return bool(self.contraction[3])

    @property
    def renders_slowly(self) -> bool:
        return False

    def move_to_other_cameras(self, training: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], str]:
        return {
            key: part for key, part in training.items() if not key.startswith(("poses.", "exposure."))
        }, "its bounds are kept"

    def requirements(self, training: bool) -> Requirements:
        shape = self.field.shape
        floats = max(_SAMPLE_FLOATS, shape.levels * (5 * shape.features + 24) + 2 * shape.width)
        return Requirements("hash", _RAY_BYTES, floats, hash_shape=shape)

    def new_schedule(self, store: PixelStore, state: Mapping[str, Tensor]) -> HashSchedule:
        self.cutoffs = self.cutoffs.new_tensor(_PICTURE_CUTOFFS)
        schedule = HashSchedule(self, store, state)
        self._renderer = schedule.renderer
        return schedule

    def split_batch(self, batch: RayBatch) -> list[range]:
        return split_evenly(range(len(batch)), -(-len(batch) // self._renderer.most_rays))

    def marching(self, training: bool) -> Marching:
        assert self.occupancy is not None
        (x, y, z), (a, b, c, radius) = self.occupancy.low.tolist(), self.contraction.tolist()
        transmittance, weight = _TRAINING_CUTOFFS if training else self.cutoffs.tolist()
        share = 1.0 if training else _PICTURE_SPACING
        spacing, depths = float(self.spacing) * share, (float(self.near), float(self.far))
        thinning = float(self.fog) * spacing, transmittance, weight
        return Marching((x, y, z), self.occupancy.side, *depths, spacing, *thinning, (a, b, c), radius)

    def render_picture(self, rays: Rays, options: RenderOptions) -> Sight:
        if options.span is not None:
            # A direction's length changes no sample, so each ray is scaled until its span runs from near to far.
            enter, leave = options.span.unbind(dim=1)
            scale = (leave - enter) / (self.far - self.near)
            start = enter - scale * self.near
            scaled = Rays(rays.at(start[:, None])[:, 0], scale[:, None] * rays.directions)
            sight = self.render_picture(scaled, options._replace(span=None))
            return sight._replace(depth=(start + scale * sight.depth) * (sight.opacity > 0))
        options.between()
        wanted = torch.is_grad_enabled() and any(part.requires_grad for part in (*rays, *self.parameters()))
        renderer, table = self._renderer_for_pictures(options.exact, wanted), unjittered(rays)
        rendered = renderer.render(table)
        opacity, depth = rendered[:, OPACITY], torch.zeros_like(rendered[:, OPACITY])
        if options.depth:
            hit = (opacity > 0).nonzero()[:, 0]
            depth[hit] = depths_at(table[hit], renderer.cells, renderer.marching, rendered[hit, MIDDLE])
        return Sight(rendered[:, :OPACITY] + (1 - opacity[:, None]) * self.background, opacity, depth)

    def _renderer_for_pictures(self, exact: bool, differentiable: bool) -> HashRenderer:
        """A renderer packs the grid once, so it is kept for as long as nothing that it was made from is replaced."""
        made_from = self.backend, self.field.table, self.occupancy, self.spacing, exact, differentiable
        if not self._picture_renderer or any(
            a is not b for a, b in zip(self._picture_renderer[0], made_from, strict=True)
        ):
            if self.occupancy is None or not self.occupancy.cells.any():
                raise RunError(
                    "the model's occupancy grid is empty, so it has nothing to show. Training refills it"
                )
            marching, renderer = (
                self.marching(False),
                self.backend.hash_renderer(self.field.net(), differentiable),
            )
            marching = marching._replace(min_transmittance=1e-4, min_weight=1e-6) if exact else marching
            renderer.set_grid(self.occupancy.cells, marching)
            self._picture_renderer = made_from, renderer
        return self._picture_renderer[1]

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        spacing, fog, cutoffs = (
            state.get(prefix + name, getattr(self, name)) for name in ("spacing", "fog", "cutoffs")
        )
        if not (0 < float(spacing) < math.inf and 0 < float(fog) < math.inf):
            raise ValueError("its spacing and its initial density must be above 0")
        if not all(0 < cutoff < 1 for cutoff in cutoffs.tolist()):
            raise ValueError("its cut-offs must be between 0 and 1")
        self._picture_renderer = None  # which was made from the values that are being replaced
        super()._load_from_state_dict(state, prefix, *rest)
