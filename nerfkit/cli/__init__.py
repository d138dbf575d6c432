"""The `nerfkit` command. Each subcommand is a module that parses, calls and prints.

A subcommand imports torch only inside `run`, so that help and usage errors come at once.
"""

import argparse
import logging
import os
import sys
from collections.abc import Sequence

from nerfkit import __version__
from nerfkit.cli import (
    bench,
    check,
    crop,
    data,
    doctor,
    evaluate,
    export,
    reconstruct,
    render,
    report,
    train,
    view,
    watch,
)
from nerfkit.cli.console import messages_to
from nerfkit.config.files import suggestion
from nerfkit.config.options import ConfigError
from nerfkit.errors import InputError, RunError
from nerfkit.watch.records import WatchError

log = logging.getLogger(__name__)

_COMMANDS = {
    "reconstruct": reconstruct,
    "train": train,
    "eval": evaluate,
    "render": render,
    "export": export,
    "view": view,
    "crop": crop,
    "check": check,
    "watch": watch,
    "doctor": doctor,
    "report": report,
    "bench": bench,
    "data": data,
}
# After each operation torch's idle threads spin for milliseconds, on cores that our own kernels need. These shorten
# that for GNU's OpenMP and for Intel's or LLVM's, which read them as torch is imported.
_SHORT_SPINS = {"GOMP_SPINCOUNT": "10000", "KMP_BLOCKTIME": "1"}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("nerfkit", description="Train and render neural radiance fields.")
    parser.add_argument("--version", action="version", version=f"nerfkit {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        summary = module.__doc__
        module.add_arguments(commands.add_parser(name, help=summary, description=summary, allow_abbrev=False))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    for name, value in _SHORT_SPINS.items():
        os.environ.setdefault(name, value)
    arguments, unknown = make_parser().parse_known_args(argv)
    with messages_to(sys.stderr if getattr(arguments, "json", False) else sys.stdout):
        try:
            if unknown:
                key = unknown[0].lstrip("-").partition("=")[0]
                nearest = suggestion(key, "--") if arguments.command == "train" else ""
                raise InputError(f"unknown argument {unknown[0]!r}.{nearest}")
            return _COMMANDS[arguments.command].run(arguments) or 0
        except (InputError, ConfigError, WatchError) as error:
            log.error("%s", error)
            return 2
        except (RunError, OSError) as error:
            log.error("%s", error)
            return 1
        except KeyboardInterrupt:
            return 130
