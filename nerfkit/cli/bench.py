"""Time the models on the Easyship workload, on this machine."""

import argparse
import json
import logging
from pathlib import Path
from typing import Any

from nerfkit.cli.console import show
from nerfkit.cli.flags import add_flags, flag_values
from nerfkit.errors import InputError
from nerfkit.models.registry import MODELS
from nerfkit.watch.diagnosis.published import Comparison

log = logging.getLogger(__name__)

_VIEW = "A view of {width}x{height} takes {seconds:.2g} s."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--full", action="store_true", help="time later steps, for longer")
    add("--model", dest="only", choices=MODELS, help="time only this one")
    add("--save", action="store_true", help="keep the result, as a baseline for later runs")
    add("--scaling", action="store_true", help="time two ranks and their link, for the report's explorer")
    add("--out", type=Path, metavar="FILE", help="with --scaling, also write the explorer as a page")
    add("--json", action="store_true", help="print one JSON object")
    add_flags(parser, ("datadir", "N_rand", "device", "precision"), {"N_rand": 1024})


def run(arguments: argparse.Namespace) -> None:
    flags = flag_values(arguments)
    if arguments.save and (arguments.full or "N_rand" in flags or arguments.only not in (None, "nerf")):
        reason = "--save keeps the classic model's first steps on the unchanged workload"
        raise InputError(f"{reason}, so it takes no --full, --N_rand or other --model")
    if (arguments.out and not arguments.scaling) or (arguments.save and arguments.scaling):
        raise InputError("--out is only for --scaling, which always keeps its result and takes no --save")
    if arguments.scaling and arguments.only == "splat":
        raise InputError("--scaling predicts the cost of splitting rays, and splats have none")
    if arguments.scaling:
        _run_scaling(arguments, flags)
        return

    from nerfkit.bench import easyship, fast_models
    from nerfkit.host.process import tune_process

    tune_process()
    cases, plan = (easyship.FULL, fast_models.FULL) if arguments.full else (easyship.QUICK, fast_models.QUICK)
    result = easyship.benchmark(flags, [arguments.only] if arguments.only else MODELS, cases, plan)
    show(json.dumps(result) if arguments.json else _table(result))
    if arguments.save:
        log.info("Saved as this machine's baseline: %s", easyship.save(result))


def _run_scaling(arguments: argparse.Namespace, flags: dict[str, Any]) -> None:
    from nerfkit.bench import scaling
    from nerfkit.outputs.overwriting import require_replaceable
    from nerfkit.outputs.report import write_explorer
    from nerfkit.outputs.report.measurements import save_measurements, with_earlier_models

    if arguments.out:
        require_replaceable([arguments.out], ".html")
    models = [arguments.only] if arguments.only else ["nerf", "hash"]
    result = scaling.benchmark(flags, models, 9 if arguments.full else 3)
    show(json.dumps(result) if arguments.json else _scaling_table(result))
    result = with_earlier_models(result)
    log.info("Kept in %s. `nerfkit report` now has the explorer.", save_measurements(result))
    if arguments.out:
        log.info("Explorer: %s", write_explorer(result, arguments.out))


def _scaling_table(result: dict[str, Any]) -> str:
    link = f"{result['link']['latency_s'] * 1e6:,.0f} us, {result['link']['bytes_per_s'] / 1e9:.3g} GB/s"
    lines = ["", f"One device: {result['device']}", f"Link, over {result['link_kind']}: {link}", ""]
    lines.append(f"{'ms a step':10}{'one device':>12}{'two, predicted':>16}{'two, measured':>15}{'error':>8}")
    for name, model in result["models"].items():
        alone = model["costs"]["alone_s"]
        two = model["two_ranks"]
        measured_s = two["measured_step_s"]
        real = f"{measured_s * 1e3:15.1f}{two['error']:+8.0%}" if measured_s else f"{'not run':>15}"
        alone_s = alone["fixed"] + alone["each"] * model["costs"]["batch"]
        lines.append(f"{name:10}{alone_s * 1e3:12.1f}{two['predicted_step_s'] * 1e3:16.1f}{real}")
    return "\n".join(lines)


def _table(result: dict[str, Any]) -> str:
    lines = ["", f"Easyship workload on {result['scene']}"]
    if runs := result["runs"]:
        lines += _rows(f"Classic model, {result['rays_per_step']} rays a step", runs)
        if result["rays_per_step"] == 1024:
            lines.append(str(Comparison(runs["default"]["iters_per_s"], runs["default"]["tflops"])))
    if hashed := result["hash"]:
        lines += _rows("Hash model, whose speed-up is in samples/s", hashed["runs"])
        lines.append(_VIEW.format(**hashed["render"]))
    if splats := result["splat"]:
        lines += _rows(f"Splat model, {splats['gaussians']:,} Gaussians", splats["runs"])
        lines.append(_VIEW.format(**splats["render"]))
    ceilings = (f"{name.replace('_', ' ')} {rate:,.0f}" for name, rate in result["ceiling_gflops"].items())
    return "\n".join([*lines, "", f"Matrix-product ceiling, GFLOP/s: {', '.join(ceilings)}"])


def _rows(title: str, runs: dict[str, Any]) -> list[str]:
    heading = f"{'':14}{'steps':>12}{'s/step':>9}{'it/s':>8}{'samples/s':>12}{'TFLOP/s':>9}{'speed-up':>10}"
    lines = ["", f"{title}: {runs['default']['backend']}", heading]
    for name, run in runs.items():
        steps = f"{run['first_step']}-{run['last_step']}"
        tflops = f"{run['tflops']:.3g}" if run["tflops"] else "-"
        lines.append(
            f"{name.replace('_', ' '):14}{steps:>12}{run['step_s']:9.3g}{run['iters_per_s']:8.3g}"
            f"{run['samples_per_s']:12,.0f}{tflops:>9}{run['speedup']:9.1f}x"
        )
    return lines
