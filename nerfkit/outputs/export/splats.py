"""Exporting Gaussians: as a file for other programs, or as a page."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from nerfkit.cameras.box import Box
from nerfkit.errors import InputError
from nerfkit.files import write_file
from nerfkit.outputs.cropping import crop_to_export
from nerfkit.outputs.export.options import ExportOptions
from nerfkit.outputs.renderer import Renderer
from nerfkit.outputs.scene_page import write_scene_page
from nerfkit.outputs.splat_files.from_run import HALF_TURN, chosen_splats, upright_transform
from nerfkit.outputs.splat_files.gltf import encode_glb
from nerfkit.outputs.splat_files.ply import encode_ply
from nerfkit.outputs.splat_files.refitting import refitted
from nerfkit.outputs.splat_files.spz import encode_spz
from nerfkit.runs.checkpoint import Checkpoint
from nerfkit.runs.crop import crop_path, read_crop

log = logging.getLogger(__name__)

_ENCODERS = {".spz": encode_spz, ".ply": encode_ply, ".glb": encode_glb}


def crop_for_splats(run: Path, checkpoint: Checkpoint, renderer: Renderer, wanted: bool | None) -> Box | None:
    """Return the box that `--crop` selects. Splats show a whole scene well, so only `on` looks for a subject."""
    if wanted is None and not read_crop(crop_path(run), checkpoint):
        return None
    crop, _ = crop_to_export(run, checkpoint, renderer, wanted, finds_subject=False)
    return crop and crop.box


def write_splats(
    checkpoint: Checkpoint, renderer: Renderer, box: Box | None, options: ExportOptions
) -> tuple[int, np.ndarray]:
    """Write the Gaussians within `box`. Returns their count, and the [4, 4] similarity from the data's coordinates."""
    splats = chosen_splats(checkpoint, renderer, box, None)
    if options.max_splats and options.max_splats < len(splats):
        log.info(
            "Keeping %s of %s Gaussians, and refitting them.", f"{options.max_splats:,}", f"{len(splats):,}"
        )
        kept = chosen_splats(checkpoint, renderer, box, options.max_splats)
        splats = refitted(kept, replace(renderer, crop=box), checkpoint.training_cameras)
    *centre, scale = checkpoint.normalisation
    to_data = np.diag([1 / scale] * 3 + [1])
    to_data[:3, 3] = centre
    from_run = to_data
    if options.coordinates != "data":
        from_run = upright_transform(checkpoint, box)
        if options.kind == ".glb":
            from_run = HALF_TURN @ from_run
    if options.coordinates == "data" and checkpoint.origin.any():
        splats = replace(splats, means=splats.means + checkpoint.origin)  # in float64
        if options.kind == ".ply":
            log.warning("So far from the origin the positions are doubles, which not every program reads.")
    else:
        splats = splats.transformed(from_run)
    try:
        content = _ENCODERS[options.kind](splats)
    except InputError as error:
        advice = ", or leave out --coordinates data" if options.coordinates == "data" else ""
        raise InputError(f"{options.out}: {error}{advice}") from None
    write_file(options.out, content)
    return len(splats), from_run @ np.linalg.inv(to_data)


def write_page(checkpoint: Checkpoint, renderer: Renderer, box: Box | None, options: ExportOptions) -> None:
    title = options.out.stem  # the data's name could be that of the user's home folder
    write_scene_page(options.out, checkpoint, renderer, box, title, options.max_splats)
