"""Rendering a list of views into a folder, and scoring those that have a ground-truth image."""

import contextlib
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.paths import PATHS, suitable
from nerfkit.data.scene import Frame
from nerfkit.host.process_group import shared_map
from nerfkit.host.progress import progress_bar
from nerfkit.outputs.alignment import aligned_image
from nerfkit.outputs.layers import coloured_error, write_png
from nerfkit.outputs.renderer import Renderer
from nerfkit.outputs.scores import psnr, ssim

_ORBIT_FRAMES = 40


class View(NamedTuple):
    name: str
    psnr: float | None  # None without a ground-truth image, or if all of it is masked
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
            return [
                aligned_image(renderer, frame.camera, frame.pixels(white)[..., :3], frame.scored_pixels())
            ]
        return [renderer.render(frame.camera).rgb]

    images = shared_map(world, render, frames)
    with contextlib.closing(images), progress_bar(images, "Rendering", len(frames)) as bar:
        for (image,), frame in zip(bar, frames, strict=False):
            rendered.files.append(folder / f"{frame.name}.png")
            write_png(rendered.files[-1], image)
            mask = frame.scored_pixels()
            if frame.read is None or (mask is not None and not mask.any()):
                rendered.views.append(View(frame.name, None, None))
                continue
            truth = frame.pixels(white)[..., :3]
            rendered.views.append(View(frame.name, psnr(image, truth, mask), ssim(image, truth, mask)))
            if sheets:
                sheet = np.hstack([image, truth, coloured_error(image, truth)])
                sheet = dimmed(sheet, mask)
                write_png(sheets / f"{frame.name}.png", sheet)
    return rendered


def random_pixels(frame: Frame, most: int) -> Tensor:
    """Return the sorted indices of at most this many of the pixels that are scored."""
    usable = np.flatnonzero(frame.usable_pixels())
    return torch.from_numpy(
        np.sort(np.random.default_rng(0).choice(usable, min(most, len(usable)), replace=False))
    )


def rendered_pixels(renderer: Renderer, camera: Camera, indices: Tensor) -> np.ndarray:
    """Return some pixels of a view as [len(indices), 3] uint8, which a slow model renders sooner than all of it."""
    mask = torch.zeros(camera.pixels, dtype=torch.bool).index_fill_(0, indices, True)
    return renderer.render(camera, mask=mask.view(camera.height, camera.width)).rgb.reshape(-1, 3)[
        indices.numpy()
    ]


def dimmed(images: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    """Darken the masked pixels of an image, or of several side by side, to show that they do not count."""
    if mask is None:
        return images
    return np.where(np.tile(mask, images.shape[1] // mask.shape[1])[..., None], images, images // 4)


def orbit_frames(cameras: Sequence[Camera]) -> list[Frame]:
    path = PATHS[suitable(cameras)[0]](cameras, _ORBIT_FRAMES)
    return [Frame(f"{index:03d}", camera, None) for index, camera in enumerate(path)]


def mean_score(scores: Sequence[float | None]) -> float | None:
    known = [score for score in scores if score is not None]
    return statistics.fmean(known) if known else None
