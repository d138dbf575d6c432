"""The video of a reconstruction."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from nerfkit.cameras.camera import Camera
from nerfkit.host.progress import progress_bar
from nerfkit.outputs.renderer import Renderer
from nerfkit.outputs.video import encoding

FRAMES = 192  # of a turntable, and at least of any path
FPS = 24
_MAX_LOOPS = 3  # the longest video, in turntables
_MAX_PIXELS = 1920 * 1080
_MAX_BYTES = 2.5e6  # since the page holds it


def frames_for(cameras: Sequence[Camera]) -> int:
    """Return the count of frames at which a path turns about as fast as a turntable, so that a walk is no blur."""
    axes = np.array([camera.forward for camera in cameras])
    turn = np.arccos((axes[:-1] * axes[1:]).sum(axis=1).clip(-1, 1)).sum()
    return FRAMES * min(max(round(turn / math.tau), 1), _MAX_LOOPS)


def framed_like(photo: Camera, camera: Camera) -> Camera:
    """Return a path's camera with the photo's size, up to full HD, and square pixels. It shows all that it did."""
    photo = photo.shrunk(math.sqrt(photo.pixels / _MAX_PIXELS))
    width = max(2, photo.width // 2 * 2)  # H.264 needs even sides
    height = max(2, photo.height // 2 * 2)
    focal = min(camera.fx * width / camera.width, camera.fy * height / camera.height)
    return replace(camera, fx=focal, fy=focal, cx=width / 2, cy=height / 2, width=width, height=height)


def render_video(path: Path, renderer: Renderer, cameras: Sequence[Camera]) -> None:
    bit_rate = round(8 * _MAX_BYTES * FPS / max(len(cameras), FPS))
    with encoding(path, cameras[0].width, cameras[0].height, FPS, bit_rate) as add:
        for camera in progress_bar(cameras, "Rendering"):
            add(renderer.render(camera).rgb)
