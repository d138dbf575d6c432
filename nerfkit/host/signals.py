"""Turning Ctrl-C into a request that the program meets at a safe moment."""

import signal
import threading
import time
from types import FrameType
from typing import Any


class Abandoned(KeyboardInterrupt):
    """Work was left at a safe point, because a stop had been asked for."""


class StopRequest:
    """Makes SIGINT and SIGTERM only set `requested` while it is open. A second Ctrl-C interrupts at once."""

    def __init__(self) -> None:
        self.requested, self._asked_at = False, 0.0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "StopRequest":
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def check(self) -> None:
        """Raise Abandoned if a stop has been asked for."""
        if self.requested:
            raise Abandoned

    def _handle(self, number: int, frame: FrameType | None) -> None:
        # Launchers pass a terminal's signal on, so one key press can arrive twice in quick succession.
        if self.requested and number == signal.SIGINT and time.monotonic() > self._asked_at + 1:
            raise KeyboardInterrupt
        if not self.requested:
            self.requested, self._asked_at = True, time.monotonic()
