"""Counting the work of a step, and dividing it into parts."""

import itertools
from dataclasses import dataclass


@dataclass
class Work:
    """Running totals of what the kernels really evaluated."""

    samples: int = 0
    flops: int = 0
    rays: int = 0  # trained on
    dropped: int = 0  # rays left out of the loss, because their samples did not fit a step's buffers
    gpu_s: float = 0.0  # this rank's time on the GPU, which the host's clock cannot measure

    def forward(self, samples: int, flops_each: int) -> None:
        self.samples += samples
        self.flops += samples * flops_each

    def backward(self, samples: int, flops_each: int) -> None:
        self.flops += 2 * samples * flops_each


def split_evenly(rays: range, parts: int) -> list[range]:
    """Split `rays` into this many nearly equal parts, none of them empty."""
    ends = [rays.start + len(rays) * part // max(1, parts) for part in range(parts + 1)]
    return [range(start, stop) for start, stop in itertools.pairwise(ends) if stop > start]
