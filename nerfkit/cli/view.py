"""View a scene in a browser, once it is trained or while it trains."""

import argparse
import contextlib

from nerfkit.cli.flags import add_run_or_file, compute_of, number
from nerfkit.config.settings import RunSettings
from nerfkit.host.extras import require


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_or_file(parser)
    port = RunSettings.viewer_port
    host = RunSettings.viewer_host
    add = parser.add_argument
    add("--port", type=number(int, 1, 65_535), default=port, help=f"the first to try [{port}]")
    add("--host", default=host, help=f"the address to listen on; there is no password [{host}]")


def run(arguments: argparse.Namespace) -> None:
    compute = compute_of(arguments)
    require("the viewer", "viser")

    from nerfkit.host.process import tune_process
    from nerfkit.outputs.viewer.command import view_run

    tune_process()
    with contextlib.suppress(KeyboardInterrupt):
        view_run(arguments.run, arguments.own_model, compute, (arguments.host, arguments.port), arguments.up)
