"""Measuring a finished reconstruction: how well it fits each photo, and whether its video stays sharp."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from nerfkit.cameras.camera import Camera
from nerfkit.data.prepare.video import sharpness
from nerfkit.data.scene import Frame, spaced_indices, subsample
from nerfkit.host.progress import progress_bar
from nerfkit.host.threads import parallel_map
from nerfkit.outputs.renderer import Renderer
from nerfkit.outputs.scores import psnr
from nerfkit.reconstruct.video import FPS

_SIDE = 480  # the longer one, at which images are measured
_MAX_PHOTOS, _MAX_VIDEO_FRAMES = 100, 24


class PhotoFit(NamedTuple):
    name: str
    psnr: float  # of the render, once it has the photo's exposure
    photo_sharpness: float
    render_sharpness: float


class Review(NamedTuple):
    trained: list[PhotoFit]
    held_out: list[PhotoFit]
    video_sharpness: dict[float, float]  # by the second


def review(
    renderer: Renderer, trained: Sequence[Frame], held_out: Sequence[Frame], path: Sequence[Camera]
) -> Review:
    """`path` has the cameras of the video."""
    video = {
        index / FPS: sharpness(renderer.render(path[index].shrunk(_factor(path[index]))).rgb)
        for index in spaced_indices(len(path), _MAX_VIDEO_FRAMES)
    }
    return Review(_fits(renderer, subsample(trained, _MAX_PHOTOS)), _fits(renderer, held_out), video)


def _fits(renderer: Renderer, frames: Sequence[Frame]) -> list[PhotoFit]:
    small = [frame.shrunk(_factor(frame.camera)) for frame in frames]
    white = bool(renderer.model.background)
    photos = list(parallel_map(lambda frame: np.ascontiguousarray(frame.pixels(white)[..., :3]), small))
    fits = []
    for frame, photo in zip(progress_bar(small, "Comparing with the photos"), photos, strict=True):
        if (mask := frame.scored_pixels()) is None or mask.any():
            image = renderer.render(frame.camera).rgb
            score = psnr(_exposed_like(photo, image, mask), photo, mask)
            fits.append(PhotoFit(frame.name, score, sharpness(photo), sharpness(image)))
    return fits


def _exposed_like(photo: np.ndarray, image: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    """Scale each channel of an 8-bit image so that its mean is the photo's."""
    where = None if mask is None else mask.astype(np.uint8)
    gains = np.divide(cv2.mean(photo, where), np.maximum(cv2.mean(image, where), 1))
    return cv2.transform(image, np.diag(gains[:3]))


def _factor(camera: Camera) -> float:
    return max(camera.width, camera.height) / _SIDE
