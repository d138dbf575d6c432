"""Arguments that several commands share."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nerfkit.config.flags import add_flags, flag_values
from nerfkit.config.settings import FITTED_CHUNKS, ComputeSettings


def add_run(parser: argparse.ArgumentParser) -> None:
    """A trained run, and the hardware to render it on."""
    parser.add_argument("run", type=Path, metavar="RUN", help="a run folder, or one checkpoint")
    parser.add_argument(
        "--model",
        dest="own_model",
        metavar="FILE.py:CLASS",
        help="the code of your own model, if the run has one",
    )
    add_flags(parser, ("device", "backend", "precision", "chunk", "netchunk"), FITTED_CHUNKS)


def compute_of(arguments: argparse.Namespace) -> ComputeSettings:
    given = {key: value for key, value in flag_values(arguments).items() if value is not None}
    return ComputeSettings(**FITTED_CHUNKS | given)


def number(kind: type, least: float, most: float = math.inf) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if least <= (value := kind(text)) <= most and math.isfinite(value):
                return value
        except ValueError:
            pass
        limits = f"from {least:g} to {most:g}" if most < math.inf else f"of at least {least:g}"
        raise argparse.ArgumentTypeError(f"must be a {'whole ' * (kind is int)}number {limits}, not {text!r}")

    return parse
