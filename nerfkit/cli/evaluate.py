"""Render every view of a split, and score it."""

import argparse
import json
from pathlib import Path

from nerfkit.cli.console import show
from nerfkit.cli.options import add_run, compute_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    add = parser.add_argument
    add("--split", choices=("val", "test", "train"), help="by default the first that has images")
    add("--out", type=Path, metavar="DIR", help="where the renders go; by default in the run")
    add("--sheets", action="store_true", help="also write render, ground truth and error side by side")
    add("--datadir", dest="moved_to", metavar="FOLDER", help="the scene, if it has moved")
    add("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    compute = compute_of(arguments)

    from nerfkit.host.process import tune_process
    from nerfkit.host.ranks import joined
    from nerfkit.outputs.evaluate import EvalOptions, evaluate

    tune_process()
    source, split, out = arguments.run, arguments.split, arguments.out
    request = EvalOptions(source, split, out, arguments.moved_to, arguments.sheets, arguments.own_model)
    with joined(compute.device) as world:
        rendered, used = evaluate(request, compute, world)
    if not world.is_main:
        return
    if arguments.json:
        scores = {"psnr": rendered.psnr, "ssim": rendered.ssim, "views": len(rendered.files)}
        show(json.dumps({**scores, **used, "per_view": [view._asdict() for view in rendered.views]}))
        return
    width = max(len(view.name) for view in rendered.views)
    for name, psnr, ssim in rendered.views:
        if psnr is not None:
            show(f"{name:{width}}  {psnr:6.2f} dB" + ("" if ssim is None else f"  SSIM {ssim:.4f}"))
    show(f"{used['out']}: {rendered.summary()}")
