"""The splat model's two losses on an image.

R  pixels, row by row
"""

import torch.nn.functional as F
from torch import Tensor

from nerfkit.rays.batch import ImageBatch

from .kernels.types import CHARBONNIER, SSIM_BLOCK, SSIM_C1, SSIM_C2


def charbonnier(colour: Tensor, batch: ImageBatch) -> Tensor:
    """Return the mean Charbonnier loss of [R, 3] colours: quadratic for small errors, and linear for large ones."""
    error = (colour - batch.colour) * batch.weight[:, None]
    return (error.square() + CHARBONNIER**2).sqrt().mean() - CHARBONNIER


def block_dssim(colour: Tensor, batch: ImageBatch) -> Tensor:
    """Return the mean of 1 - SSIM, over square windows that do not overlap.

    They cost far less than sliding windows, and fall elsewhere on a surface in each photo. Masked pixels count as black
    in both images.
    """
    height, width = batch.camera.height, batch.camera.width

    def planes(values: Tensor) -> Tensor:
        masked = (values.T * batch.weight).view(3, height, width)
        return F.pad(masked, (0, -width % SSIM_BLOCK, 0, -height % SSIM_BLOCK))

    def mean(values: Tensor) -> Tensor:
        return F.avg_pool2d(values, SSIM_BLOCK)

    x, y = planes(colour), planes(batch.colour)
    mean_x, mean_y = mean(x), mean(y)
    offsets, squares = (mean_x - mean_y).square(), mean_x.square() + mean_y.square()
    luminance = 1 - offsets / (squares + SSIM_C1)
    structure = 1 - (mean((x - y).square()) - offsets) / (mean(x * x + y * y) - squares + SSIM_C2)
    return (1 - luminance * structure).sum() * SSIM_BLOCK**2 / (3 * height * width)
