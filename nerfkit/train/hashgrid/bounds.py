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
from nerfkit.render.coverage import seen_space
from nerfkit.render.hashgrid import HashModel
from nerfkit.render.hull import trusted_hull

log = logging.getLogger(__name__)

_RESOLUTION = 64  # of the first grid. It is quick to carve, and the density soon says more than outlines can.
_OPEN_RESOLUTION = 56
_POSE_SLACK = math.radians(4)  # by which the outlines are widened while poses are being refined
_RADIUS = 0.7  # of a contracted space, as a share of the cameras' distance
_COARSEST_CUBES = 12  # across the scene
_FINEST_PIXELS = 2.0  # along a cube of the finest level
_OPEN_FINEST = 1.0
# Optical thicknesses across the scene, at the start. Most of a hull is the object, and most other space is air.
_FOG_IN_HULL, _FOG_ELSEWHERE = 20.0, 3.0
_TINT = 0.3  # random backgrounds make the alpha channel count, which clears empty space


class Scale(NamedTuple):
    """Lengths in the scene's units. Every other is set from them, so the units do not matter."""

    size: float  # roughly the scene's longest side; from its volume, which stray cells hardly change
    pixel: float  # the width of a pixel, at the subject
    distance: float  # from the cameras to the subject


def lay_out(model: HashModel, store: PixelStore, settings: Settings) -> Scale:
    """Give `model` its bounds, and a field that fills them with fog."""
    (centre, distance), device = model.subject, model.fog.device
    hull = trusted_hull(store, model.near, model.far, _RESOLUTION, _POSE_SLACK * settings.train.refine_poses)
    if hull:
        bounds, fog, finest = hull.grid, _FOG_IN_HULL, _FINEST_PIXELS
        ends = zip(bounds.low.tolist(), bounds.cells.shape, strict=True)
        spans = ", ".join(f"{low:.4g} to {low + cells * bounds.side:.4g}" for low, cells in ends)
        log.info("Bounds, from the outlines: %s.", spans)
    else:
        model.contraction = torch.tensor([*centre, _RADIUS * distance], dtype=torch.float32, device=device)
        depths, (middle, radius) = (model.near, model.far), model.contraction.cpu().split(3)
        bounds, fog = (
            seen_space(store.cameras, depths, middle, float(radius), _OPEN_RESOLUTION),
            _FOG_ELSEWHERE,
        )
        finest = _OPEN_FINEST
        log.info(
            "The scene is taken to be unbounded, with most detail within %.3g of (%.3g, %.3g, %.3g).",
            radius,
            *centre,
        )

    pixel = distance / float(np.median([camera.fx for camera in store.cameras]))
    scale, box = (
        Scale(2 * bounds.volume ** (1 / 3), pixel, distance),
        np.array(bounds.cells.shape) * bounds.side,
    )
    cubes = scale.size / _COARSEST_CUBES, pixel * finest
    model.field = HashField.laid_out(box, *cubes, settings.hash.hash_bits, settings.train.seed).to(device)
    model.fog, model.occupancy = torch.tensor(fog / scale.size, device=device), bounds.to(device)
    return scale


def tint_for(store: PixelStore) -> float:
    """`Draw.tint`. None for opaque pictures of the plain background, which would then have to be a wall."""
    images = [store.image(index) for index in spread(len(store.cameras), 16)]
    edges = np.concatenate(
        [edge for image in images for edge in (image[0], image[-1], image[:, 0], image[:, -1])]
    )
    is_plain = (np.abs(edges[:, :3] - 255.0 * store.white).max(axis=1) < 4) & (edges[:, 3] == 255)
    return 0.0 if is_plain.mean() > 0.5 else _TINT
