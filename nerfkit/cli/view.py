"""Look round a trained scene in a browser."""

import argparse
import contextlib
import logging

from nerfkit.cli.options import add_run, compute_of, number
from nerfkit.config.settings import RunSettings
from nerfkit.host.extras import require

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    port, host = RunSettings.viewer_port, RunSettings.viewer_host
    add = parser.add_argument
    add("--port", type=number(int, 1, 65_535), default=port, help=f"the first to try [{port}]")
    add("--host", default=host, help=f"the address to listen on; there is no password [{host}]")


def run(arguments: argparse.Namespace) -> None:
    compute = compute_of(arguments)
    require("the viewer", "viser")

    from nerfkit.host.process import tune_process
    from nerfkit.outputs.viewer import Viewer
    from nerfkit.runs.history import open_run, renderer_of

    tune_process()
    checkpoint = open_run(arguments.run, arguments.own_model)
    folder = arguments.run if arguments.run.is_dir() else arguments.run.parent
    viewer = Viewer(renderer_of(checkpoint, compute), checkpoint, folder, arguments.host, arguments.port)
    with contextlib.closing(viewer), contextlib.suppress(KeyboardInterrupt):
        viewer.panel.show(f"{checkpoint.settings.run.expname}, step {checkpoint.step}", ())
        log.info("Ctrl-C ends it.")
        viewer.serve()
