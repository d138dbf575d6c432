"""Fitting a fresh hash model to its scene."""

import logging
import math
from typing import NamedTuple

import numpy as np
import torch

from nerfkit.config.settings import Settings
from nerfkit.data.pixels import PixelStore
from nerfkit.data.scene import spread
from nerfkit.fields.hashgrid import HashField
from nerfkit.kernels.hash_types import LEASE
from nerfkit.render.coverage import likely_cells, seen_space
from nerfkit.render.hashgrid import HashModel
from nerfkit.render.hull import trusted_hull
from nerfkit.render.occupancy import Occupancy
from nerfkit.render.upkeep import Upkeep

log = logging.getLogger(__name__)

# Of the first grid. A hull is quick to carve at this, and the density soon says more than outlines can.
_HULL_RESOLUTION, _OPEN_RESOLUTION = 64, 56
_POSE_SLACK = math.radians(4)  # by which the outlines are widened while poses are being refined
_LARGEST_SIZE = 4.0  # times the cameras' distance. Most of a larger volume is background.
_COARSEST_CUBES = 12  # across the scene
# Pixels along a cube of the finest level. A contraction shrinks all but its centre, and so needs smaller ones.
_HULL_FINEST, _OPEN_FINEST = 2.0, 1.0
# Optical thicknesses across the scene, at the start. Most of a hull is the object, and most other space is air.
_HULL_FOG, _OPEN_FOG = 20.0, 3.0
_TINT = 0.3  # random backgrounds make the alpha channel count, which clears empty space


class Scale(NamedTuple):
    """Lengths in the scene's units. Every other is set from them, so the units do not matter."""

    size: float  # roughly the scene's longest side; from its volume, which stray cells hardly change
    pixel: float  # the width of a pixel, at the subject
    distance: float  # from the cameras to the subject


def lay_out(model: HashModel, store: PixelStore, settings: Settings) -> tuple[Scale, Upkeep]:
    """Give `model` its bounds, and a field that fills them with fog."""
    distance, device = model.subject.distance, model.fog.device
    hull = trusted_hull(
        store, model.near, model.far, _HULL_RESOLUTION, _POSE_SLACK * settings.train.refine_poses
    )
    if hull:
        bounds, first, fog, finest = hull.grid, hull.grid.cells, _HULL_FOG, _HULL_FINEST
        ends = zip(bounds.low.tolist(), bounds.cells.shape, strict=True)
        spans = ", ".join(f"{low:.4g} to {low + cells * bounds.side:.4g}" for low, cells in ends)
        log.info("Bounds, from the outlines: %s.", spans)
    else:
        (bounds, first), fog, finest = _contract(model, store), _OPEN_FOG, _OPEN_FINEST

    pixel = distance / float(np.median([camera.fx for camera in store.cameras]))
    scale = Scale(min(2 * bounds.volume ** (1 / 3), _LARGEST_SIZE * distance), pixel, distance)
    box, cubes = np.array(bounds.cells.shape) * bounds.side, (scale.size / _COARSEST_CUBES, pixel * finest)
    model.field = HashField.laid_out(box, *cubes, settings.hash.hash_bits, settings.train.seed).to(device)
    upkeep = Upkeep(bounds.to(device), first.to(device, torch.uint8) * LEASE)
    model.fog, model.occupancy = torch.tensor(fog / scale.size, device=device), upkeep.grid()
    return scale, upkeep


def _contract(model: HashModel, store: PixelStore) -> tuple[Occupancy, torch.Tensor]:
    """Give the model a contracted space. Returns its bounds, and the cells to start in."""
    middle, distance, points = model.subject
    log.info(
        "The scene is taken to be unbounded, with most detail within %.3g of (%.3g, %.3g, %.3g).",
        distance,
        *middle,
    )
    model.contraction = model.contraction.new_tensor([*middle, distance])
    centre, radius = model.contraction[:3].cpu(), float(model.contraction[3])
    bounds = seen_space(store.cameras, (model.near, model.far), centre, radius, _OPEN_RESOLUTION)
    if points is None:
        return bounds, bounds.cells
    return bounds, likely_cells(bounds, store.cameras, torch.from_numpy(points).float(), centre, radius)


def tint_for(store: PixelStore) -> float:
    """`Draw.tint`. None for opaque pictures of the plain background, which would then have to be a wall."""
    images = [store.image(index) for index in spread(len(store.cameras), 16)]
    edges = np.concatenate(
        [edge for image in images for edge in (image[0], image[-1], image[:, 0], image[:, -1])]
    )
    is_plain = (np.abs(edges[:, :3] - 255.0 * store.white).max(axis=1) < 4) & (edges[:, 3] == 255)
    return 0.0 if is_plain.mean() > 0.5 else _TINT
