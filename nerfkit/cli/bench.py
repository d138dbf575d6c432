"""Time both models on the Easyship workload, on this machine."""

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
    parser.add_argument("--full", action="store_true", help="time later steps, for longer")
    parser.add_argument("--model", dest="only", choices=("nerf", "hash"), help="time only this one")
    parser.add_argument(
        "--save", action="store_true", help="keep the result, so that later runs are held to it"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_flags(parser, ("datadir", "N_rand", "device", "precision"))


def run(arguments: argparse.Namespace) -> None:
    flags = flag_values(arguments)
    if arguments.save and (arguments.full or "N_rand" in flags or arguments.only == "hash"):
        raise InputError(
            "--save keeps the classic model's first steps on the unchanged workload, so it takes no --full, "
            "--N_rand or --model hash"
        )

    from nerfkit.bench import easyship, hashgrid
    from nerfkit.host.process import tune_process

    tune_process()
    cases, plan = (easyship.FULL, hashgrid.FULL) if arguments.full else (easyship.QUICK, hashgrid.QUICK)
    result = easyship.benchmark(
        flags, () if arguments.only == "hash" else cases, None if arguments.only == "nerf" else plan
    )
    show(json.dumps(result) if arguments.json else _table(result))
    if arguments.save:
        log.info("Saved as this machine's baseline: %s", easyship.save(result))


def _table(result: dict[str, Any]) -> str:
    lines = ["", f"Easyship workload on {result['scene']}"]
    if runs := result["runs"]:
        lines += _rows(f"Classic model, {result['rays_per_step']} rays a step", runs)
        if result["rays_per_step"] == 1024:
            lines.append(str(Comparison(runs["default"]["iters_per_s"], runs["default"]["tflops"])))
    if hashed := result["hash"]:
        lines += _rows("Hash model, whose speed-up is in samples/s", hashed["runs"])
        lines.append("A view of {width}x{height} takes {seconds:.2g} s.".format(**hashed["render"]))
    ceiling = ", ".join(
        f"{name.replace('_', ' ')} {rate:,.0f}" for name, rate in result["ceiling_gflops"].items()
    )
    return "\n".join([*lines, "", f"Matrix-product ceiling, GFLOP/s: {ceiling}"])


def _rows(title: str, runs: dict[str, Any]) -> list[str]:
    heading = f"{'':14}{'steps':>12}{'s/step':>9}{'it/s':>8}{'samples/s':>12}{'TFLOP/s':>9}{'speed-up':>10}"
    lines = ["", f"{title}: {runs['default']['backend']}", heading]
    for name, run in runs.items():
        steps = f"{run['first_step']}-{run['last_step']}"
        lines.append(
            f"{name.replace('_', ' '):14}{steps:>12}{run['step_s']:9.3g}{run['iters_per_s']:8.3g}"
            f"{run['samples_per_s']:12,.0f}{run['tflops']:9.3g}{run['speedup']:9.1f}x"
        )
    return lines
