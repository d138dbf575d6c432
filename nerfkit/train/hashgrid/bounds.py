"""Fitting a fresh hash model to its scene."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from nerfkit.cameras.camera import Camera
from nerfkit.config.settings import Settings
from nerfkit.data.pixels import PixelStore
from nerfkit.fields.hashgrid import HashField
from nerfkit.render.coverage import shared_view
from nerfkit.render.hashgrid import HashModel
from nerfkit.render.hull import trusted_hull
from nerfkit.render.occupancy import Occupancy

log = logging.getLogger(__name__)

_RESOLUTION = 48  # of the first grid. It is quick to carve, and the density soon says more than outlines can.
_COARSEST_CUBES = 12  # across the scene
_FINEST_PIXELS = 2.0  # along a cube of the finest level
# Optical thicknesses across the scene, at the start. Most of a hull is the object, and most other space is air.
_FOG_IN_HULL, _FOG_ELSEWHERE = 20.0, 2.0


class Scale(NamedTuple):
    """Two lengths in the scene's units. Every other is set from them, so the units do not matter."""

    size: float  # roughly the scene's longest side; from its volume, which stray cells hardly change
    pixel: float  # the width of a pixel, at the scene's centre

    @classmethod
    def of(cls, bounds: Occupancy, cameras: Sequence[Camera], near: float) -> "Scale":
        centre = (
            (bounds.low + bounds.side * (bounds.cells.nonzero().double().mean(dim=0) + 0.5)).cpu().numpy()
        )
        size = 2 * bounds.volume ** (1 / 3)
        least = max(near, size / 8)  # cameras may stand inside the scene
        widths = [
            max(least, float(np.linalg.norm(camera.position - centre))) / camera.fx for camera in cameras
        ]
        return cls(size, float(np.median(widths)))


def lay_out(model: HashModel, store: PixelStore, settings: Settings) -> None:
    """Give `model` its bounds, and a field that fills them with fog."""
    if hull := trusted_hull(store, model.near, model.far, _RESOLUTION):
        bounds, fog, source = hull.grid, _FOG_IN_HULL, "the outlines"
    else:
        bounds, fog = shared_view(store.cameras, model.near, model.far, _RESOLUTION), _FOG_ELSEWHERE
        source = "what the cameras see between near and far"
    box, scale = np.array(bounds.cells.shape) * bounds.side, Scale.of(bounds, store.cameras, model.near)
    spans = ", ".join(
        f"{low:.3g} to {low + side:.3g}" for low, side in zip(bounds.low.tolist(), box, strict=True)
    )
    log.info("Bounds, from %s: %s.", source, spans)

    device, cubes = model.fog.device, (scale.size / _COARSEST_CUBES, scale.pixel * _FINEST_PIXELS)
    model.field = HashField.laid_out(box, *cubes, settings.hash.hash_bits, settings.train.seed).to(device)
    model.fog, model.occupancy = torch.tensor(fog / scale.size, device=device), bounds.to(device)
