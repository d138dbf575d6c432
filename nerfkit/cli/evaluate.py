"""Render every view of a split, and score it."""

import argparse
import json
from pathlib import Path

from nerfkit.cli.console import show
from nerfkit.config.flags import add_flags, flag_values
from nerfkit.config.settings import ComputeSettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a run folder, or one checkpoint")
    parser.add_argument(
        "--split", choices=("val", "test", "train"), help="by default the first that has images"
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="where the renders go; by default in the run")
    parser.add_argument("--datadir", dest="moved_to", metavar="FOLDER", help="the scene, if it has moved")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_flags(parser, ("device", "backend", "precision", "chunk", "netchunk"))


def run(arguments: argparse.Namespace) -> None:
    compute = ComputeSettings(
        **{key: value for key, value in flag_values(arguments).items() if value is not None}
    )

    from nerfkit.host.process import tune_process
    from nerfkit.outputs.evaluate import evaluate

    tune_process()
    rendered, used = evaluate(arguments.run, arguments.split, arguments.out, compute, arguments.moved_to)
    if arguments.json:
        show(json.dumps({"psnr": rendered.psnr, "ssim": rendered.ssim, "views": len(rendered.files), **used}))
    else:
        show(f"{used['out']}: {rendered.summary()}")
