"""Say whether a machine or a run is being slowed down, and why."""

import argparse
import contextlib
import json
import logging
import shutil
import time
from pathlib import Path

from nerfkit.cli.console import show
from nerfkit.errors import InputError
from nerfkit.host.files import cache_dir
from nerfkit.watch import verdict
from nerfkit.watch.examine import Examination, examine_machine, examine_path, with_monitor
from nerfkit.watch.findings import INFO
from nerfkit.watch.monitor import Monitor
from nerfkit.watch.records import Session
from nerfkit.watch.sensors import Sensors

log = logging.getLogger(__name__)

_REPORT_EVERY_S = 2.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("path", nargs="?", type=Path, help="a run folder or saved nvidia-smi output; else this machine")
    add("--load", type=float, metavar="SECONDS", help="run the Easyship workload meanwhile")
    add("--watch", action="store_true", help="keep reporting, until Ctrl-C")
    add("--json", action="store_true", help="print one JSON object, or a line each under --watch")


def run(arguments: argparse.Namespace) -> int:
    if arguments.load is not None and (arguments.path or not 0 < arguments.load < float("inf")):
        raise InputError(
            "--load takes a number of seconds above 0, and tests this machine, so it takes no path"
        )
    sensors = None if arguments.path else Sensors()
    first = examine_path(arguments.path) if sensors is None else examine_machine(sensors, cache_dir())
    printer = _Printer(first, arguments)
    if arguments.watch:
        printer.report()

    with contextlib.suppress(KeyboardInterrupt) if arguments.watch else contextlib.nullcontext():
        if arguments.load:
            from nerfkit.bench.easyship import run_load
            from nerfkit.host.process import tune_process

            tune_process()
            printer.follow(run_load(arguments.load, printer.follow), last=True)
        elif arguments.watch and sensors:
            with contextlib.closing(Monitor(Session(), sensors, None, None, log.log)) as monitor:
                while True:
                    time.sleep(_REPORT_EVERY_S / 4)
                    printer.follow(monitor)
        elif arguments.watch:
            while True:
                time.sleep(_REPORT_EVERY_S)
                printer.reread(arguments.path)
    if not (arguments.watch and arguments.json):
        printer.report()
    return int(printer.latest.severity not in (None, INFO))


class _Printer:
    def __init__(self, first: Examination, arguments: argparse.Namespace) -> None:
        self._first = self.latest = first
        self._json, self._watch = arguments.json, arguments.watch
        self._due = time.monotonic() + _REPORT_EVERY_S

    def report(self) -> None:
        width = min(shutil.get_terminal_size().columns, 100)
        show(json.dumps(verdict.as_json(self.latest)) if self._json else verdict.as_text(self.latest, width))

    def follow(self, monitor: Monitor, last: bool = False) -> None:
        if time.monotonic() < self._due and not last:
            return
        self._due, self.latest = time.monotonic() + _REPORT_EVERY_S, with_monitor(self._first, monitor)
        if self._watch and self._json:
            self.report()
        elif self._watch:
            lines = [verdict.gpu_line(index, gpu) for index, gpu in enumerate(self.latest.devices)]
            for line in lines or ([verdict.host_line(self.latest.host)] if self.latest.host else []):
                show(f"{time.strftime('%H:%M:%S')}  {line}")

    def reread(self, path: Path) -> None:
        before, self.latest = self.latest, examine_path(path)
        was, now = ([(f.cause, f.device, f.until_s) for f in each.findings] for each in (before, self.latest))
        if self._json or was != now:
            self.report()
