"""Deciding how a run skips empty space, and saying why."""

import logging

from torch import Tensor

from nerfkit.data.pixels import PixelStore
from nerfkit.kernels import Backend
from nerfkit.render import pruning
from nerfkit.render.classic import ClassicModel
from nerfkit.render.hull import trusted_hull
from nerfkit.render.occupancy import Occupancy

log = logging.getLogger(__name__)

_LARGEST_USEFUL = 0.25  # of the sampled space; the density says more than a hull larger than this
_HULL_THICKNESS = 4.0  # optical, across a cube of the hull's volume, before the first step


def wants_grid(model: ClassicModel, backend: Backend) -> bool:
    return model.occupancy is None and model.sampling.skip_empty and not backend.is_reference


def set_up_skipping(
    model: ClassicModel, store: PixelStore, backend: Backend, quiet: Tensor | None
) -> pruning.Pruner | None:
    """Give the model a grid if it should have one. Returns the Pruner that keeps it, unless it is fixed.

    `quiet` is the state of the Pruner of a run that is being resumed.
    """
    if model.occupancy is not None:
        if backend.is_reference or not model.sampling.skip_empty:
            log.info("The checkpoint's empty space was never trained, so it is still skipped.")
        return None if quiet is None else pruning.Pruner(model, quiet)
    if not wants_grid(model, backend):
        log.info("Empty-space skipping is off.")
        return None
    if apply_hull(model, store, backend):
        return None
    log.info("Empty space will be found from the density as training goes on.")
    model.occupancy = Occupancy.around(
        store.cameras, model.near, model.far, pruning.RESOLUTION, model.space
    ).to(backend.device)
    return pruning.Pruner(model)


def apply_hull(model: ClassicModel, store: PixelStore, backend: Backend) -> bool:
    """Confine the model to the pictures' hull, if they have a good one."""
    hull = None if model.space.is_ndc else trusted_hull(store, model.near, model.far)
    if hull is None:
        return False
    if hull.share > _LARGEST_USEFUL:
        log.info("No hull is carved: the outlines leave %.0f%% of the space.", 100 * hull.share)
        return False
    log.info("Skipping empty space: the outlines leave %.1f%% of what the cameras sample.", 100 * hull.share)
    model.occupancy = hull.grid.to(backend.device)
    for field in model.fields:
        if field.is_fog:  # most of a hull is the object, and density is slow to grow from nothing
            field.reset_density(_HULL_THICKNESS / hull.grid.volume ** (1 / 3) / model.space.scale)
    return True
