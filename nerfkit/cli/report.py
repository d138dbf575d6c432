"""Write a run's speed, sensors, findings and renders as one HTML page."""

import argparse
from pathlib import Path

from nerfkit.cli.console import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a run folder, live or finished")
    parser.add_argument("--out", type=Path, metavar="FILE", help="default: RUN/report.html")


def run(arguments: argparse.Namespace) -> None:
    from nerfkit.outputs.report import write_report

    show(str(write_report(arguments.run, arguments.out or arguments.run / "report.html")))
