"""Making packed rows of Gaussians, and viewing them as named tensors."""

import torch
from torch import Tensor

from nerfkit.compute.buffers import huge_zeros

from . import types as t
from .types import GaussianRows

INVISIBLE = -80.0  # a logit


def zero_rows(count: int, columns: int, device: torch.device) -> Tensor:
    """Return rows for `count` Gaussians, and for the padding."""
    shape = max(1, -(-count // t.GROUP)) * t.GROUP, columns
    return huge_zeros(*shape) if device.type == "cpu" else torch.zeros(shape, device=device)


def zeros_like(gaussians: GaussianRows) -> GaussianRows:
    return GaussianRows._make(zero_rows(len(part), part.shape[1], part.device) for part in gaussians)


def blank(count: int, device: torch.device) -> GaussianRows:
    """Return room for `count` Gaussians."""
    return with_padding(
        GaussianRows(zero_rows(count, t.ROW, device), zero_rows(count, t.REST, device)), count
    )


def with_padding(gaussians: GaussianRows, count: int) -> GaussianRows:
    """Make the rows from `count` on invisible."""
    gaussians.rows[count:, t.QUATERNION] = 1
    gaussians.rows[count:, t.LOGIT] = INVISIBLE
    return gaussians


def taken(rows: Tensor, indices: Tensor) -> Tensor:
    """Return `rows[indices]`, padded with zeros."""
    result = zero_rows(len(indices), rows.shape[1], rows.device)
    torch.index_select(rows, 0, indices, out=result[: len(indices)])
    return result


def parameter_views(gaussians: GaussianRows, count: int, harmonics: int) -> dict[str, Tensor]:
    """Return the first `count` Gaussians' parameters, under their names in a checkpoint."""
    rows = gaussians.rows[:count]
    return {
        "means": rows[:, t.MEAN : t.LOG_SCALE],
        "log_scales": rows[:, t.LOG_SCALE : t.QUATERNION],
        "quaternions": rows[:, t.QUATERNION : t.LOGIT],
        "opacity_logits": rows[:, t.LOGIT],
        "sh_dc": rows[:, t.DC : t.PARAMETERS],
        "sh_rest": gaussians.rest[:count].view(count, t.REST // 3, 3)[:, :harmonics],
    }
