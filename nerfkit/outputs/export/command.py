"""Writing the kind of export that a file's name asks for."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nerfkit.cameras.box import Box
from nerfkit.errors import InputError
from nerfkit.models.base import GaussianModel, Representation
from nerfkit.outputs.cropping import crop_to_export
from nerfkit.outputs.export import geometry
from nerfkit.outputs.export.options import TEXELS, ExportOptions
from nerfkit.outputs.export.splats import crop_for_splats, write_page, write_splats
from nerfkit.outputs.export.weights import export_weights, weights_exporter
from nerfkit.outputs.overwriting import require_replaceable
from nerfkit.outputs.renderer import Renderer
from nerfkit.outputs.splat_files.opening import is_splat_file
from nerfkit.runs.checkpoint import Checkpoint
from nerfkit.runs.crop import Crop, box_in_run, crop_path, read_crop
from nerfkit.runs.sharing import save_to_share

_SLOW_TEXELS_A_VOXEL = 2  # the views that are baked grow with it, and the classic model is slow on a CPU


class Exported(NamedTuple):
    figures: Mapping[str, Any]  # for `--json`
    description: str


def export(
    run: Path,
    checkpoint: Checkpoint,
    make_renderer: Callable[[Checkpoint], Renderer],
    fit_splats: Callable[[], Checkpoint],
    options: ExportOptions,
) -> Exported:
    """Export the checkpoint that was opened from `run`. A renderer is made, and splats fitted, only if needed."""
    out = options.out
    has_splats = isinstance(checkpoint.model, GaussianModel)
    if is_splat_file(run) and options.kind in (".safetensors", ".tar"):
        raise InputError(f"{run}: this is a file of splats and not a run, so it gives no {out.suffix}")
    if out.exists() and is_splat_file(run) and out.samefile(run):
        raise InputError(f"{out}: this is the file that is being exported. Choose another name")
    if options.kind == ".ply":
        options.check_for(has_splats)
    if options.kind == ".tar":
        weights_exporter(checkpoint, run).require_exportable(checkpoint.settings, run)
    require_replaceable([out])
    if options.kind == ".safetensors":
        save_to_share(checkpoint, run, out, compact=True)
        size = out.stat().st_size
        return Exported({"bytes": size}, f"step {checkpoint.step} in {size / 1e6:.3g} MB")
    if options.kind == ".tar":
        figures = export_weights(run, checkpoint, make_renderer(checkpoint), out, options.steps)
        summary = "with every sample evaluated it agrees with the run to {agreement:.2f} dB"
        if figures["psnr"]:
            summary += ", and scores {psnr:.2f} dB on held-out pixels, where the run scores {psnr_before:.2f}"
        return Exported(figures, summary.format(**figures))
    if not options.writes_splats(has_splats):
        return _export_mesh(run, checkpoint, make_renderer(checkpoint), options)
    read_crop(crop_path(run), checkpoint)  # so that a mistake in it shows before splats are fitted
    if not has_splats:
        checkpoint = replace(fit_splats(), crop=checkpoint.crop)
    return _export_splats(run, checkpoint, make_renderer(checkpoint), options)


def _export_splats(run: Path, checkpoint: Checkpoint, renderer: Renderer, options: ExportOptions) -> Exported:
    if options.bounds is None:
        box = crop_for_splats(run, checkpoint, renderer, options.crop)
    else:
        box = _bounds_box(options, checkpoint)
    if options.kind == ".html":
        write_page(checkpoint, renderer, box, options)
        size = options.out.stat().st_size
        return Exported({"bytes": size}, f"a page of {size / 1e6:.3g} MB")
    count, from_data = write_splats(checkpoint, renderer, box, options)
    size = options.out.stat().st_size
    figures = {"splats": count, "bytes": size, "transform": from_data.tolist()}
    return Exported(figures, f"{count:,} Gaussians in {size / 1e6:.3g} MB")


def _bounds_box(options: ExportOptions, checkpoint: Checkpoint) -> Box:
    low, high = np.array(options.bounds, float).reshape(2, 3)
    return box_in_run(Box.between(low, high), checkpoint)


def _export_mesh(run: Path, checkpoint: Checkpoint, renderer: Renderer, options: ExportOptions) -> Exported:
    crop = subject = bounds = None
    if options.bounds is None:
        crop, subject = crop_to_export(run, checkpoint, renderer, options.crop, options.is_glb_mesh)
    else:
        bounds = Crop(_bounds_box(options, checkpoint))
    texels = _texels(options, renderer.model, is_cropped=crop is not None)
    mesh_options = geometry.MeshOptions(options.resolution, options.views, options.faces, texels)
    surface = geometry.surface_of(checkpoint, renderer, mesh_options, crop or bounds, subject)
    if crop:
        surface = geometry.standing(surface, crop.box)
    description = geometry.write_geometry(options.out, surface, options.points)
    if options.points:
        return Exported({"vertices": options.points, "faces": 0}, description)
    return Exported({"vertices": len(surface.mesh.vertices), "faces": len(surface.mesh.faces)}, description)


def _texels(options: ExportOptions, model: Representation, is_cropped: bool) -> int | None:
    """Return the texture's size. By default only a cropped .glb has one, as a whole scene needs more faces."""
    if options.texture is not None:
        return TEXELS if options.texture is True else options.texture or None
    if not (options.is_glb_mesh and is_cropped and geometry.can_texture()):
        return None
    per_voxel = _SLOW_TEXELS_A_VOXEL if model.renders_slowly else geometry.TEXELS_A_VOXEL
    return min(TEXELS, per_voxel * options.resolution)
