"""The figures of a log line."""

from collections.abc import Mapping

import torch

from nerfkit.host.team import Team
from nerfkit.kernels import Work
from nerfkit.outputs.scores import decibels
from nerfkit.train.step import Errors

_RATES = {"rays_per_s": "rays/s", "samples_per_s": "samples/s", "tflops": "TFLOP/s"}


class Meter:
    """Sums over the steps since the last line. Time and work between steps, such as renders, are left out."""

    def __init__(self) -> None:
        self._reset()

    def add(self, errors: Errors, seconds: float, work: Work) -> None:
        self.steps += 1
        self._seconds += seconds
        if not errors.is_skip:
            self.scored += 1
            self._loss += errors.loss
            self._error += errors.final
        self._dropped += work.dropped
        self._rays += work.rays
        self._samples += work.samples
        self._flops += work.flops

    def take(self, team: Team | None = None) -> dict[str, float]:
        """The means and rates, after which the sums start again. Some step must have been `scored`."""
        team = team or Team()
        sums = self._seconds, self._rays, self._samples, self._flops / 1e12, self._dropped
        seconds, *work, dropped = team.sum_(torch.tensor(sums, dtype=torch.float64)).tolist()
        rates = {name: amount / seconds for name, amount in zip(_RATES, work, strict=True)}
        figures = {
            "loss": self._loss / self.scored,
            "psnr": decibels(self._error / self.scored),
            "iters_per_s": self.steps * team.size / seconds,
            **rates,
            "world_size": team.size,
            **{f"total_{name}": rate * team.size for name, rate in rates.items()},
            "skipped_steps": self.steps - self.scored,
            "dropped_rays": int(dropped),
        }
        self._reset()
        return figures

    def _reset(self) -> None:
        self.steps = self.scored = self._dropped = self._rays = self._samples = self._flops = 0
        self._seconds = self._loss = self._error = 0.0


def log_line(step: int, figures: Mapping[str, float]) -> str:
    def rates(prefix: str) -> str:
        return "  ".join(f"{figure(figures[prefix + name])} {unit}" for name, unit in _RATES.items())

    line = f"step {step:>6}  loss {figures['loss']:.4g}  PSNR {figures['psnr']:.2f} dB  "
    line += f"{figure(figures['iters_per_s'])} it/s  {rates('')}"
    line += f" per device; on all {figures['world_size']}: {rates('total_')}" * (figures["world_size"] > 1)
    losses = [
        f"{figures[name]} {name.replace('_', ' ')}"
        for name in ("skipped_steps", "dropped_rays")
        if figures[name]
    ]
    return line + f"  ({', '.join(losses)})" * bool(losses)


def figure(value: float) -> str:
    """At least three significant digits, so that a small rate never reads as 0."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
