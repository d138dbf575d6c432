"""Rendering a list of views into a folder, and scoring those that have a ground-truth image."""

import contextlib
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.paths import PATHS, suitable
from nerfkit.data.scene import Frame
from nerfkit.host.process_group import shared_map
from nerfkit.outputs.alignment import aligned_image
from nerfkit.outputs.layers import coloured_error, write_png
from nerfkit.outputs.scores import psnr, ssim
from nerfkit.rendering.images import Renderer

_ORBIT_FRAMES = 40


class View(NamedTuple):
    name: str
    psnr: float | None  # None without a ground-truth image
    ssim: float | None


class Rendered(NamedTuple):
    files: list[Path]
    views: list[View]

    @property
    def psnr(self) -> float | None:
        return mean_score([view.psnr for view in self.views])

    @property
    def ssim(self) -> float | None:
        return mean_score([view.ssim for view in self.views])

    def summary(self) -> str:
        views = f"{len(self.files)} view{'s' * (len(self.files) != 1)}"
        scored = sum(v.psnr is not None for v in self.views)
        if self.psnr is None:
            return f"{views}, with no ground-truth images to score against"
        ssim = "" if self.ssim is None else f", SSIM {self.ssim:.4f}"
        some = "" if scored == len(self.files) else f" on the {scored} that have ground truth"
        return f"{views}, PSNR {self.psnr:.2f} dB{ssim}{some}"


def render_frames(
    renderer: Renderer, frames: Sequence[Frame], folder: Path, sheets: Path | None = None, align: bool = False
) -> Rendered:
    """Write `folder/<name>.png` for each frame. The scores are of the pixels as written.

    Every rank must call it, and only the first gets the results. `sheets` gets the render, the truth and the error.
    `align` first moves each camera to fit its photo.
    """
    rendered, world = Rendered([], []), renderer.backend.world
    white = bool(renderer.model.background)

    def render(frame: Frame) -> list[np.ndarray]:
        if align and frame.read:
            return [aligned_image(renderer, frame.camera, frame.pixels(white)[..., :3])]
        return [renderer.image(frame.camera)]

    images = shared_map(world, render, frames)
    disable = None if world.is_main else True
    bar = tqdm(images, folder.name, len(frames), False, unit="view", delay=1, disable=disable)
    with contextlib.closing(images), bar:
        for (image,), frame in zip(bar, frames, strict=False):
            rendered.files.append(folder / f"{frame.name}.png")
            write_png(rendered.files[-1], image)
            if frame.read is None:
                rendered.views.append(View(frame.name, None, None))
                continue
            truth = frame.pixels(white)[..., :3]
            rendered.views.append(View(frame.name, psnr(image, truth), ssim(image, truth)))
            if sheets:
                sheet = np.hstack([image, truth, coloured_error(image, truth)])
                write_png(sheets / f"{frame.name}.png", sheet)
    return rendered


def orbit_frames(cameras: Sequence[Camera]) -> list[Frame]:
    path = PATHS[suitable(cameras)[0]](cameras, _ORBIT_FRAMES)
    return [Frame(f"{index:03d}", camera, None) for index, camera in enumerate(path)]


def mean_score(scores: Sequence[float | None]) -> float | None:
    known = [score for score in scores if score is not None]
    return statistics.fmean(known) if known else None
