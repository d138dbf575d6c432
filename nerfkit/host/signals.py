"""Stopping cleanly on Ctrl-C, on SIGTERM, and when the terminal is closed."""

import contextlib
import itertools
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

INTERRUPTED = 130  # the exit status
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
# Launchers pass a terminal's signal on, so one key press can arrive twice within this many seconds.
_REPEAT_S = 1.0
_RETRY_S = 0.05  # until an interrupt that had to wait is raised again


class Abandoned(KeyboardInterrupt):
    """Work was left at a safe point, because a stop had been asked for."""


@contextlib.contextmanager
def _handled_by(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()
    # Under `nohup`, SIGHUP must stay ignored.
    numbers = [n for n in _SIGNALS if n.name != "SIGHUP" or signal.getsignal(n) != signal.SIG_IGN]
    previous = {number: signal.signal(number, handler) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


class Interrupts(contextlib.ExitStack):
    """While it is open, SIGINT, SIGTERM and SIGHUP raise KeyboardInterrupt, so that every clean-up runs.

    An exception in the middle of torch's import can abort the process. So during an import the interrupt waits, or the
    process exits at once if the importer is in the package that opened this, whose imports come before any work.
    """

    def __enter__(self) -> "Interrupts":
        self.was_interrupted = False
        self._raised_at = -_REPEAT_S
        self._previous_hook = sys.unraisablehook
        self._caller = sys._getframe(1)
        self.enter_context(_handled_by(self._handle))
        sys.unraisablehook = self._unraisable
        self.callback(setattr, sys, "unraisablehook", self._previous_hook)
        return self

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.was_interrupted = True
        frames = (each for each, _ in traceback.walk_stack(frame))
        stack = itertools.takewhile(lambda each: each is not self._caller, frames)
        importers = [each.f_back for each in stack if each.f_code.co_name == "_find_and_load" and each.f_back]
        if importers and importers[-1].f_globals.get("__package__") == self._caller.f_globals["__package__"]:
            os._exit(INTERRUPTED)
        elif importers:
            self._retry()
        elif time.monotonic() > self._raised_at + _REPEAT_S:
            self._raised_at = time.monotonic()
            raise KeyboardInterrupt

    def _unraisable(self, unraisable: Any) -> None:
        """Raise the interrupt again if it came in a destructor or in a callback from C, where Python drops it."""
        if unraisable.exc_type is KeyboardInterrupt:
            self._raised_at = -_REPEAT_S
            self._retry()
        elif not self.was_interrupted:
            self._previous_hook(unraisable)

    def _retry(self) -> None:
        timer = threading.Timer(_RETRY_S, signal.raise_signal, [signal.SIGINT])
        timer.start()
        self.callback(timer.cancel)


class StopRequest(contextlib.ExitStack):
    """While it is open, SIGINT, SIGTERM and SIGHUP only set `requested`. A second Ctrl-C interrupts at once."""

    def __enter__(self) -> "StopRequest":
        self.requested = False
        self._requested_at = 0.0
        self.enter_context(_handled_by(self._handle))
        return self

    def check(self) -> None:
        """Raise Abandoned if a stop has been asked for."""
        if self.requested:
            raise Abandoned

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if not self.requested:
            self.requested = True
            self._requested_at = time.monotonic()
        elif number == signal.SIGINT and time.monotonic() > self._requested_at + _REPEAT_S:
            raise KeyboardInterrupt
