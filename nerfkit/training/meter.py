"""What a run reports as it goes: the figures of a log line, the progress bar, and advice when its ETA is long."""

import contextlib
import logging
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from tqdm import tqdm

from nerfkit.compute.work import Work
from nerfkit.config.settings import Settings, TrainSettings
from nerfkit.host.process_group import ProcessGroup
from nerfkit.host.progress import shows_bars
from nerfkit.models.registry import spec_of
from nerfkit.models.schedule import StepResult
from nerfkit.outputs.scores import mse_to_psnr
from nerfkit.watch.findings import duration

log = logging.getLogger(__name__)

_RATES = {"rays_per_s": "rays/s", "samples_per_s": "samples/s", "tflops": "TFLOP/s"}
_MEMORY_S = 20  # the speed is an average over about this long
_SETTLED_S = 10  # of steps, before the ETA is trusted enough to give advice
_LONG_S = 3600


class Meter:
    """Sums over the steps since the last line. Time and work between steps, such as renders, are left out."""

    def __init__(self) -> None:
        self._reset()

    def add(self, result: StepResult, seconds: float, work: Work) -> None:
        self.steps += 1
        self._seconds += seconds
        if not result.is_skip:
            self.scored += 1
            self._error += result.mse
            for name, term in result.losses.items():
                self._losses[name] += term
        self._dropped += work.dropped
        self._rays += work.rays
        self._samples += work.samples
        self._flops += work.flops

    def take(self, world: ProcessGroup | None = None) -> dict[str, Any]:
        """Return the means and rates, after which the sums start again. Some step must have been `scored`."""
        world = world or ProcessGroup()
        sums = self._seconds, self._rays, self._samples, self._flops / 1e12, self._dropped
        seconds, *work, dropped = world.sum_(torch.tensor(sums, dtype=torch.float64)).tolist()
        rates = {name: amount / seconds for name, amount in zip(_RATES, work, strict=True)}
        losses = defaultdict[str, float](float)
        for name, total in (term for terms in world.all_gather_json(self._losses) for term in terms.items()):
            losses[name] += total / self.scored
        figures = {
            # This is the colours' squared errors alone, so that runs with different losses can be compared.
            "loss": self._error / self.scored + losses.get("rgb_coarse", 0),
            "losses": dict(losses),
            "psnr": mse_to_psnr(self._error / self.scored),
            "iters_per_s": self.steps * world.size / seconds,
            **rates,
            "world_size": world.size,
            **{f"total_{name}": rate * world.size for name, rate in rates.items()},
            "skipped_steps": self.steps - self.scored,
            "dropped_rays": int(dropped),
        }
        self._reset()
        return figures

    def _reset(self) -> None:
        self.steps = self.scored = self._dropped = self._rays = self._samples = self._flops = 0
        self._seconds = self._error = 0.0
        self._losses = defaultdict[str, float](float)


def log_line(step: int, figures: Mapping[str, Any]) -> str:
    def rates(prefix: str) -> str:
        counted = {name: unit for name, unit in _RATES.items() if figures[name] or name == "rays_per_s"}
        return "  ".join(f"{figure(figures[prefix + name])} {unit}" for name, unit in counted.items())

    line = f"step {step:>6}  loss {figures['loss']:.4g}  PSNR {figures['psnr']:.2f} dB  "
    line += f"{figure(figures['iters_per_s'])} it/s  {rates('')}"
    if figures["world_size"] > 1:
        line += f" per device; on all {figures['world_size']}: {rates('total_')}"
    losses = figures["losses"]
    if terms := [f"{name} {term:.3g}" for name, term in losses.items() if not name.startswith("rgb")]:
        line += f"  [{', '.join(terms)}]"
    counts = {"skipped steps": figures["skipped_steps"], "dropped rays": figures["dropped_rays"]}
    if lost := [f"{count} {name}" for name, count in counts.items() if count]:
        line += f"  ({', '.join(lost)})"
    return line


def figure(value: float) -> str:
    """Format a number with at least three significant digits, so that a small rate never reads as 0."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


class Progress:
    def __init__(self, train: TrainSettings, step: int, quicker: str, shown: bool = True) -> None:
        self._train = train
        self._quicker = quicker
        self._steps = self._seconds = self._stepping = 0.0
        self._first = step
        self._advised = False
        self.text = ""
        self._left = 0.0
        self._centre_steps = train.precrop_iters if train.no_batching else 0
        self._bar = tqdm(
            desc=f"step {step}",
            total=1.0,
            bar_format="{percentage:3.0f}%|{bar}| {desc}",
            mininterval=0.2,
            maxinterval=3600,
            miniters=0,
            dynamic_ncols=True,
            disable=not (shown and shows_bars()),
        )

    @property
    def eta(self) -> str:
        """The time left as the end of a log line, if there is no bar to show it."""
        return f"  ETA {tqdm.format_interval(self._left)}" if self._bar.disable else ""

    @property
    def seconds_per_step(self) -> float:
        return self._seconds / self._steps

    def update(self, step: int, elapsed: float, seconds: float, error: float) -> None:
        """Record a step that took `seconds`."""
        if step == self._centre_steps + 1 and step > self._first + 1:
            # Steps cost something else from here on, so the speed is measured and told afresh.
            self._steps = self._seconds = self._stepping = 0.0
            self._advised = False
        fade = 0.5 ** (seconds / _MEMORY_S)
        self._steps = self._steps * fade + 1
        self._seconds = self._seconds * fade + seconds
        self._stepping += seconds
        left = self._left = self._train.seconds_left(step, elapsed, self.seconds_per_step)
        self._bar.n = elapsed / (elapsed + left) if left else 1.0
        speed = f"{figure(1 / self.seconds_per_step)} it/s"
        self.text = f"step {step}, {speed}, {mse_to_psnr(error):.1f} dB, ETA {tqdm.format_interval(left)}"
        self._bar.desc = self.text
        # The terminal may have been closed, and the run must still reach its save.
        with contextlib.suppress(OSError):
            if step == self._first + 1:
                self._bar.refresh()
            self._bar.update(0)
        if not self._advised and self._stepping > _SETTLED_S:
            self._advised = True
            self._forecast(step, left)

    def _forecast(self, step: int, left_s: float) -> None:
        """Say how long the run will take, unless it is nearly over or soon ends by the clock."""
        if left_s <= (_LONG_S if self._train.max_time else _SETTLED_S):
            return
        time = f"{left_s / 3600:.1f} more hours" if left_s > _LONG_S else f"another {duration(left_s)}"
        sentences = [f"At this speed the run needs {time}."]
        if step <= self._centre_steps:
            sentences.append(
                f"The first {self._centre_steps} steps see only the images' centres, which have the least empty "
                "space to skip, so later ones may be much quicker. A new forecast follows then."
            )
        if left_s > _LONG_S and self._quicker:
            sentences.append(f"For a quicker result, {self._quicker}.")
            self._quicker = ""
        log.info("%s", " ".join(sentences))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._bar.close()


def quicker_ways(settings: Settings) -> str:
    ways = ["add --max_time 600, which fits the run into ten minutes"]
    spec = spec_of(settings.model)
    if spec.quicker:
        ways.append(spec.quicker)
    if settings.compute.backend == "reference":
        ways.append("drop --backend reference")
    elif not settings.sampling.skip_empty and "skip_empty" in spec.keys:
        ways.append("drop --skip_empty off")
    return ", or ".join(ways) + ". Ctrl-C saves, and the same command resumes"
