"""Say whether a machine or a run is being slowed down, and why."""

import argparse
import contextlib
import json
import logging
import shutil
import time
from pathlib import Path

from nerfkit.cli.console import show
from nerfkit.config.files import run_in
from nerfkit.errors import InputError
from nerfkit.files import cache_dir
from nerfkit.watch.doctor import verdict
from nerfkit.watch.doctor.examine import Examination, examine_machine, with_monitor
from nerfkit.watch.doctor.saved_files import STANDARD_INPUT, examine_paths
from nerfkit.watch.findings import INFO
from nerfkit.watch.monitor import Monitor
from nerfkit.watch.other_trainers import RunningTrainer
from nerfkit.watch.records import Session
from nerfkit.watch.sensors import Sensors

log = logging.getLogger(__name__)

_REPORT_EVERY_S = 2.0
_NO_OUTPUT = (
    "Its output goes to no file, so only the sensors are judged. `nerfkit watch` would read its speed too."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    meaning = "a run, telemetry, nvidia-smi's output, a trainer's log, or - for stdin; else this machine"
    add("path", nargs="?", type=run_in, help=meaning)
    meaning = "more, to judge together"
    add("others", nargs="*", type=run_in, metavar="PATH", default=argparse.SUPPRESS, help=meaning)
    add("--pid", type=int, metavar="N", help="with --watch, follow this process until it ends")
    add("--load", type=float, metavar="SECONDS", help="run the Easyship workload meanwhile")
    add("--watch", action="store_true", help="keep reporting, until Ctrl-C")
    add("--json", action="store_true", help="print one JSON object, or a line each under --watch")


def run(arguments: argparse.Namespace) -> int:
    if arguments.load is not None and (arguments.path or not 0 < arguments.load < float("inf")):
        raise InputError("--load tests this machine, so it takes a number of seconds above 0 and no path")
    paths = [arguments.path, *getattr(arguments, "others", ())] if arguments.path else []
    if arguments.pid is not None and (paths or arguments.load or not arguments.watch):
        raise InputError("--pid follows a running process, so it needs --watch and takes no path or --load")
    if arguments.watch and STANDARD_INPUT in paths:
        raise InputError("--watch reads its files again and again, so it cannot take standard input")
    sensors = None if paths else Sensors()
    first = examine_paths(paths) if sensors is None else examine_machine(sensors, cache_dir())
    printer = _Printer(first, arguments)
    if arguments.watch:
        printer.report()

    with contextlib.suppress(KeyboardInterrupt) if arguments.watch else contextlib.nullcontext():
        if arguments.load:
            from nerfkit.bench.easyship import run_load
            from nerfkit.host.process import tune_process

            tune_process()
            printer.follow(run_load(arguments.load, printer.follow), last=True)
        elif arguments.pid is not None:
            with contextlib.closing(RunningTrainer(arguments.pid, log.log)) as trainer:
                logs = " and ".join(map(str, trainer.logs))
                log.info("%s", f"Its speed is read from {logs}." if logs else _NO_OUTPUT)
                while trainer.poll():
                    printer.follow(trainer.monitor)
                    time.sleep(_REPORT_EVERY_S / 8)
                printer.follow(trainer.monitor, last=True)
        elif arguments.watch and sensors:
            with contextlib.closing(Monitor(Session(), sensors, None, None, log.log)) as monitor:
                while True:
                    time.sleep(_REPORT_EVERY_S / 4)
                    printer.follow(monitor)
        elif arguments.watch:
            while True:
                time.sleep(_REPORT_EVERY_S)
                printer.reread(paths)
    if not (arguments.watch and arguments.json):
        printer.report()
    return int(printer.latest.severity not in (None, INFO))


class _Printer:
    """Keeps the latest examination, and prints it as the flags ask."""

    def __init__(self, first: Examination, arguments: argparse.Namespace) -> None:
        self._first = self.latest = first
        self._json = arguments.json
        self._watch = arguments.watch
        self._due = time.monotonic() + _REPORT_EVERY_S

    def report(self) -> None:
        width = min(shutil.get_terminal_size().columns, 100)
        show(json.dumps(verdict.as_json(self.latest)) if self._json else verdict.as_text(self.latest, width))

    def follow(self, monitor: Monitor, last: bool = False) -> None:
        if time.monotonic() < self._due and not last:
            return
        self._due = time.monotonic() + _REPORT_EVERY_S
        self.latest = with_monitor(self._first, monitor)
        if self._watch and self._json:
            self.report()
        elif self._watch:
            lines = [verdict.gpu_line(index, gpu) for index, gpu in enumerate(self.latest.devices)]
            for line in lines or ([verdict.host_line(self.latest.host)] if self.latest.host else []):
                show(f"{time.strftime('%H:%M:%S')}  {line}")

    def reread(self, paths: list[Path]) -> None:
        before = self.latest
        self.latest = examine_paths(paths)
        was, now = ([(f.cause, f.device, f.until_s) for f in each.findings] for each in (before, self.latest))
        if self._json or was != now:
            self.report()
