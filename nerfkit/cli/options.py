"""Arguments that several commands share."""

import argparse
import contextlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nerfkit.cli.flags import add_flags, flag_values
from nerfkit.config.settings import FITTED_CHUNKS, ComputeSettings


def add_run(parser: argparse.ArgumentParser) -> None:
    """Add the arguments for a trained run, and for the hardware to render it on."""
    parser.add_argument("run", type=Path, metavar="RUN", help="a run folder, or one checkpoint")
    meaning = "the code of your own model, if the run has one"
    parser.add_argument("--model", dest="own_model", metavar="FILE.py:CLASS", help=meaning)
    add_flags(parser, ("device", "backend", "precision", "chunk", "netchunk"), FITTED_CHUNKS)


def add_crop(parser: argparse.ArgumentParser, default: str) -> None:
    meaning = f"on applies the run's crop, and finds the subject if it has none [{default}]"
    parser.add_argument("--crop", choices=("on", "off"), nargs="?", const="on", help=meaning)


def wants_crop(arguments: argparse.Namespace) -> bool | None:
    return None if arguments.crop is None else arguments.crop == "on"


def given_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the settings given as flags, without those that `--key None` unsets."""
    return {key: value for key, value in flag_values(arguments).items() if value is not None}


def compute_of(arguments: argparse.Namespace) -> ComputeSettings:
    return ComputeSettings(**FITTED_CHUNKS | given_flags(arguments))


def number(kind: type, least: float, most: float = math.inf) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        with contextlib.suppress(ValueError):
            if least <= (value := kind(text)) <= most and math.isfinite(value):
                return value
        limits = f"from {least:g} to {most:g}" if most < math.inf else f"of at least {least:g}"
        raise argparse.ArgumentTypeError(f"must be a {'whole ' * (kind is int)}number {limits}, not {text!r}")

    return parse
