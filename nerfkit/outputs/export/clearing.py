"""Teaching a classic model that the space which it skips is empty, so that it needs no occupancy grid.

The teacher is the model as it was, so no data is needed. Each step holds its picture to the teacher's along some rays
of the training cameras, and pushes its density below zero at skipped places on those rays.

R  rays      S  samples on each
"""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor
from tqdm import trange

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.rays import Rays, camera_table, pixel_rays
from nerfkit.kernels import Backend, Samples, sampling
from nerfkit.render.classic import ClassicModel, Draws

_RAYS, _PROBED_RAYS, _PROBES = 128, 512, 12  # in a step; the last are on each probed ray, for each network
_FIRST_RATE, _LAST_RATE, _WARM_UP = 5e-4, 2e-5, 20
_MARGIN = 0.02  # an optical thickness over one coarse step, by which the density is to stay below zero
_WEIGHT = 0.02  # of the probes' loss, against the picture's


def random_rays(cameras: Sequence[Camera], count: int, generator: torch.Generator) -> Rays:
    table = camera_table(cameras)[torch.randint(len(cameras), (count,), generator=generator)]
    return pixel_rays(table, (torch.rand(count, generator=generator) * table[:, 16] * table[:, 17]).long())


def cleared(teacher: ClassicModel, backend: Backend, cameras: Sequence[Camera], steps: int) -> ClassicModel:
    """A copy without a grid."""
    student, generator = copy.deepcopy(teacher), torch.Generator().manual_seed(0)
    adam = torch.optim.Adam(student.parameters())
    for step in trange(
        steps if teacher.occupancy else 0, desc="Clearing", leave=False, unit="step", disable=None
    ):
        rays = teacher.space.rays(random_rays(cameras, _PROBED_RAYS, generator).to(backend.device))
        adam.zero_grad()
        _hold_picture(teacher, student, backend, rays.take(slice(_RAYS)))
        for level in range(len(student.fields)):
            _push_down(student, backend, rays, level, torch.rand(_PROBED_RAYS, _PROBES, generator=generator))
        rate = _FIRST_RATE * (_LAST_RATE / _FIRST_RATE) ** (step / steps) ** 2
        adam.param_groups[0]["lr"] = rate * min(1, (step + 1) / _WARM_UP)
        adam.step()
    student.occupancy = None
    return student


def _hold_picture(teacher: ClassicModel, student: ClassicModel, backend: Backend, rays: Rays) -> None:
    targets = torch.full((len(teacher.fields), _RAYS, 3), teacher.background, device=backend.device)
    with torch.no_grad():
        for piece in teacher.pieces(rays, backend, Draws()):
            targets[piece.level, piece.rays] = piece.colour
    for piece in student.pieces(rays, backend, Draws()):
        ((piece.colour - targets[piece.level, piece.rays]).square().sum() / (3 * _RAYS)).backward()


def _push_down(model: ClassicModel, backend: Backend, rays: Rays, level: int, uniform: Tensor) -> None:
    grid, even, field = model.occupancy, model.even_depths().to(backend.device), model.fields[level]
    assert grid is not None
    edges, places = sampling.strata(even), uniform.to(backend.device) * len(even)
    stratum = places.long().clamp(max=len(even) - 1)
    depths = edges[stratum] + edges.diff()[stratum] * (places - stratum)
    # The last sample stands for all that is behind it, so the least density there is a wall.
    stratum[:, -1], depths[:, -1] = len(even) - 1, even[-1]
    skipped = ~grid.holds(rays, depths) if level else ~grid.touches(rays, edges).gather(1, stratum)
    step = (model.far - model.near) / len(even) * model.space.density_scale
    points = model.points(field, rays, depths)[skipped]
    margin = torch.full((len(points),), _MARGIN / step, device=backend.device)
    samples = Samples(points, torch.zeros_like(margin), margin, skipped.sum(dim=1), model.space.views(rays))
    if len(points):
        thickness = backend.shade(field.network(), samples).density * step
        (_WEIGHT * (thickness / _MARGIN).log1p().sum() / skipped.numel()).backward()
