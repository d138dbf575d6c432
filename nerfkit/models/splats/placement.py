"""Placing the first Gaussians on a NeRF's surfaces, as RadSplat does.

M  points
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nerfkit.cameras.rays import camera_rays
from nerfkit.data.pixels import PixelStore, random_background_for
from nerfkit.errors import RunError
from nerfkit.models.base import RenderOptions, Representation, TrainedNerf
from nerfkit.models.ray_model import RayModel

from .budget import Budget
from .dome import FARTHEST, dome
from .kernels import types as t
from .kernels.packing import blank, parameter_views
from .kernels.types import Packed
from .neighbours import morton_order, neighbour_distances

_FIRST_SHARE = 0.85  # of the budget. A Gaussian that is placed gains more than one that comes of a split.
_CANDIDATES = 2  # points that are rendered, for each that is kept
_TRIES = 3  # pixels that are looked at, for each that is rendered
_SOLID = 0.5  # the least opacity that is a surface
_SIZE = 0.5  # of the distance to the third neighbour
_MAX_SIZE = (
    0.4  # of the spacing of one photo's points. A lone point would otherwise be huge, and hide the rest.
)
_LOGIT = -0.5
_DOME_COUNT = 600


class Points(NamedTuple):
    places: Tensor  # [M, 3]
    colours: Tensor  # [M, 3]
    pixels: Tensor  # [M] the size of a pixel there, in the photo that the point came from

    def take(self, indices: Tensor) -> "Points":
        return Points._make(part[indices] for part in self)


def place_gaussians(model: Representation, nerf: TrainedNerf, store: PixelStore) -> tuple[Packed, int]:
    """Return the first Gaussians, and their count. They are denser at edges, and as dense where many photos overlap."""
    backend = model.backend
    random = np.random.default_rng(model.settings.train.seed)
    budget = Budget(model.settings, store, backend)
    farthest = FARTHEST * model.subject.distance
    few = _surface_points(nerf, store, 32 * len(store.cameras) + 2000, farthest, random)
    count = int(_FIRST_SHARE * budget.count(few.places))
    dome_count = min(_DOME_COUNT, count // 8) if random_background_for(store) == 1 else 0
    points = _surface_points(nerf, store, _CANDIDATES * count, farthest, random)

    # Weighted sampling without replacement, by how few others are near as a photo sees them.
    room = neighbour_distances(points.places, 5) / points.pixels
    room = room.clamp(min=1e-3, max=float(np.quantile(room, 0.98)) + 1e-3)
    chances = room / torch.from_numpy(random.exponential(size=len(room)))
    points = points.take(chances.topk(min(count - dome_count, len(room)), sorted=False).indices)
    spacing = math.sqrt(budget.pixels * len(store.cameras) / (_CANDIDATES * count))
    sizes = (_SIZE * neighbour_distances(points.places, 3)).clamp(
        0.3 * points.pixels, _MAX_SIZE * spacing * points.pixels
    )
    logits = torch.full_like(sizes, _LOGIT)
    parts = [(points.places, points.colours, sizes, logits)]
    if dome_count:
        parts.append(dome(points.places, points.colours, model.subject, dome_count))
    places, colours, sizes, logits = (torch.cat(each) for each in zip(*parts, strict=True))

    order = morton_order(places)
    rows = torch.column_stack([places, sizes.log()[:, None].expand(-1, 3), logits, (colours - 0.5) / t.SH_DC])
    # Another rank's processor may have rounded differently.
    ((rows,), *_) = backend.world.gather([rows[order]])
    packed = blank(len(rows), backend.device)
    views = parameter_views(packed, len(rows), 0)
    for name, values in zip(
        ("means", "log_scales", "opacity_logits", "sh_dc"), rows.split([3, 3, 1, 3], 1), strict=True
    ):
        views[name].copy_(values.view_as(views[name]))
    views["quaternions"][:, 0] = 1
    return packed, len(rows)


@torch.no_grad()
def _surface_points(
    nerf: TrainedNerf, store: PixelStore, count: int, farthest: float, random: np.random.Generator
) -> Points:
    """Return up to `count` points where the NeRF has a surface behind a photo's pixel, with that pixel's colour."""
    assert isinstance(nerf.model, RayModel)
    is_opaque = random_background_for(store) == 1
    parts = []
    for index, camera in enumerate(nerf.cameras):
        pixels = _chosen_pixels(store, index, -(-count // len(nerf.cameras)), random)
        rays = camera_rays(camera, pixels)
        sight = RayModel.render_rays(nerf.model, rays.to(nerf.model.backend.device), RenderOptions())
        is_solid = sight.opacity.cpu() > _SOLID
        # An opaque photo shows something everywhere. Where the NeRF has nothing, that is the sky.
        depths = torch.where(is_solid, sight.depth.cpu(), math.inf).minimum(
            farthest / rays.directions.norm(dim=1)
        )
        colours = (
            torch.from_numpy(store.image(index).reshape(-1, 4)[pixels.numpy(), :3]) / 255 / nerf.gains[index]
        )
        points = Points(rays.at(depths[:, None])[:, 0], colours, depths / camera.fx)
        parts.append(points.take(((is_solid | is_opaque) & (depths > 0)).nonzero()[:, 0]))
    points = Points._make(torch.cat(each) for each in zip(*parts, strict=True))
    if not len(points.places):
        raise RunError("the NeRF has no surfaces to put Gaussians on. Train for longer, or check the cameras")
    return points


def _chosen_pixels(store: PixelStore, index: int, count: int, random: np.random.Generator) -> Tensor:
    """Return about `count` of a photo's pixels that are not background or masked, half of them by their contrast."""
    image = store.image(index)
    height, width, _ = image.shape
    if store.has_plain_background or store.mask(index) is not None or not image[::8, ::8, 3].all():
        shown = np.flatnonzero(store.silhouette(index, unknown=0))
        pixels = random.choice(shown, _TRIES * count) if len(shown) else shown
    else:
        pixels = random.integers(height * width, size=_TRIES * count)
    flat = image.reshape(-1, 4)[:, 1]
    around = np.clip(pixels + np.array([0, -2, 2, -2 * width, 2 * width])[:, None], 0, len(flat) - 1)
    if (mask := store.mask(index)) is not None:
        around = np.where(mask.ravel()[around], around, pixels)
    contrast = np.ptp(flat[around], axis=0).astype(np.float32)
    chances = (contrast + contrast.sum() / max(1, len(pixels)) + 1e-3) / random.exponential(size=len(pixels))
    return torch.from_numpy(np.unique(pixels[np.argsort(-chances)[:count]]))
