"""Writing the kind of export that a file's name asks for."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nerfkit.cameras.box import Box
from nerfkit.errors import InputError
from nerfkit.models.base import Representation
from nerfkit.models.ray_model import RayModel
from nerfkit.outputs.cropping import crop_to_export
from nerfkit.outputs.export import geometry
from nerfkit.outputs.export.options import TEXELS, ExportOptions
from nerfkit.outputs.export.weights import export_weights, weights_exporter
from nerfkit.outputs.overwriting import require_replaceable
from nerfkit.outputs.renderer import Renderer
from nerfkit.runs.checkpoint import Checkpoint
from nerfkit.runs.crop import Crop, box_in_run
from nerfkit.runs.sharing import save_to_share

_SLOW_TEXELS_A_VOXEL = 2  # each texel costs a ray, and the classic model is slow on a CPU


class Exported(NamedTuple):
    figures: dict[str, float | None]  # for `--json`
    description: str


def export(
    run: Path, checkpoint: Checkpoint, make_renderer: Callable[[], Renderer], options: ExportOptions
) -> Exported:
    """Export the checkpoint that was opened from `run`. The renderer is made only if it is needed."""
    out = options.out
    if options.kind == ".tar":
        weights_exporter(checkpoint, run).require_exportable(checkpoint.settings, run)
    require_replaceable([out])
    if options.kind == ".safetensors":
        save_to_share(checkpoint, run, out, compact=True)
        size = out.stat().st_size
        return Exported({"bytes": size}, f"step {checkpoint.step} in {size / 1e6:.3g} MB")
    if options.kind == ".tar":
        figures = export_weights(run, checkpoint, make_renderer(), out, options.steps)
        summary = "with every sample evaluated it agrees with the run to {agreement:.2f} dB"
        if figures["psnr"]:
            summary += ", and scores {psnr:.2f} dB on held-out pixels, where the run scores {psnr_before:.2f}"
        return Exported(figures, summary.format(**figures))
    return _export_mesh(run, checkpoint, make_renderer(), options)


def _export_mesh(run: Path, checkpoint: Checkpoint, renderer: Renderer, options: ExportOptions) -> Exported:
    crop = subject = bounds = None
    if options.bounds is None:
        crop, subject = crop_to_export(run, checkpoint, renderer, options.crop, options.is_glb_mesh)
    else:
        low, high = np.array(options.bounds, float).reshape(2, 3)
        bounds = Crop(box_in_run(Box.between(low, high), checkpoint))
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
    if not isinstance(model, RayModel):
        if options.texture:
            raise InputError("a texture is baked from rays, and this model renders whole images")
        return None
    if options.texture is not None:
        return TEXELS if options.texture is True else options.texture or None
    if not (options.is_glb_mesh and is_cropped and geometry.can_texture()):
        return None
    per_voxel = _SLOW_TEXELS_A_VOXEL if model.renders_slowly else geometry.TEXELS_A_VOXEL
    return min(TEXELS, per_voxel * options.resolution)
