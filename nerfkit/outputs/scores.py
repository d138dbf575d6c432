"""PSNR and SSIM of 8-bit images, by the protocol of the NeRF papers.

A `mask` is [height, width] bool, and only its True pixels are scored.
"""

import math

import cv2
import numpy as np

_WINDOW = 11
_SIGMA = 1.5
_K1, _K2 = 0.01, 0.03


def mse_to_psnr(mean_squared_error: float) -> float:
    # Identical images score 100 dB, because JSON has no infinity.
    return -10 * math.log10(max(mean_squared_error, 1e-10))


def psnr(render: np.ndarray, photo: np.ndarray, mask: np.ndarray | None = None) -> float:
    if mask is not None:
        render, photo = render[mask], photo[mask]
    return mse_to_psnr(float(np.mean((render / 255 - photo / 255) ** 2)))


def colour_corrected(render: np.ndarray, photo: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
    """Apply the affine colour map that best fits the render to the photo, by least squares."""
    colours = np.column_stack([render.reshape(-1, 3), np.full(render.size // 3, 255.0)])
    counted = colours if mask is None else colours * mask.reshape(-1, 1)
    matrix = np.linalg.lstsq(counted.T @ colours, counted.T @ photo.reshape(-1, 3), rcond=None)[0]
    return (colours @ matrix).clip(0, 255).round().astype(np.uint8).reshape(render.shape)


def ssim(render: np.ndarray, photo: np.ndarray, mask: np.ndarray | None = None) -> float | None:
    """Return the mean SSIM over channels and whole 11 x 11 Gaussian windows, or None if no window fits."""
    if min(render.shape[:2]) < _WINDOW:
        return None
    inner = (slice(_WINDOW // 2, -(_WINDOW // 2)),) * 2

    def mean(image: np.ndarray) -> np.ndarray:
        return cv2.GaussianBlur(image, (_WINDOW, _WINDOW), _SIGMA)[inner]

    x, y = render / 255, photo / 255
    mean_x, mean_y = mean(x), mean(y)
    squares = mean_x**2 + mean_y**2
    luminance = (2 * mean_x * mean_y + _K1**2) / (squares + _K1**2)
    structure = (2 * (mean(x * y) - mean_x * mean_y) + _K2**2) / (mean(x * x + y * y) - squares + _K2**2)
    if mask is None:
        return float(np.mean(luminance * structure))
    unmasked = cv2.erode(mask.astype(np.uint8), np.ones((_WINDOW, _WINDOW), np.uint8))[inner] > 0
    return float(np.mean((luminance * structure)[unmasked])) if unmasked.any() else None
