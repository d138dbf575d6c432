"""Run any trainer unchanged, and say why if it slows down."""

import argparse
import logging
import sys
from pathlib import Path

from nerfkit.errors import InputError
from nerfkit.files import require_writable
from nerfkit.text import quoted
from nerfkit.watch.other_trainers import run_watched
from nerfkit.watch.telemetry import read_telemetry

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "nerfkit watch [--telemetry FILE] -- COMMAND ..."
    meaning = "append the samples to this file, for `nerfkit doctor` and `nerfkit report`"
    parser.add_argument("--telemetry", type=Path, metavar="FILE", help=meaning)
    meaning = "the trainer and its arguments"
    parser.add_argument("trainer", nargs=argparse.REMAINDER, metavar="COMMAND", help=meaning)


def run(arguments: argparse.Namespace) -> int:
    command = arguments.trainer[1:] if arguments.trainer[:1] == ["--"] else arguments.trainer
    telemetry = arguments.telemetry
    if not command:
        raise InputError("give the command to run, as in: nerfkit watch -- python train.py")
    if telemetry and telemetry.exists() and telemetry.stat().st_size:
        next(read_telemetry(telemetry))  # so that nothing is appended to a file of another kind
    if telemetry:
        require_writable(telemetry)

    def say(level: int, text: str) -> None:
        prefix = "warning: " if level >= logging.WARNING else ""
        print(f"\nnerfkit: {prefix}{text}", file=sys.stderr, flush=True)  # the newline ends a progress bar

    try:
        status, monitor = run_watched(command, telemetry, say)
    except OSError as error:
        log.error("%s: cannot be run (%s)", command[0], error.strerror)
        return 127 if isinstance(error, FileNotFoundError) else 126
    if monitor.latest is None or monitor.latest.step is None:
        say(logging.INFO, "No speed was found in the output, so only the sensors were judged.")
    if line := monitor.found():
        say(logging.INFO, f"{line} See `nerfkit doctor {quoted(telemetry)}`." if telemetry else line)
    return status
