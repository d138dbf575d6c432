"""The setting of a check, its inputs, and its comparisons. The twins always run on the CPU."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.lens import Lens
from nerfkit.cameras.poses import look_at
from nerfkit.cameras.rays import Rays, camera_table

_ROUNDING = {torch.float32: 2e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}


class Disagreement(Exception):
    pass


class CheckSetup(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    seed: int
    samples: int = 24  # the classic model's N_samples
    added: int = 9  # and its N_importance
    replaced: tuple[str, ...] = ()  # as in SelfTestConfig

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

    The worst `outliers` share of the rows is passed over, where a rounding error can tip a decision.
    """
    ours, theirs = (each.detach().cpu().double() for each in (ours, theirs))
    if ours.shape != theirs.shape or not ours.isfinite().all():
        raise Disagreement(f"{name} has the shape {tuple(ours.shape)}, or is not finite")
    misses = (ours - theirs).reshape(len(ours), -1).square().sum(dim=1).sort().values
    error = float(misses[: len(misses) - int(outliers * len(misses))].sum().sqrt() / theirs.norm())
    if not error <= tolerance:  # a twin that is all zeros proves nothing, and fails too
        raise Disagreement(f"{name} is off by {error:.2g} of its size, and {tolerance:.2g} is allowed")


def awkward_rays(count: int) -> Rays:
    """Return rays at the origin from 3 away, but for one from inside, one that faces away, and one along an axis."""
    origins = F.normalize(torch.randn(count, 3), dim=1) * 3
    directions = (torch.randn(count, 3) * 0.9 - origins) * 0.3
    origins[0], directions[1] = torch.tensor([0.01, 0.02, 0.03]), -directions[1]
    origins[2], directions[2] = torch.tensor([0.31, 0.22, 3.0]), torch.tensor([0.0, 0, -1])
    return Rays(origins, directions)


def ragged_cells() -> Tensor:
    """Return a random [12, 10, 14] occupancy grid, with a tunnel through it."""
    cells = F.pad(torch.rand(10, 8, 12) < 0.5, (1,) * 6)
    cells[4:8, :, 5:9] = False
    return cells


def random_images() -> tuple[Tensor, Tensor, Tensor]:
    """Return the pixels, starts and cameras of three images of different sizes: a pinhole, a lens and a fisheye."""
    lenses, cameras = (Lens(), Lens(-0.2, 0.05, 0.01, 0.002, 0.01, -0.02), Lens(0.1, fisheye=1.0)), []
    for index, lens in enumerate(lenses):
        position = 3 * np.array([math.cos(2 * index), math.sin(2 * index), 0.3])
        pose = look_at(position, np.zeros(3), np.array([0.0, 0, 1]))
        cameras.append(Camera(pose, 15, 16, 6.2, 4.9, 13 - index, 9 + index, lens))
    ends = np.cumsum([0, *(camera.pixels for camera in cameras)])
    rgba = torch.randint(256, (int(ends[-1]), 4), dtype=torch.uint8)
    return rgba, torch.from_numpy(ends[:-1]), camera_table(cameras).float()
