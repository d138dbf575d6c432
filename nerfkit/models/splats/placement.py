"""Placing the first Gaussians on a NeRF's surfaces, as RadSplat does.

M  points
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nerfkit.cameras.rays import Rays, camera_rays
from nerfkit.data.pixels import PixelStore, fills_the_frame
from nerfkit.errors import RunError
from nerfkit.models.base import RenderOptions, Representation, TrainedNerf
from nerfkit.models.ray_model import RayModel

from .budget import Budget
from .dome import DOME_COUNT, FARTHEST, dome
from .floaters import camera_distances, is_before_near
from .kernels import types as t
from .kernels.packing import blank
from .kernels.types import GaussianRows
from .neighbours import morton_order, neighbour_distances

_FIRST_SHARE = 0.85  # of the budget. A Gaussian that is placed gains more than one that comes of a split.
_CANDIDATES = 2  # points that are rendered, for each that is kept
_TRIES = 3  # pixels that are looked at, for each that is rendered
_SOLID = 0.5  # the least opacity that is a surface
_SIZE = 0.5  # of the distance to the third neighbour
# Limits on that, in pixels and in spacings of one photo's points. A lone point would be huge, and hide the rest.
_MIN_SIZE, _MAX_SIZE = 0.3, 0.4
_LOGIT = -0.5


class Points(NamedTuple):
    places: Tensor  # [M, 3]
    colours: Tensor  # [M, 3]
    pixels: Tensor  # [M] the size of a pixel there, in the photo that the point came from

    def take(self, indices: Tensor) -> "Points":
        return Points._make(part[indices] for part in self)


def place_gaussians(model: Representation, nerf: TrainedNerf, store: PixelStore) -> tuple[GaussianRows, int]:
    """Return the first Gaussians, and their count. They are denser at edges, and as dense where many photos overlap."""
    backend = model.backend
    random = np.random.default_rng(model.settings.train.seed)
    budget = Budget(model.settings, store, backend)
    farthest = FARTHEST * model.subject.distance
    few = _surface_points(nerf, store, 32 * len(store.cameras) + 2000, farthest, random)
    count = int(_FIRST_SHARE * budget.count(few.places))
    has_dome = fills_the_frame(store) and budget.limit >= 4 * DOME_COUNT
    count = min(count, budget.limit - DOME_COUNT * has_dome)
    points = _surface_points(nerf, store, _CANDIDATES * count, farthest, random)

    # Weighted sampling without replacement, by how few others are near as a photo sees them.
    room = neighbour_distances(points.places, 5) / points.pixels
    room = room.clamp(min=1e-3, max=float(np.quantile(room, 0.98)) + 1e-3)
    chances = room / torch.from_numpy(random.exponential(size=len(room)))
    points = points.take(chances.topk(min(count, len(room)), sorted=False).indices)
    spacing = math.sqrt(budget.pixels * len(store.cameras) / (_CANDIDATES * count))
    sizes = _SIZE * neighbour_distances(points.places, 3)
    sizes = sizes.clamp(_MIN_SIZE * points.pixels, _MAX_SIZE * spacing * points.pixels)
    logits = torch.full_like(sizes, _LOGIT)
    parts = [(points.places, points.colours, sizes, logits)]
    if has_dome:
        parts.append(dome(points.places, points.colours, model.subject))
    places, colours, sizes, logits = (torch.cat(each) for each in zip(*parts, strict=True))

    order = morton_order(places)
    rows = torch.zeros(len(places), t.ROW)
    rows[:, t.MEAN : t.LOG_SCALE] = places
    rows[:, t.LOG_SCALE : t.QUATERNION] = sizes.log()[:, None]
    rows[:, t.QUATERNION] = 1
    rows[:, t.LOGIT] = logits
    rows[:, t.DC : t.PARAMETERS] = (colours - 0.5) / t.SH_DC
    # Every rank takes the first one's, since another processor may have rounded differently.
    rows = backend.world.gather([rows[order]])[0][0]
    packed = blank(len(rows), backend.device)
    packed.rows[: len(rows)].copy_(rows)
    return packed, len(rows)


@torch.no_grad()
def _surface_points(
    nerf: TrainedNerf, store: PixelStore, count: int, farthest: float, random: np.random.Generator
) -> Points:
    """Return up to `count` points where the NeRF has a surface behind a photo's pixel, with that pixel's colour."""
    assert isinstance(nerf.model, RayModel)
    photos = []
    for index, camera in enumerate(nerf.cameras):
        pixels = _chosen_pixels(store, index, -(-count // len(nerf.cameras)), random)
        colours = torch.from_numpy(store.image(index).reshape(-1, 4)[pixels.numpy(), :3]) / 255
        focals = torch.full((len(pixels),), camera.fx)
        photos.append((*camera_rays(camera, pixels), colours / nerf.gains[index], focals))
    origins, directions, colours, focals = (torch.cat(each) for each in zip(*photos, strict=True))
    del photos
    rays = Rays(origins, directions)
    # An opaque photo shows something everywhere. Where the NeRF has nothing, that is the sky.
    solid_depths = _solid_depths(nerf.model, rays)
    depths = solid_depths.minimum(farthest / directions.norm(dim=1))
    points = Points(rays.at(depths[:, None])[:, 0], colours, depths / focals)
    points = points.take((solid_depths.isfinite() | fills_the_frame(store)) & (depths > 0))
    if len(points.places):
        distances = camera_distances(points.places, nerf.cameras)
        points = points.take(~is_before_near(points.places, distances, nerf.cameras, nerf.model.near))
    if not len(points.places):
        raise RunError("the NeRF has no surfaces to put Gaussians on. Train for longer, or check the cameras")
    return points


def _solid_depths(model: RayModel, rays: Rays) -> Tensor:
    """Return the depth of each ray's surface, or infinity. A GPU needs many photos' rays at once to be busy."""
    depths = torch.empty(len(rays.origins))
    for start in range(0, len(depths), model.strip_pixels):
        some = slice(start, start + model.strip_pixels)
        sight = RayModel.render_rays(model, rays.take(some).to(model.backend.device), RenderOptions())
        depths[some] = torch.where(sight.opacity > _SOLID, sight.depth, math.inf).cpu()
    return depths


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
