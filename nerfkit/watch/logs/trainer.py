"""Read a training speed from another trainer's output: tqdm's bars, or lines with `it/s` or `s/it`."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from nerfkit.watch.records import Sample

_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_NUMBER = r"\d{1,9}(?:[.,]\d{1,9})?"
_BAR = re.compile(
    rf"(?<![\d.])(?P<step>\d{{1,12}})(?:/(?P<total>\d{{1,12}}) |[a-z]+ )\[(?P<elapsed>(?:\d{{1,4}}:)?\d{{1,2}}:\d\d)"
    rf"[^\]\[]{{0,30}}?, *(?:(?P<rate>{_NUMBER})|\?) ?(?P<unit>\w+/\w+)"
)
_UNITS = r"(?:it|iter|iteration|step|batch|batche)s?"
_RATE = re.compile(
    rf"(?<![\d.,])(?P<rate>\d{{1,3}}(?:,\d{{3}})+|{_NUMBER}) ?(?P<unit>{_UNITS}/s(?:ec)?|(?:ms|s|sec)/{_UNITS})\b",
    re.I,
)
_LABELLED_RATE = re.compile(
    rf"\b(?P<unit>{_UNITS}/s(?:ec)?|(?:ms|s|sec)/{_UNITS}) ?[:=] *(?P<rate>{_NUMBER})", re.I
)
_STEP = re.compile(
    r"(?:(?<![a-z/])(?:step|iter(?:ation)?|it)s?\W{1,8}|(?<![\d/.])(?=\d+ ?/ ?\d+(?![\d/])))"
    r"(?P<step>\d{1,3}(?:,\d{3})+|\d{1,12})"
    r"(?: ?/ ?(?P<total>\d{1,12}))?",
    re.I,
)
_MAX_LINE = 2000
_MIN_PAUSE_S = 3.0
_PAUSE_RATIO = 1.6  # a stretch that is this many times slower than the one before may be a pause
_UNNUMBERED_S = 10.0  # the time that a line stands for, if it has neither a step nor a clock
_MAX_PIECES = 30  # samples made from one stretch


class Stretch(NamedTuple):
    """The steps between two lines of progress."""

    step: int  # the last of them
    steps: int
    seconds: float
    total: int | None  # the steps in the run
    is_pause: bool = False  # it was slow, and those on either side were not


class _Progress(NamedTuple):
    step: int | None
    total: int | None
    elapsed_s: int | None
    step_s: float | None


class _Series:
    """Follows one progress bar, or the plain lines. A bar that starts again, as for each epoch, goes on counting."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.is_numbered = True
        self._before: _Progress | None = None
        self._earlier_steps = 0  # of the bars before this one
        self._step_s = math.inf
        self._held: Stretch | None = None  # a slow stretch, until the next shows whether it was a pause

    def add(self, report: _Progress, since_s: float) -> Iterator[Stretch]:
        if (stretch := self._stretch(report, since_s)) is None:
            return
        self.seconds += stretch.seconds
        step_s = stretch.seconds / stretch.steps
        is_slow = step_s > _PAUSE_RATIO * self._step_s
        if self._held:
            yield self._held._replace(is_pause=not is_slow)
        elif is_slow and stretch.seconds > _MIN_PAUSE_S:
            self._held = stretch
            return
        self._held = None
        self._step_s = step_s
        yield stretch

    def finish(self) -> list[Stretch]:
        return [self._held] if self._held else []

    def _stretch(self, report: _Progress, since_s: float) -> Stretch | None:
        before = self._before
        if report.step is None:
            assert report.step_s
            self.is_numbered = False
            steps = max(1, round(since_s / report.step_s))
            self._earlier_steps += steps
            return Stretch(self._earlier_steps, steps, steps * report.step_s, None)
        if before is None or before.step is None or report.step < before.step:
            self._earlier_steps += before.step if before and before.step else 0
            self._before = report
            if before or not report.step or not report.step_s:
                return None
            # The first line's speed is that of the steps before it, however many those were.
            steps = min(report.step, math.ceil(_UNNUMBERED_S / report.step_s))
            return Stretch(report.step, steps, steps * report.step_s, report.total)
        steps = report.step - before.step
        seconds = steps * (report.step_s or 0)
        if report.elapsed_s is not None and before.elapsed_s is not None:
            # The bar's clock has only whole seconds. Its rate is finer, but smoothed, so it serves only for slow steps.
            elapsed = report.elapsed_s - before.elapsed_s
            if elapsed < 0:  # a resumed run
                self._before = report
            seconds = seconds if seconds >= steps and abs(seconds - elapsed) < 1 else elapsed
        if not steps or seconds <= 0:
            return None
        self._before = report
        total = None if self._earlier_steps else report.total
        return Stretch(self._earlier_steps + report.step, steps, seconds, total)


