"""Writing a classic model for nerf-pytorch, and saying how it scores there."""

import importlib
import logging
import statistics
from pathlib import Path
from types import ModuleType

from nerfkit.cameras.poses import point_text
from nerfkit.data.scene import Frame, subsample
from nerfkit.errors import InputError
from nerfkit.models.registry import spec_of
from nerfkit.outputs.evaluate import require_own_images, scene_of
from nerfkit.outputs.renderer import Renderer
from nerfkit.outputs.scores import psnr
from nerfkit.outputs.views import random_pixels, rendered_pixels
from nerfkit.runs.checkpoint import Checkpoint

log = logging.getLogger(__name__)

_VIEWS = 8  # that are scored. With every sample evaluated, each takes a second on a CPU.
_PIXELS = 1024


def weights_exporter(checkpoint: Checkpoint, run: Path) -> ModuleType:
    """Return the module that writes the run's model as a `.tar`."""
    name = checkpoint.settings.model
    if ".tar" not in (exports := spec_of(name).exports):
        raise InputError(f"{run}: nerf-pytorch has only the classic model, and this is the {name} model")
    return importlib.import_module(exports[".tar"])


def export_weights(
    run: Path, checkpoint: Checkpoint, renderer: Renderer, path: Path, steps: int
) -> dict[str, float | None]:
    """Export, and return PSNRs: `psnr` and `psnr_before` against the data if it is there, and their `agreement`."""
    model = renderer.model
    exporter = weights_exporter(checkpoint, run)
    exported = exporter.export_weights(path, model, checkpoint.step, checkpoint.training_cameras, steps)
    if checkpoint.origin.any():
        log.warning("First of all, subtract (%s) from camera positions.", point_text(checkpoint.origin))
    try:
        split, frames = (scene := scene_of(checkpoint)).held_out()
        require_own_images(checkpoint, scene, split)
    except InputError:
        datadir = checkpoint.settings.data.datadir
        log.info("The run's scene is not at %s, so the export is compared only with the run.", datadir)
        frames = [Frame("", camera, None) for camera in checkpoint.training_cameras]
    scores: dict[str, list[float]] = {"psnr": [], "psnr_before": [], "agreement": []}
    for frame in subsample(frames, _VIEWS):
        if not len(chosen := random_pixels(frame, _PIXELS)):
            continue
        before = rendered_pixels(renderer, frame.camera, chosen)
        after = rendered_pixels(Renderer(exported), frame.camera, chosen)
        scores["agreement"].append(psnr(after, before))
        if frame.read:
            photo = frame.pixels(bool(model.background)).reshape(-1, 4)[chosen, :3]
            scores["psnr"].append(psnr(after, photo))
            scores["psnr_before"].append(psnr(before, photo))
    return {name: statistics.fmean(values) if values else None for name, values in scores.items()}
