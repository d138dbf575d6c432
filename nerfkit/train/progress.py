"""The progress bar, its ETA, and advice when that is long."""

import contextlib
import logging
import sys

from tqdm import tqdm

from nerfkit.config.settings import Settings
from nerfkit.kernels import Backend
from nerfkit.outputs.scores import decibels
from nerfkit.train.meter import figure
from nerfkit.train.schedule import Schedule

log = logging.getLogger(__name__)

_MEMORY_S = 20  # the speed is an average over about this long
_SETTLED_S = 10  # of steps, before the ETA is trusted enough to give advice
_LONG_S = 3600


class Progress:
    def __init__(self, schedule: Schedule, step: int, quicker: str, shown: bool = True) -> None:
        self._schedule, self._quicker = schedule, quicker
        self._steps = self._seconds = self._stepping = 0.0
        self._first, self._advised, self.text = step, False, ""
        on_screen = sys.stderr.isatty()
        self._bar = tqdm(
            desc=f"step {step}",
            total=1.0,
            bar_format="{percentage:3.0f}%|{bar}| {desc}",
            mininterval=0.2 if on_screen else 30,  # a log file needs few copies of it
            maxinterval=3600,
            miniters=0,
            dynamic_ncols=on_screen,
            disable=not shown,
        )

    @property
    def seconds_per_step(self) -> float:
        return self._seconds / self._steps

    def update(self, step: int, elapsed: float, seconds: float, error: float) -> None:
        """Record a step that took `seconds`."""
        fade = 0.5 ** (seconds / _MEMORY_S)
        self._steps, self._seconds = self._steps * fade + 1, self._seconds * fade + seconds
        self._stepping += seconds
        left = self._schedule.seconds_left(step, elapsed, self.seconds_per_step)
        self._bar.n = elapsed / (elapsed + left) if left else 1.0
        speed = f"{figure(1 / self.seconds_per_step)} it/s"
        self._bar.desc = self.text = (
            f"step {step}, {speed}, {decibels(error):.1f} dB, ETA {tqdm.format_interval(left)}"
        )
        # Ctrl-C also ends a `tee` that reads the bar, and the run must still reach its save.
        with contextlib.suppress(OSError):
            if step == self._first + 1:
                self._bar.refresh()
            self._bar.update(0)
        if not self._advised and self._stepping > _SETTLED_S and left > _LONG_S:
            self._advised = True
            log.info(
                "At this speed the run needs %.1f more hours. For a quicker result, %s.",
                left / 3600,
                self._quicker,
            )

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._bar.close()


def quicker_ways(settings: Settings, backend: Backend, skipping: bool) -> str:
    ways = ["add --max_time 600, which fits the run into ten minutes"]
    if settings.model.model != "hash":
        ways.append("add --model hash, which takes two")
    if backend.is_reference:
        ways.append("drop --backend reference")
    elif not skipping:
        ways.append("drop --skip_empty off")
    return ", or ".join(ways) + ". Ctrl-C saves, and the same command resumes"
