"""Write a run as a coloured mesh, a point cloud, a compact checkpoint, or weights that nerf-pytorch loads."""

import argparse
import json
import math
from pathlib import Path

from nerfkit.cli.console import show
from nerfkit.cli.options import add_crop, add_run, compute_of, number, wants_crop
from nerfkit.errors import InputError
from nerfkit.host.extras import require

_SUFFIXES = ".glb", ".ply", ".obj", ".safetensors", ".tar"
_MESH_FLAGS = "points", "bounds", "crop", "faces", "texture"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    add = parser.add_argument
    meaning = "a .glb, .ply or .obj; a compact .safetensors; or a .tar for nerf-pytorch"
    add("--out", type=Path, required=True, metavar="FILE", help=meaning)
    meaning = "write a point cloud, not a mesh [500000]"
    add("--points", type=number(int, 1, 10**8), nargs="?", const=500_000, metavar="N", help=meaning)
    meaning = "voxels on the longest side [256]"
    add("--resolution", type=number(int, 16, 1024), default=256, metavar="N", help=meaning)
    meaning = "training views to fuse [100; 32 for the classic model on a CPU]"
    add("--views", type=number(int, 1), metavar="N", help=meaning)
    corners = "X0", "Y0", "Z0", "X1", "Y1", "Z1"
    add("--bounds", type=float, nargs=6, metavar=corners, help="export only this box, whatever the crop is")
    add_crop(parser, "on if the run has a crop")
    meaning = "simplify the mesh to this many triangles [40000 with --texture]"
    add("--faces", type=number(int, 16), metavar="N", help=meaning)
    meaning = "give a .glb a texture of this many texels a side, in place of vertex colours [2048]"
    add("--texture", type=number(int, 64, 8192), nargs="?", const=2048, metavar="SIDE", help=meaning)
    meaning = "for a .tar, steps that clear the skipped space [1000]"
    add("--steps", type=number(int, 0), default=1000, metavar="N", help=meaning)
    add("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    compute, out, bounds = compute_of(arguments), arguments.out, arguments.bounds
    if out.suffix.lower() not in _SUFFIXES or out.is_dir():
        raise InputError(f"{out}: --out must be a file that ends in {', '.join(_SUFFIXES)}")
    if bounds and not all(-math.inf < bounds[axis] < bounds[axis + 3] < math.inf for axis in range(3)):
        raise InputError("--bounds takes the least x, y and z, and then greater ones")
    is_weights, is_compact = out.suffix.lower() == ".tar", out.suffix.lower() == ".safetensors"
    if is_weights or is_compact:
        if given := [flag for flag in _MESH_FLAGS if getattr(arguments, flag)]:
            raise InputError(f"{out}: a {out.suffix} holds weights, so it takes no --{given[0]}")
    elif arguments.texture and (out.suffix.lower() != ".glb" or arguments.points):
        raise InputError(f"{out}: --texture is for a mesh in a .glb")
    elif bounds and arguments.crop == "on":
        raise InputError("--bounds and --crop each choose a box, so give only one")
    else:
        simplifies, unwraps = bool(arguments.faces or arguments.texture), bool(arguments.texture)
        require(
            "a mesh or a point cloud",
            "skimage",
            "trimesh",
            *["fast_simplification"] * simplifies,
            *["xatlas"] * unwraps,
        )

    import numpy as np

    from nerfkit.cameras.box import Box
    from nerfkit.host.process import tune_process
    from nerfkit.models.nerf.peer_export import require_exportable
    from nerfkit.outputs.cropping import crop_to_export
    from nerfkit.outputs.export.compact import export_compact
    from nerfkit.outputs.export.geometry import MeshOptions, standing, surface_of, write_geometry
    from nerfkit.outputs.export.weights import export_weights
    from nerfkit.outputs.overwriting import make_room
    from nerfkit.runs.crop import Crop, box_in_run
    from nerfkit.runs.history import open_run, renderer_of

    tune_process()
    checkpoint = open_run(arguments.run, arguments.own_model, for_training=is_compact)
    if is_weights:
        require_exportable(checkpoint.settings, arguments.run)
    make_room([out])
    figures: dict[str, float | None]
    if is_compact:
        size = export_compact(checkpoint, out)
        figures, words = {"bytes": size}, f"step {checkpoint.step} in {size / 1e6:.3g} MB"
    elif is_weights:
        figures = export_weights(checkpoint, renderer_of(checkpoint, compute), out, arguments.steps)
        words = "with every sample evaluated it agrees with the run to {agreement:.2f} dB"
        if figures["psnr"]:
            words += ", and scores {psnr:.2f} dB on held-out pixels, where the run scores {psnr_before:.2f}"
        words = words.format(**figures)
    else:
        renderer = renderer_of(checkpoint, compute)
        options = MeshOptions(arguments.resolution, arguments.views, arguments.faces, arguments.texture)
        if bounds:
            within = Crop(box_in_run(Box.between(np.array(bounds[:3]), np.array(bounds[3:])), checkpoint))
            surface = surface_of(checkpoint, renderer, options, within)
        else:
            crop, subject = crop_to_export(arguments.run, checkpoint, renderer, wants_crop(arguments))
            surface = surface_of(checkpoint, renderer, options, crop, subject)
            surface = standing(surface, crop.box) if crop else surface
        mesh, words = surface.mesh, write_geometry(out, surface, arguments.points)
        if out.suffix.lower() == ".glb" and not (arguments.texture or arguments.points):
            words += ". --texture makes a smaller and sharper one"
        vertices, faces = (arguments.points, 0) if arguments.points else (len(mesh.vertices), len(mesh.faces))
        figures = {"vertices": vertices, "faces": faces}
    show(json.dumps({"out": str(out), **figures}) if arguments.json else f"{out}: {words}")
