"""The published Easyship figures: jrender on a TITAN RTX, with CUDA 11.6 and driver 510.47."""

import re
from dataclasses import dataclass

from nerfkit.watch.diagnosis.readings import SATURATED_PERCENT
from nerfkit.watch.findings import rate

ITERS_PER_S = 7.4
TFLOPS = 6.9
TRAINING_GB, TESTING_GB = 6.3, 4.2

_SHORTFALL = 0.8  # a run below this share of either speed is reported
# Whole desktop and server GPUs whose arithmetic and memory are both about a TITAN RTX's, or better.
_TITAN_RTX_CLASS = re.compile(
    r"\b(TITAN RTX|RTX [345]0[89]0|RTX [45]070 Ti|Quadro RTX [68]000|RTX A[56]\d00|RTX [56]\d{3} Ada|RTX PRO [56]000"
    r"|A40|L40S?|A[18]00|G?H[128]00|G?B[23]00)(?!\d)",
    re.IGNORECASE,
)
_CUT_DOWN = re.compile(r"laptop|mobile|MIG|GRID|-\d+[ABCQ]\b", re.IGNORECASE)


def matches_titan_rtx(name: str | None) -> bool:
    return bool(name and _TITAN_RTX_CLASS.search(name) and not _CUT_DOWN.search(name))


@dataclass(frozen=True)
class Comparison:
    """A run's figures, to set against the published ones."""

    iters_per_s: float
    tflops: float
    training_gb: float | None = None  # torch's peak reserved memory
    testing_gb: float | None = None

    @property
    def iters_ratio(self) -> float:
        return self.iters_per_s / ITERS_PER_S

    @property
    def work_ratio(self) -> float:
        return self.tflops / TFLOPS

    def falls_short(self, utilization_percent: float | None) -> bool:
        """Compare TFLOP/s as well as it/s: our steps do less work, so a throttled GPU may still beat 7.4 it/s.

        Such light steps can also leave a healthy GPU waiting for the host, so work counts only on a busy one.
        """
        saturated = utilization_percent is None or utilization_percent >= SATURATED_PERCENT
        return self.iters_ratio < _SHORTFALL or (saturated and self.work_ratio < _SHORTFALL)

    def __str__(self) -> str:
        text = (
            f"Against jrender on a TITAN RTX: {rate(self.iters_per_s)} it/s is {self.iters_ratio:.2g}x its "
            f"{ITERS_PER_S}, and {rate(self.tflops)} TFLOP/s is {self.work_ratio:.2g}x its {TFLOPS}."
        )
        if self.training_gb is not None:
            text += f" Training takes {self.training_gb:.1f} GB against its {TRAINING_GB}."
        if self.testing_gb is not None:
            text += f" Testing takes {self.testing_gb:.1f} GB against its {TESTING_GB}."
        return text


def not_comparable(differences: tuple[str, ...]) -> str:
    keys = ", ".join(differences)
    return f"The Easyship speeds do not apply, since these change the cost of a step: {keys}."
