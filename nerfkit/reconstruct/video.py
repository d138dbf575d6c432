"""The video of a reconstruction."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nerfkit.cameras.camera import Camera
from nerfkit.host.progress import progress_bar
from nerfkit.outputs.renderer import Renderer
from nerfkit.outputs.video import encoding

FRAMES = 192  # of a turntable, and at least of any path
FPS = 24
MAX_FRAMES = 30 * FPS  # a longer walk is sped up
_MAX_PIXELS = 1920 * 1080
# Bits in a second, at most. The page holds the video, so a long one gets fewer.
_BIT_RATE, _LONG_BIT_RATE = 2_500_000, 1_200_000


def framed_like(photo: Camera, camera: Camera) -> Camera:
    """Return a path's camera with the photo's size, up to full HD, and square pixels. It shows all that it did."""
    photo = photo.shrunk_to(_MAX_PIXELS)
    width = max(2, photo.width // 2 * 2)  # H.264 needs even sides
    height = max(2, photo.height // 2 * 2)
    focal = min(camera.fx * width / camera.width, camera.fy * height / camera.height)
    return replace(camera, fx=focal, fy=focal, cx=width / 2, cy=height / 2, width=width, height=height)


def render_video(path: Path, renderer: Renderer, cameras: Sequence[Camera]) -> None:
    bit_rate = max(_BIT_RATE * FRAMES // len(cameras), _LONG_BIT_RATE)
    with encoding(path, cameras[0].width, cameras[0].height, FPS, bit_rate) as add:
        for camera in progress_bar(cameras, "Rendering"):
            add(renderer.render(camera).rgb)
