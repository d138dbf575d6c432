"""Write a run's figures, findings, curves and renders as one HTML page. Several runs are compared."""

import argparse
import json
from pathlib import Path

from nerfkit.cli.console import show
from nerfkit.config.files import run_in


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    meaning = "a run folder, live or finished, the folder of `reconstruct`, or a telemetry file"
    add("run", type=run_in, metavar="RUN", help=meaning)
    add("others", nargs="*", type=run_in, metavar="RUN", default=argparse.SUPPRESS, help="more, to compare")
    meaning = "default: RUN/report.html; FILE.html for a telemetry file; comparison.html for several"
    add("--out", type=Path, metavar="FILE", help=meaning)
    add("--json", action="store_true", help="print the table as JSON, and write a page only to --out")


def run(arguments: argparse.Namespace) -> None:
    from nerfkit.outputs.report import comparison, recorded_runs, write_comparison, write_report

    path = arguments.run
    runs = recorded_runs([path, *getattr(arguments, "others", ())])
    usual = path / "report.html" if path.is_dir() else path.with_name(f"{path.name}.html")
    out = arguments.out or (usual if len(runs) == 1 else Path("comparison.html"))
    if arguments.out or not arguments.json:
        out = write_report(runs[0], out) if len(runs) == 1 else write_comparison(runs, out)
    show(json.dumps(comparison.as_json(runs)) if arguments.json else str(out))
