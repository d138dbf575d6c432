"""What a check is given, and how it compares a kernel with its twin. The twins always run on the CPU."""

from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

CHECKING = "the check of"
"""The words with which the self-test announces each check."""
_ROUNDING = {torch.float32: 2e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}


class Disagreement(Exception):
    pass


class SelfTestConfig(NamedTuple):
    """Which kernels are tested, and all that they are compiled for."""

    checks: str  # the module whose CHECKS are run. It is named, since importing it needs Triton.
    replaceable: tuple[str, ...]  # the checks of kernels whose twins can run among the other Triton kernels
    precision: str = "fp32"
    sizes: tuple[int, ...] = ()  # such as the counts of samples on a ray
    replaced: tuple[str, ...] = ()  # the checks to leave out, since their kernels' twins will run


class CheckSetup(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    seed: int
    sizes: tuple[int, ...] = ()  # these two are as in SelfTestConfig
    replaced: tuple[str, ...] = ()

    @property
    def rounding(self) -> float:
        """Return the relative error of a few products in `dtype`."""
        return _ROUNDING[self.dtype]

    def to_device(self, value: Any) -> Any:
        """Return a copy on the device of a tensor, or of a tuple's tensors."""
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(map(self.to_device, value))
        return value.detach().to(self.device, copy=True).contiguous() if isinstance(value, Tensor) else value


def agree(name: str, ours: Tensor, theirs: Tensor, tolerance: float = 1e-4, outliers: float = 0.0) -> None:
    """Raise Disagreement unless the norm of the difference is within `tolerance` of the twin's.

    The worst `outliers` share of the rows is ignored, for where a rounding error can flip a decision.
    """
    ours, theirs = (each.detach().cpu().double() for each in (ours, theirs))
    if ours.shape != theirs.shape or not ours.isfinite().all():
        raise Disagreement(f"{name} has the shape {tuple(ours.shape)}, or is not finite")
    misses = (ours - theirs).reshape(len(ours), -1).square().sum(dim=1).sort().values
    error = float(misses[: len(misses) - int(outliers * len(misses))].sum().sqrt() / theirs.norm())
    if not error <= tolerance:  # a twin that is all zeros proves nothing, and fails too
        raise Disagreement(f"{name} is off by {error:.2g} of its size, and {tolerance:.2g} is allowed")


def fail(problem: str) -> NoReturn:
    """Fail a check whose CUDA graph could not be captured."""
    raise RuntimeError(problem)