class SpeedReader:
    """Turns a trainer's lines into stretches of steps. Of several bars, training's is the one that has run longest."""

    def __init__(self) -> None:
        self.series = defaultdict[object, _Series](_Series)

    @property
    def main(self) -> object:
        return max(self.series, key=lambda key: self.series[key].seconds, default=None)

    def read(self, line: str, since_s: float = _UNNUMBERED_S) -> Iterator[tuple[object, Stretch]]:
        """Yield the stretches that a line completes, with their series. `since_s` is the time since the last."""
        if "/" not in line:
            return
        line = _ESCAPE.sub("", line)
        # A paste may have lost the carriage returns between a bar's updates.
        reports = [
            (("bar", found["total"], "".join(sorted(found["unit"].split("/")))), _progress(found, found))
            for found in _BAR.finditer(line)
        ]
        line = line[:_MAX_LINE]
        if not reports and (found := _LABELLED_RATE.search(line) or _RATE.search(line)):
            report = _progress(found, _STEP.search(line[: found.start()]) or _STEP.search(line, found.end()))
            reports = [(("line", None, str(report.step is None)), report)] if report.step_s else []
        for key, report in reports:
            if "B" not in key[2]:  # a bar in B/s is a download
                yield from ((key, stretch) for stretch in self.series[key].add(report, since_s))


def _progress(speed: re.Match[str], place: re.Match[str] | None) -> _Progress:
    """Parse the matches of a line's speed, and of its step if it has one."""
    step, total = (int(place[k].replace(",", "")) if place and place[k] else None for k in ("step", "total"))
    elapsed_s = step_s = None
    if elapsed := speed.groupdict().get("elapsed"):
        elapsed_s = sum(int(part) * 60**power for power, part in enumerate(elapsed.split(":")[::-1]))
    text = speed["rate"] or "0"
    if value := float(text.replace(",", "" if re.fullmatch(r"\d+(,\d{3})+", text) else ".")):
        numerator = speed["unit"].lower().partition("/")[0]
        step_s = {"s": value, "sec": value, "ms": value / 1e3}.get(numerator, 1 / value)
    return _Progress(step, total, elapsed_s, step_s)


def read_log(text: str) -> tuple[list[Sample], bool]:
    """Return a saved log's training as samples about a second apart, and whether the log numbers its steps."""
    reader = SpeedReader()
    stretches = defaultdict[object, list[Stretch]](list)
    for line in text.splitlines():
        for key, stretch in reader.read(line):
            stretches[key].append(stretch)
    if (key := reader.main) is None:
        return [], True
    samples = []
    t = 0.0
    for step, steps, seconds, total, is_pause in stretches[key] + reader.series[key].finish():
        pieces = 1 if is_pause else max(1, min(int(seconds), steps, _MAX_PIECES))
        for piece in range(pieces):
            before, done = (steps * each // pieces for each in (piece, piece + 1))
            t += (share := seconds * (done - before) / steps)
            work = (0, 0.0) if is_pause else (done - before, share)
            samples.append(Sample(round(t, 3), step - steps + done, *work, total_steps=total))
    return samples, reader.series[key].is_numbered
