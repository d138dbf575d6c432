"""The figures of a log line."""

from collections.abc import Mapping

from nerfkit.kernels import Work
from nerfkit.outputs.scores import decibels
from nerfkit.train.step import Errors


class Meter:
    """Sums over the steps since the last line. Time and work between steps, such as renders, are left out."""

    def __init__(self) -> None:
        self._reset()

    def add(self, errors: Errors, seconds: float, work: Work) -> None:
        self.steps += 1
        self._seconds += seconds
        self._loss += errors.loss
        self._error += errors.final
        self._rays += work.rays
        self._samples += work.samples
        self._flops += work.flops

    def take(self) -> dict[str, float]:
        """The means and rates, after which the sums start again."""
        figures = {
            "loss": self._loss / self.steps,
            "psnr": decibels(self._error / self.steps),
            "iters_per_s": self.steps / self._seconds,
            "rays_per_s": self._rays / self._seconds,
            "samples_per_s": self._samples / self._seconds,
            "tflops": self._flops / self._seconds / 1e12,
        }
        self._reset()
        return figures

    def _reset(self) -> None:
        self.steps = self._rays = self._samples = self._flops = 0
        self._seconds = self._loss = self._error = 0.0


def log_line(step: int, figures: Mapping[str, float]) -> str:
    return (
        f"step {step:>6}  loss {figures['loss']:.4g}  PSNR {figures['psnr']:.2f} dB  "
        f"{figure(figures['iters_per_s'])} it/s  {figure(figures['rays_per_s'])} rays/s  "
        f"{figure(figures['samples_per_s'])} samples/s  {figure(figures['tflops'])} TFLOP/s"
    )


def figure(value: float) -> str:
    """At least three significant digits, so that a small rate never reads as 0."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
