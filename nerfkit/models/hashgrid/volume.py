"""The hash model's scene: a field, the grid that says where it has density, and the spacing of its samples."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from nerfkit.cameras.rays import Rays
from nerfkit.compute.backend import Requirements
from nerfkit.config.settings import Settings
from nerfkit.errors import RunError
from nerfkit.models.base import RenderOptions
from nerfkit.models.ray_model import RayModel, flat_inputs
from nerfkit.rays.output import Sight
from nerfkit.rays.space import contract

from .field import HashField
from .kernels.backend import new_renderer, requirements, warm_up
from .kernels.reference.renderer import query_hash_field
from .kernels.renderer import HashRenderer
from .kernels.types import HashShape, Marching
from .settings import HashSettings

log = logging.getLogger(__name__)

# The minimum transmittance and the minimum weight of a sample. Training averages over many noisy rays, and gains more
# from many than from exact ones. Rendering does not, so its thresholds are tighter.
_TRAINING_CUTOFFS = 0.05, 0.14
IMAGE_CUTOFFS = 0.003, 0.01
_IMAGE_SPACING = 0.75  # of training's


class HashVolume(RayModel):
    """All that a checkpoint holds of the hash model, and how that is rendered. `HashModel` adds its training."""

    # Checkpoints hold these four under these names.
    spacing: Tensor  # between samples along a ray
    fog: Tensor  # the initial density, which is that where the field's logit is 0
    contraction: Tensor  # its centre and its radius, or zeros in a bounded scene
    cutoffs: Tensor  # the minimum transmittance and the minimum weight in its images

    _image_renderer: tuple[tuple[object, ...], HashRenderer] | None = None

    def __init__(self, settings: Settings) -> None:
        """The model is empty until training lays the field out, or a checkpoint fills it."""
        super().__init__()
        self.configure(settings)
        shape = settings.group(HashSettings)
        self.field = HashField(HashShape(shape.hash_levels, shape.hash_features, shape.hash_width))
        self.register_buffer("spacing", torch.tensor(1.0))
        self.register_buffer("fog", torch.tensor(1.0))
        self.register_buffer("contraction", torch.zeros(4))
        self.register_buffer("cutoffs", torch.tensor(IMAGE_CUTOFFS))

    def forward(self, points: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        """Query the field. Under a contraction, density depends a little on the direction, as the spacing does."""
        points, directions, shape = flat_inputs(points, directions, self.fog)
        grid = self.occupancy
        factor = self.fog
        radius = float(self.contraction[3])
        assert grid is not None
        if radius:
            points = points - self.contraction[:3]
            squares = (each.square().sum(dim=1) for each in (points, torch.linalg.cross(points, directions)))
            far, height = ((1 + square / radius**2).sqrt() for square in squares)
            factor = factor * 4 * height**2 / ((height + 1) * far * (height + far))
            points = contract(points, radius)
        logits, colour = query_hash_field(self.field.net(), points - grid.low, directions)
        return (logits.exp() * factor * grid.contains(points)).view(shape), colour.view(*shape, 3)

    @property
    def is_unbounded(self) -> bool:
        return bool(self.contraction[3])

    def move_to_other_cameras(self, training: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], str]:
        kept = {key: part for key, part in training.items() if not key.startswith(("poses.", "exposure."))}
        return kept, "its bounds are kept"

    def requirements(self, training: bool) -> Requirements:
        return requirements(self.field.shape)

    def _warm_up(self, fused: bool) -> None:
        backend, world = self.backend, self.backend.world
        warm_up(backend, self.field.shape, fused, self.settings.train.refine_poses)
        if backend.is_training and backend.device.type == "cpu" and world.size == world.local_size > 1:
            log.warning(
                "These ranks share one host's cores, and must exchange the hash table's gradient in every step. "
                "One process, without torchrun, uses all the cores and is faster."
            )

    def marching(self, training: bool) -> Marching:
        assert self.occupancy is not None
        x, y, z = self.occupancy.low.tolist()
        a, b, c, radius = self.contraction.tolist()
        min_transmittance, min_weight = _TRAINING_CUTOFFS if training else self.cutoffs.tolist()
        spacing = float(self.spacing) * (1.0 if training else _IMAGE_SPACING)
        return Marching(
            low=(x, y, z),
            side=self.occupancy.side,
            near=float(self.near),
            far=float(self.far),
            spacing=spacing,
            thickness_scale=float(self.fog) * spacing,
            min_transmittance=min_transmittance,
            min_weight=min_weight,
            centre=(a, b, c),
            radius=radius,
        )

    def _render_without_jitter(self, rays: Rays, options: RenderOptions, span: Tensor | None) -> Sight:
        if span is not None:
            # A direction's length changes no sample, so each ray is scaled until its span runs from near to far.
            enter, leave = span.unbind(dim=1)
            scale = (leave - enter) / (self.far - self.near)
            start = enter - scale * self.near
            scaled = Rays(rays.at(start[:, None])[:, 0], scale[:, None] * rays.directions)
            sight = self._render_without_jitter(scaled, options, None)
            return sight._replace(depth=(start + scale * sight.depth) * (sight.opacity > 0))
        options.check_interrupt()
        inputs = *rays, *self.parameters()
        needs_gradient = torch.is_grad_enabled() and any(part.requires_grad for part in inputs)
        renderer = self._renderer_for_images(options.exact, needs_gradient)
        return renderer.see(rays, self.background, options.depth, options.width)

    def _renderer_for_images(self, exact: bool, differentiable: bool) -> HashRenderer:
        """Return the renderer for images. Packing its grid takes time, so it is cached until the model changes."""
        made_from = self.backend, self.field.table, self.occupancy, self.spacing, exact, differentiable
        if not self._image_renderer or any(
            a is not b for a, b in zip(self._image_renderer[0], made_from, strict=True)
        ):
            if self.occupancy is None or not self.occupancy.cells.any():
                raise RunError("the model's occupancy grid is empty. Training refills it")
            marching = self.marching(training=False)
            if exact:  # only those samples are merged whose weights are lost in the products' rounding
                min_weight = 2e-4 if self.backend.precision == "int16" and not differentiable else 1e-6
                marching = marching._replace(min_transmittance=1e-4, min_weight=min_weight)
            renderer = new_renderer(self.backend, self.field.net(), differentiable)
            renderer.set_grid(self.occupancy.cells, marching)
            self._image_renderer = made_from, renderer
        return self._image_renderer[1]

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        names = "spacing", "fog", "cutoffs"
        spacing, fog, cutoffs = (state.get(prefix + name, getattr(self, name)) for name in names)
        if not (0 < float(spacing) < math.inf and 0 < float(fog) < math.inf):
            raise ValueError("its spacing and its initial density must be above 0")
        if not all(0 < cutoff < 1 for cutoff in cutoffs.tolist()):
            raise ValueError("its cut-offs must be between 0 and 1")
        self._image_renderer = None  # which was made from the values that are being replaced
        super()._load_from_state_dict(state, prefix, *rest)
