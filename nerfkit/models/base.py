"""The interface of a model, whose defaults make a whole model out of a radiance field.

R  rays      N  points
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nerfkit.cameras.rays import Rays
from nerfkit.config.settings import ComputeSettings, Settings
from nerfkit.data.extent import Subject
from nerfkit.data.pixels import PixelStore
from nerfkit.data.scene import Scene
from nerfkit.errors import InputError
from nerfkit.host.process_group import ProcessGroup
from nerfkit.kernels import Backend, Requirements, Sight, choose_backend, middle
from nerfkit.kernels.nerf_renderer import NerfRenderer, render_samples
from nerfkit.kernels.types import Composited, FieldOutput, RaySamples, Samples
from nerfkit.models.schedule import Schedule
from nerfkit.rendering.batch import RayBatch, RayOutput, RenderOptions, checked_output
from nerfkit.rendering.occupancy import OccupancyGrid
from nerfkit.rendering.sampler import Level, RaySampler
from nerfkit.rendering.space import Space

TABLE_BYTES = 160  # for each sample of a ray in flight, evaluated or not
_SAMPLE_FLOATS = 4096  # a guess for a field that we do not know


class Model(nn.Module):
    """A radiance field, the way that rays sample it, and its losses. A subclass needs only `forward`.

    Attributes, which are set after the constructor has run:
        near, far: The depths between which the scene lies.
        background: 1.0 for white, or 0.0 for black.
    """

    near: float
    far: float
    background: float
    backend: Backend
    occupancy: OccupancyGrid | None

    def forward(self, points: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        """Return [N] densities and [N, 3] colours, at [N, 3] points of the scene seen along [N, 3] unit directions."""
        raise NotImplementedError(f"{type(self).__name__} has no forward(points, directions)")

    def get_outputs(self, batch: RayBatch) -> RayOutput:
        """Render a batch of rays. By default a pass without gradients places the samples of a second one."""
        space = self._device_space
        rays, kernels = space.rays(batch.rays), self.ray_sampler.kernels(batch)
        hits, levels = self.ray_sampler.trace(
            batch,
            rays,
            space.views(rays),
            self.occupancy,
            lambda *level: self._render_level(batch, kernels, *level),
        )

        def for_all_rays(values: Tensor) -> Tensor:
            return (
                values
                if hits is None
                else values.new_zeros(len(batch), *values.shape[1:]).index_copy(0, hits, values)
            )

        def composite(level: Level) -> tuple[Tensor, Tensor]:
            opacity = for_all_rays(level.result.weights.sum(dim=1))
            return for_all_rays(level.result.colour) + (1 - opacity[:, None]) * batch.background, opacity

        def depth() -> Tensor:
            weights, depths = levels[-1].result.weights, levels[-1].samples.depths
            mean = (weights * depths).sum(dim=1) / weights.sum(dim=1).clamp(min=1e-6)
            along = for_all_rays(mean if batch.is_training else middle(weights, depths))
            return self.space.depths(batch.rays, along) * (opacity > 0)

        if not levels:
            nothing = torch.zeros_like(batch.origins[:, 0])
            return RayOutput(batch.background, nothing, nothing, {"coarse": batch.background})
        colour, opacity = composite(levels[-1])
        output = RayOutput(colour, opacity, depth)
        if batch.is_training:
            output.extras["coarse"] = composite(levels[0])[0]
            met = [each.any() for level in levels for each in (level.samples.kept, level.result.density)]
            output.statistics = torch.stack(met)
            if fits := [level.result.valid for level in levels if level.result.valid is not None]:
                output.valid = fits[0] & fits[-1]
        return output

    def get_loss_dict(self, output: RayOutput, batch: RayBatch) -> dict[str, Tensor]:
        """Return the named terms of the loss, each a mean over the batch. Their sum is minimised."""
        return {"rgb": batch.mse(output.colour)}

    def get_param_groups(self) -> list[dict[str, Any]]:
        """Return groups as for torch's optimisers, with "params" and perhaps an "lr" in the place of `--lrate`."""
        return [{"params": self.parameters()}]

    def after_step(self, step: int) -> None:
        """This is called without gradients, once `step` steps have been taken. It may change tensors in place."""

    # The rest is internal, and is for the built-in models to override.

    def configure(self, settings: Settings) -> None:
        """Take up a run's settings, whose `near` and `far` must have been settled."""
        sampling = settings.sampling
        assert sampling.near is not None and sampling.far is not None
        self.settings, self.near, self.far = settings, sampling.near, sampling.far
        self.background, self.space, self.occupancy = float(settings.data.white_bkgd), Space(), None
        self.subject = Subject()  # of the scene that it is about to be trained on

    @property
    def field_module(self) -> nn.Module:
        """The module that users see as `Run.field`, and whose state a checkpoint holds."""
        return self

    @property
    def is_unbounded(self) -> bool:
        """Whether its rays have no end."""
        return self.space.is_ndc

    @property
    def sampled_range(self) -> tuple[float, float]:
        """`near` and `far`, along the rays that are sampled."""
        return (0.0, 1.0) if self.space.is_ndc else (self.near, self.far)

    @property
    def renders_slowly(self) -> bool:
        """Whether a view takes seconds."""
        return self.backend.device.type == "cpu"

    def fit_to_scene(self, scene: Scene, for_peer_weights: bool) -> None:
        """Settle what a fresh model takes from the scene's cameras."""

    def import_weights(self, path: Path) -> tuple[int, float]:
        """Load another program's weights. Returns their step, and the shift of its rays in pixels."""
        raise InputError(f"{path}: not a nerfkit checkpoint, which is all that this model can start from")

    def move_to_other_cameras(self, training: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], str]:
        """Forget what held only for an earlier scene. Returns the training state that is left, and that in words."""
        self.occupancy = None
        return {}, "only its weights are used"

    def requirements(self, training: bool) -> Requirements:
        sampling = self.settings.sampling
        return Requirements("", TABLE_BYTES * (sampling.N_samples + sampling.N_importance), _SAMPLE_FLOATS)

    def prepare(
        self,
        compute: ComputeSettings,
        training: bool = False,
        world: ProcessGroup | None = None,
        fused: bool = False,
    ) -> Backend:
        """Choose a backend, move to its device, and have its kernels ready. `fused` is from `may_fuse`."""
        needs = self.requirements(training)
        backend = choose_backend(compute, needs, training, world)
        backend.warm_up(needs.network, training, fused)
        return self.use_backend(backend)

    def use_backend(self, backend: Backend) -> Backend:
        self.to(backend.device)
        self.backend, self.occupancy = backend, self.occupancy and self.occupancy.to(backend.device)
        self._device_space = self.space.to(backend.device)
        self.ray_sampler = RaySampler(self.settings.sampling, *self.sampled_range, backend)
        return backend

    def new_schedule(self, store: PixelStore, state: Mapping[str, Tensor]) -> Schedule:
        """Start training on these images, from a checkpoint's training state or an empty one."""
        return Schedule(self, store, state)

    def split_batch(self, batch: RayBatch) -> list[range]:
        """Return the parts of a batch that `get_outputs` can take within the memory allowed."""
        return self.ray_sampler.chunks(batch, self._device_space.rays, self.occupancy)

    def render_picture(self, rays: Rays, options: RenderOptions) -> Sight:
        """Render any number of rays, leaving nothing to chance. It is differentiable in the field and the rays."""
        self.eval()
        whole, sights = RayBatch(*rays, torch.full_like(rays.origins, self.background)), []
        for part in self.split_batch(whole):
            options.between()
            some = slice(part.start, part.stop)
            span = (
                None
                if options.span is None
                else self.space.sampled_depths(rays.take(some), options.span[some])
            )
            batch = RayBatch(*rays.take(some), whole.background[some], _span=span)
            output = checked_output(self.get_outputs(batch), batch)
            sights.append(
                (output.colour, output.opacity, output.depth if options.depth else 0 * output.opacity)
            )
        return (
            Sight(*map(torch.cat, zip(*sights, strict=True)))
            if sights
            else Sight(rays.origins, *rays.origins.T[:2])
        )

    def _render_level(
        self, batch: RayBatch, kernels: NerfRenderer, samples: RaySamples, level: int
    ) -> Composited:
        def query(packed: Samples) -> FieldOutput:
            self.backend.work.forward(len(packed.points), 0)
            output = query_field(self, packed.points, packed.views.repeat_interleave(packed.counts, dim=0))
            return FieldOutput(*(part.float() for part in output))

        with torch.set_grad_enabled(torch.is_grad_enabled() and level == len(self.ray_sampler.counts) - 1):
            return render_samples(query, samples, last_interval=0.0)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no backend, whose kernels are bound to this model's memory."""
        return {name: value for name, value in super().__getstate__().items() if name not in _BOUND}


