"""Time the Easyship workload on this machine."""

import argparse
import json
import logging
from typing import Any

from nerfkit.cli.console import show
from nerfkit.config.flags import add_flags, flag_values
from nerfkit.errors import InputError
from nerfkit.watch.published import Comparison

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--full", action="store_true", help="time steps 600 to 700 of the real schedule")
    parser.add_argument(
        "--save", action="store_true", help="keep the result, so that later runs are held to it"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_flags(parser, ("datadir", "N_rand", "device", "precision"))


def run(arguments: argparse.Namespace) -> None:
    flags = flag_values(arguments)
    if arguments.save and (arguments.full or "N_rand" in flags):
        raise InputError(
            "--save keeps the first steps of the unchanged workload, so it takes no --full or --N_rand"
        )

    from nerfkit.bench import easyship
    from nerfkit.host.process import tune_process

    tune_process()
    result = easyship.benchmark(flags, easyship.FULL if arguments.full else easyship.QUICK)
    show(json.dumps(result) if arguments.json else _table(result))
    if arguments.save:
        log.info("Saved as this machine's baseline: %s", easyship.save(result))


def _table(result: dict[str, Any]) -> str:
    lines = [
        "",
        f"Easyship workload on {result['scene']}, {result['rays_per_step']} rays a step",
        result["runs"]["default"]["backend"],
        "",
        f"{'':14}{'steps':>9}{'s/step':>9}{'it/s':>8}{'samples/s':>12}{'TFLOP/s':>9}{'speed-up':>10}",
    ]
    for name, run in result["runs"].items():
        steps = f"{run['first_step']}-{run['last_step']}"
        lines.append(
            f"{name.replace('_', ' '):14}{steps:>9}{run['step_s']:9.3g}{run['iters_per_s']:8.3g}"
            f"{run['samples_per_s']:12,.0f}{run['tflops']:9.3g}{run['speedup']:9.1f}x"
        )
    ceiling = ", ".join(
        f"{name.replace('_', ' ')} {rate:,.0f}" for name, rate in result["ceiling_gflops"].items()
    )
    lines += ["", f"Matrix-product ceiling, GFLOP/s: {ceiling}"]
    if result["rays_per_step"] == 1024:
        lines.append(
            str(Comparison(result["runs"]["default"]["iters_per_s"], result["runs"]["default"]["tflops"]))
        )
    return "\n".join(lines)
