"""The classic model: a coarse and a fine network, and the way that rays sample them.

R  rays      S  samples on each
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nerfkit.cameras.rays import Rays
from nerfkit.config.settings import ComputeSettings, Settings
from nerfkit.data.extent import Subject
from nerfkit.fields.classic import ClassicField, FieldShape
from nerfkit.host.team import Team
from nerfkit.kernels import Backend, Samples, Sight, choose_backend, composite, middle, random, sample_weights
from nerfkit.kernels import sampling as along
from nerfkit.render.look import Look
from nerfkit.render.occupancy import Occupancy
from nerfkit.render.space import Space

# Past this many, the [R, S] tables of a chunk outgrow the cache and gain nothing.
_MOST_CPU_RAYS = 4096


class Draws(NamedTuple):
    """A training batch's random choices, made before it is cut up so that chunk sizes change nothing."""

    jitter: Tensor | None = None  # [R, coarse samples] uniform
    importance: Tensor | None = None  # [R, added samples] uniform
    noise: Tensor | None = None  # [R, all samples of both levels]
    scouts: Tensor | None = None  # [R] bool: rays that ignore the occupancy grid

    def take(self, which: Tensor) -> "Draws":
        return Draws(*(None if draw is None else draw[which] for draw in self))


class Piece(NamedTuple):
    """Some of the rays, as one network renders them."""

    level: int  # the network's index in `ClassicModel.fields`
    rays: Tensor  # [R] indices
    colour: Tensor  # [R, 3]
    weights: Tensor  # [R, S]
    depths: Tensor  # [R, S]
    density: Tensor  # [R, S]


