"""Rendering a list of views into a folder, and scoring those that have a true picture."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.paths import orbit
from nerfkit.data.scene import Frame
from nerfkit.outputs.media import write_png
from nerfkit.outputs.scores import psnr, ssim
from nerfkit.render.images import Renderer

_ORBIT_FRAMES = 40


class Rendered(NamedTuple):
    files: list[Path]
    scored: int  # views that have a true picture
    psnr: float | None  # the mean of those views' scores
    ssim: float | None

    def summary(self) -> str:
        views = f"{len(self.files)} view{'s' * (len(self.files) != 1)}"
        if self.psnr is None:
            return f"{views}, with no true pictures to score against"
        ssim = "" if self.ssim is None else f", SSIM {self.ssim:.4f}"
        some = "" if self.scored == len(self.files) else f" on the {self.scored} that have pictures"
        return f"{views}, PSNR {self.psnr:.2f} dB{ssim}{some}"


def render_frames(renderer: Renderer, frames: Sequence[Frame], folder: Path) -> Rendered:
    """Write `folder/<name>.png` for each frame. The scores are of the pixels as written."""
    files, psnrs, ssims = [], [], []
    with tqdm(frames, folder.name, leave=False, unit="view", delay=1) as bar:
        for frame in bar:
            image = renderer.image(frame.camera)
            files.append(folder / f"{frame.name}.png")
            write_png(files[-1], image)
            if frame.read:
                truth = frame.pixels(white=bool(renderer.model.background))[..., :3]
                psnrs.append(psnr(image, truth))
                ssims.append(ssim(image, truth))
    return Rendered(files, len(psnrs), _mean(psnrs), _mean(ssims))


def orbit_frames(cameras: Sequence[Camera]) -> list[Frame]:
    return [Frame(f"{index:03d}", camera, None) for index, camera in enumerate(orbit(cameras, _ORBIT_FRAMES))]


def _mean(scores: Sequence[float | None]) -> float | None:
    known = [score for score in scores if score is not None]
    return statistics.fmean(known) if known else None
