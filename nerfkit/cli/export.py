"""Write a run as a coloured mesh, a point cloud, or weights that nerf-pytorch loads."""

import argparse
import json
import math
from pathlib import Path

from nerfkit.cli.console import show
from nerfkit.cli.options import add_run, compute_of, number
from nerfkit.errors import InputError
from nerfkit.host.extras import require

_SUFFIXES = ".glb", ".ply", ".obj", ".tar"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument(
        "--out",
        type=Path,
        required=True,
        metavar="FILE",
        help="a .glb, .ply or .obj; or a .tar for nerf-pytorch",
    )
    parser.add_argument(
        "--points",
        type=number(int, 1, 10**8),
        nargs="?",
        const=500_000,
        metavar="N",
        help="write a cloud, not a mesh [500000]",
    )
    parser.add_argument(
        "--resolution",
        type=number(int, 16, 1024),
        default=256,
        metavar="N",
        help="voxels on the longest side [256]",
    )
    parser.add_argument(
        "--views",
        type=number(int, 1),
        metavar="N",
        help="training views to fuse [100; 32 for the classic model on a CPU]",
    )
    corners = "X0", "Y0", "Z0", "X1", "Y1", "Z1"
    parser.add_argument("--bounds", type=float, nargs=6, metavar=corners, help="export only this box")
    parser.add_argument(
        "--steps",
        type=number(int, 0),
        default=1000,
        metavar="N",
        help="for a .tar, steps that clear the skipped space [1000]",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    compute, out, bounds = compute_of(arguments), arguments.out, arguments.bounds
    if out.suffix.lower() not in _SUFFIXES or out.is_dir():
        raise InputError(f"{out}: --out must be a file that ends in {', '.join(_SUFFIXES)}")
    if bounds and not all(
        -math.inf < low < high < math.inf for low, high in zip(bounds[:3], bounds[3:], strict=True)
    ):
        raise InputError("--bounds takes the least x, y and z, and then greater ones")
    if not (is_weights := out.suffix.lower() == ".tar"):
        require("a mesh or a point cloud", "skimage", "trimesh")
    elif arguments.points or bounds:
        raise InputError(f"{out}: a .tar holds weights, so it takes no --points or --bounds")

    from nerfkit.host.files import require_writable
    from nerfkit.host.process import tune_process
    from nerfkit.models.nerf.peer_export import require_exportable
    from nerfkit.outputs.export.geometry import Shape, surface_of, write_geometry
    from nerfkit.outputs.export.weights import export_weights
    from nerfkit.runs.history import open_run, renderer_of

    tune_process()
    checkpoint = open_run(arguments.run, arguments.own_model)
    if is_weights:
        require_exportable(checkpoint.settings, arguments.run)
    require_writable(out)
    renderer = renderer_of(checkpoint, compute)
    figures: dict[str, float | None]
    if is_weights:
        figures = export_weights(checkpoint, renderer, out, arguments.steps)
        words = "with every sample evaluated it agrees with the run to {agreement:.2f} dB"
        words += (
            ", and scores {psnr:.2f} dB on held-out pixels, where the run scores {psnr_before:.2f}"
            * bool(figures["psnr"])
        )
        words = words.format(**figures)
    else:
        mesh = surface_of(checkpoint, renderer, Shape(arguments.resolution, arguments.views, bounds))
        words = write_geometry(out, mesh, arguments.points)
        figures = {
            "vertices": arguments.points or len(mesh.vertices),
            "faces": 0 if arguments.points else len(mesh.faces),
        }
    show(json.dumps({"out": str(out), **figures}) if arguments.json else f"{out}: {words}")