_BOUND = "backend", "ray_sampler", "_renderer", "_picture_renderer"
RESERVED = "near", "far", "background", "settings", "space", "occupancy", "subject", "backend", "ray_sampler"
"""The attributes that nerfkit sets on a Model."""


class FieldModel(Model):
    """A model made of any module that has the `forward` of one."""

    def __init__(self, field: nn.Module) -> None:
        super().__init__()
        self.field = field

    @property
    def field_module(self) -> nn.Module:
        return self.field

    def forward(self, points: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        return self.field(points, directions)


def query_field(field: Any, points: Tensor, directions: Tensor) -> FieldOutput:
    """Call a user's field on [N, 3] points and directions, and check what it gives."""
    output, count = field(points, directions), len(points)
    parts = output if isinstance(output, tuple | list) else [output]
    shapes = [list(part.shape) if isinstance(part, Tensor) else type(part).__name__ for part in parts]
    if (
        len(parts) != 2
        or shapes[1] != [count, 3]
        or not isinstance(parts[0], Tensor)
        or parts[0].numel() != count
    ):
        given = " and ".join(map(str, shapes))
        raise InputError(
            f"for N = {count} points a field must give [N] densities and [N, 3] colours, not {given}"
        )
    return FieldOutput(parts[0].reshape(count), parts[1])


def flat_inputs(points: Tensor, directions: Tensor, like: Tensor) -> tuple[Tensor, Tensor, torch.Size]:
    """Return [..., 3] points and directions as [N, 3] on the device of `like`, and the shape that they had."""
    points, directions = torch.broadcast_tensors(points.to(like), directions.to(like))
    if points.shape[-1:] != (3,):
        raise InputError(f"points and directions must be [..., 3], not {list(points.shape)}")
    return points.reshape(-1, 3), F.normalize(directions.reshape(-1, 3), dim=1), points.shape[:-1]
