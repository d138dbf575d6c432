"""Choosing the crop that a command applies, and saying so."""

import logging
from pathlib import Path

from nerfkit.cameras.rig import subject
from nerfkit.data.scene import subsample
from nerfkit.errors import RunError
from nerfkit.host.extras import require
from nerfkit.outputs.camera_path import CameraPath
from nerfkit.outputs.render_cameras import choose_cameras
from nerfkit.outputs.renderer import Renderer
from nerfkit.outputs.surface.depth_maps import render_depth_maps
from nerfkit.outputs.surface.subject import Subject, find_subject, has_surroundings
from nerfkit.runs.checkpoint import Checkpoint
from nerfkit.runs.crop import Crop, crop_path, crop_source, read_crop

log = logging.getLogger(__name__)

_PROBE_VIEWS, _PROBE_PIXELS = 8, 16 * 16


def required_subject(checkpoint: Checkpoint, renderer: Renderer) -> Subject:
    require("finding the subject", "skimage")
    if (found := find_subject(renderer, checkpoint.training_cameras)) is None:
        raise RunError(
            "no subject was found: the cameras face no common point, or the model has no surface there. "
            "`nerfkit view` lets you place a crop by hand"
        )
    return found


def cameras_and_crop(
    run: Path,
    checkpoint: Checkpoint,
    renderer: Renderer,
    name: str,
    frames: int | None,
    wanted: bool | None,
    dataparser_transforms: str = "auto",
) -> CameraPath:
    """Return the path that `--path` names, with the crop that `--crop` means.

    Left out, that means the path's own crop, or else the stored one.
    """
    crop, found = read_crop(crop_path(run), checkpoint), None
    is_applied = bool(crop) if wanted is None else wanted
    if not crop and (wanted or name == "turntable"):
        crop = (found := required_subject(checkpoint, renderer)).crop
    points = None
    if crop and crop.subject_only and not is_applied and name in ("auto", "turntable"):
        points = (found or required_subject(checkpoint, renderer)).points_in(crop.box)
    path = choose_cameras(checkpoint, name, frames, crop.box if crop else None, points, dataparser_transforms)
    if wanted is None and (path.crop or is_applied):
        log.info(
            "Applying the crop in %s. --crop off renders everything.", name if path.crop else crop_source(run)
        )
    if path.crop and wanted is not False:
        return path
    return path._replace(crop=crop.box if crop and is_applied else None, background=None)


def crop_to_export(
    run: Path, checkpoint: Checkpoint, renderer: Renderer, wanted: bool | None, finds_subject: bool
) -> tuple[Crop | None, Subject | None]:
    """Return the crop that `--crop` means, and its subject if that had to be found.

    Left out, it is the stored one. Without that, `finds_subject` takes the subject's if there is one.
    """
    if wanted is False:
        return None, None
    if stored := read_crop(crop_path(run), checkpoint):
        log.info("Applying the crop in %s. --crop off exports everything.", crop_source(run))
        return stored, None
    if wanted:
        return (found := required_subject(checkpoint, renderer)).crop, found
    cameras = checkpoint.training_cameras
    if finds_subject:
        if (only := find_subject(renderer, cameras)) is None:
            log.info("The cameras face no one subject, so the mesh has all that is near them.")
            return None, None
        log.info("Exporting the subject alone. --crop off exports everything.")
        return only.crop, only
    if subject(cameras) and has_surroundings(
        render_depth_maps(renderer, subsample(cameras, _PROBE_VIEWS), _PROBE_PIXELS)
    ):
        log.info("The mesh will have the subject's surroundings too. --crop exports it alone.")
    return None, None
