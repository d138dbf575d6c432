"""Drawing Gaussians that another program trained with Mip-Splatting's 2D filter (Yu et al. 2024)."""

import torch

from nerfkit.cameras.camera import Camera

from .kernels import types as t
from .kernels.reference import rotation_matrices
from .kernels.types import GaussianRows


@torch.no_grad()
def compensated(gaussians: GaussianRows, camera: Camera) -> GaussianRows:
    """Return the Gaussians for one view, each as much fainter as the rasteriser's blur makes its footprint larger.

    The footprint is that through a pinhole.
    """
    rows = gaussians.rows.clone()
    rotation = rows.new_tensor(camera.pose[:, :3])
    points = (rows[:, t.MEAN : t.LOG_SCALE] - rows.new_tensor(camera.position)) @ rotation
    depths = points[:, 2:].abs().clamp(min=1e-12)
    scales = rows[:, t.LOG_SCALE : t.QUATERNION].exp()
    axes = rotation_matrices(rows[:, t.QUATERNION : t.LOGIT])
    spreads = []
    for axis, focal in enumerate((camera.fx, camera.fy)):
        jacobian = focal / depths * (rotation[:, axis] + points[:, axis, None] / depths * rotation[:, 2])
        spreads.append((jacobian[..., None] * axes).sum(dim=1) * scales)
    across, down = spreads
    determinant = torch.linalg.cross(across, down).square().sum(dim=1)
    blurred = determinant + t.BLUR * (across.square() + down.square()).sum(dim=1) + t.BLUR**2
    factors = (determinant / blurred).sqrt().nan_to_num(1)
    rows[:, t.LOGIT] = (factors * rows[:, t.LOGIT].sigmoid()).logit(eps=1e-6)
    return gaussians._replace(rows=rows)