class ClassicModel(nn.Module):
    def __init__(self, settings: Settings) -> None:
        """Fresh networks. `near` and `far` must have been settled."""
        super().__init__()
        model, sampling = settings.model, settings.sampling
        assert sampling.near is not None and sampling.far is not None
        self.sampling, self.space, self._depths = sampling, Space(), (sampling.near, sampling.far)
        self.background = float(settings.data.white_bkgd)
        self.occupancy: Occupancy | None = None
        self.subject = Subject()  # of the scene that it is about to be trained on

        generator = torch.Generator().manual_seed(settings.train.seed)
        octaves = (0, 0) if model.i_embed == -1 else (model.multires, model.multires_views)
        sizes = [(model.netdepth, model.netwidth), (model.netdepth_fine, model.netwidth_fine)]
        self.fields = [
            ClassicField(FieldShape(*size, *octaves, model.use_viewdirs, 3 + model.embed_depth), generator)
            for size in sizes[: 2 if sampling.N_importance else 1]
        ]
        for name, field in zip(("coarse", "fine"), self.fields, strict=False):
            self.add_module(name, field)

    @property
    def near(self) -> float:
        """Along the rays that are sampled, as is `far`."""
        return 0.0 if self.space.is_ndc else self._depths[0]

    @property
    def far(self) -> float:
        return 1.0 if self.space.is_ndc else self._depths[1]

    def get_extra_state(self) -> Tensor:
        return self.space.row()

    def set_extra_state(self, state: Tensor) -> None:
        self.space = Space.from_row(state)

    def even_depths(self) -> Tensor:
        return along.even_depths(
            self.near, self.far, self.sampling.N_samples, self.sampling.lindisp and self.near > 0
        )

    def prepare(self, compute: ComputeSettings, training: bool = False, team: Team | None = None) -> Backend:
        """Choose a backend, move to its device, and have its kernels ready."""
        largest = max((field.network() for field in self.cpu().fields), key=lambda network: network.flops)
        counts = self.sampling.N_samples, self.sampling.N_importance
        backend = choose_backend(compute, largest, counts, training, team)
        self.to(backend.device)
        self.occupancy = self.occupancy and self.occupancy.to(backend.device)
        backend.warm_up(self.fields[0].network())
        return backend

    def draw(self, rays: Tensor, keys: tuple[int, int]) -> Draws:
        """The jitter and the noise, each from its key, for [R] indices into a training batch."""
        sampling = self.sampling
        coarse, added, draws = sampling.N_samples, sampling.N_importance, Draws()
        if sampling.perturb > 0:
            uniform = random.uniforms(keys[0], rays, coarse + added)
            draws = Draws(uniform[:, :coarse], uniform[:, coarse:])
        if sampling.raw_noise_std > 0:
            draws = draws._replace(
                noise=random.normals(keys[1], rays, 2 * coarse + added) * sampling.raw_noise_std
            )
        return draws

    def see(self, rays: Rays, backend: Backend, look: Look) -> Sight:
        """By the last network. It is differentiable in that network and in the rays."""
        if torch.is_grad_enabled() and any(part.requires_grad for part in rays):
            backend = backend.with_point_gradients()
        seen = F.pad(torch.full_like(rays.directions, self.background), (0, 2))
        for piece in self.pieces(self.space.rays(rays), backend, Draws()):
            if piece.level == len(self.fields) - 1:
                parts = piece.colour, piece.weights.sum(dim=1), middle(piece.weights, piece.depths)
                seen[piece.rays] = torch.column_stack(parts)
            look.between()
        return Sight(seen[:, :3], seen[:, 3], self.space.depths(rays, seen[:, 4]) * (seen[:, 3] > 0))

    def pieces(self, rays: Rays, backend: Backend, draws: Draws) -> Iterator[Piece]:
        """Render with each network, a bounded number of samples at a time. The rays are from `space.rays`.

        No gradient passes between pieces, so the caller can run each one's backward pass before
        asking for the next. A ray that a level leaves out shows the background.
        """
        sampling, device = self.sampling, backend.device
        even = self.even_depths().to(device)
        size = min(backend.room.rays, _MOST_CPU_RAYS) if device.type == "cpu" else backend.room.rays
        for chunk in self._near_the_grid(rays, draws).split(size):
            # A coarse sample is kept if any of its stratum is occupied. Otherwise a part thinner than the
            # spacing could not be found, and the coarse network could not widen it to guide the fine one.
            kept = self._kept(
                Occupancy.touches, rays.take(chunk), along.strata(even), draws.take(chunk), len(even)
            )
            chunk, kept = chunk[kept.any(dim=1)], kept[kept.any(dim=1)]
            mine, drawn = rays.take(chunk), draws.take(chunk)
            depths = (
                even.expand(len(chunk), -1) if drawn.jitter is None else along.jittered(even, drawn.jitter)
            )
            weights = torch.zeros(depths.shape, device=device)
            for piece in self._level(0, mine, depths, kept, drawn, backend):
                weights[piece.rays] = piece.weights.detach()
                yield piece._replace(rays=chunk[piece.rays])
            if sampling.N_importance and len(chunk):
                uniform = drawn.importance
                if uniform is None:
                    uniform = torch.linspace(0, 1, sampling.N_importance, device=device).expand(
                        len(chunk), -1
                    )
                depths = (
                    torch.cat([depths, along.importance_depths(depths, weights, uniform)], dim=1)
                    .sort()
                    .values
                )
                kept = self._kept(Occupancy.holds, mine, depths, drawn, depths.shape[1])
                for piece in self._level(1, mine, depths, kept, drawn, backend):
                    yield piece._replace(rays=chunk[piece.rays])

    def points(self, field: ClassicField, rays: Rays, depths: Tensor) -> Tensor:
        """[R, S] -> [R, S, coordinates]: the network's inputs."""
        points = self.space.points(rays.at(depths))
        if field.shape.coordinates == 3:
            return points
        return torch.cat([points, depths[..., None] * self.space.density_scale], dim=2)

    def _near_the_grid(self, rays: Rays, draws: Draws) -> Tensor:
        if self.occupancy is None or draws.scouts is not None:
            return torch.arange(len(rays.origins), device=rays.origins.device)
        enter, leave = self.occupancy.box_depths(rays)
        return (enter <= leave).nonzero()[:, 0]

    def _kept(
        self,
        test: Callable[[Occupancy, Rays, Tensor], Tensor],
        rays: Rays,
        depths: Tensor,
        draws: Draws,
        count: int,
    ) -> Tensor:
        """[R, count] bool: the samples to evaluate."""
        if self.occupancy is None:
            return torch.ones(len(rays.origins), count, dtype=torch.bool, device=depths.device)
        kept = test(self.occupancy, rays, depths)
        return kept if draws.scouts is None else kept | draws.scouts[:, None]

    def _level(
        self, level: int, rays: Rays, depths: Tensor, kept: Tensor, draws: Draws, backend: Backend
    ) -> Iterator[Piece]:
        field, first_noise, counts = self.fields[level], level * self.sampling.N_samples, kept.sum(dim=1)
        for group in _groups(counts, backend.samples_in_flight):
            mine, z = rays.take(group), depths[group]
            slots = kept[group].view(-1).nonzero()[:, 0]  # the packed samples' places in [R * S]
            lengths = along.interval_lengths(z, mine.directions)
            points, scale = self.points(field, mine, z), self.space.density_scale
            noise = (
                torch.zeros_like(z)
                if draws.noise is None
                else draws.noise[group, first_noise:][:, : z.shape[1]]
            )
            packed = [
                table.flatten(0, 1).index_select(0, slots) for table in (points, lengths * scale, noise)
            ]
            views = self.space.views(mine)
            shaded = backend.shade(field.network(), Samples._make([*packed, counts[group], views]))

            density = z.new_zeros(z.numel()).index_copy(0, slots, shaded.density * scale).view(z.shape)
            colour = z.new_zeros(z.numel(), 3).index_copy(0, slots, shaded.colour).view(*z.shape, 3)
            weights = sample_weights(density, lengths)
            yield Piece(level, group, composite(weights, colour, self.background), weights, z, density)


def _groups(counts: Tensor, most: int) -> Iterator[Tensor]:
    """Indices of the rays that have samples, in runs of at most `most` samples or else one ray."""
    rays = counts.nonzero()[:, 0]
    totals, start = counts[rays].cumsum(0).cpu(), 0
    while start < len(rays):
        before = int(totals[start - 1]) if start else 0
        end = max(start + 1, int(torch.searchsorted(totals, before + most, right=True)))
        yield rays[start:end]
        start = end
