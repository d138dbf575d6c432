"""Fitting a scene's Gaussians into the bytes that a page has for them: first by rounding, and then by pruning."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from nerfkit.cameras.camera import Camera
from nerfkit.data.scene import subsample
from nerfkit.outputs.renderer import Renderer
from nerfkit.outputs.scene_page.refitting import refitted, with_splats
from nerfkit.outputs.scores import psnr
from nerfkit.outputs.splat_files.from_run import chosen_splats
from nerfkit.outputs.splat_files.splats import Splats
from nerfkit.outputs.splat_files.spz import encode_spz
from nerfkit.runs.checkpoint import Checkpoint

log = logging.getLogger(__name__)


class Precision(NamedTuple):
    sh_step: int  # in 128ths
    rounds_geometry: bool
    least_share: float  # of the Gaussians, below which the next precision gives the better image


# A coarser step gives a better image than a lower degree of the same size. docs/web_page.md has the figures.
_PRECISIONS = (
    Precision(4, False, 1.0),
    Precision(4, True, 1.0),
    Precision(8, True, 0.85),
    Precision(12, True, 0.0),
)
_POSITION_STEP = 0.5  # pixels of the nearest photo, at most
_ROTATION_STEP = 32 / (511 * math.sqrt(2))  # 32 of SPZ's own steps, for a quaternion's smaller components
_EYES = 64  # cameras among which the nearest is found

_MAX_SPLATS = 2048**2  # a texture of this size is the largest that every device has
_SAMPLE, _RUN = (
    30_000,
    1000,
)  # Gaussians from which a size is forecast, in runs, since neighbours compress well
_MARGIN = 0.985
_CLOSE_ENOUGH = 38.0  # dB against the whole model, above which refitting would gain nothing visible
_CHECK_VIEWS = 5


def compressed_scene(
    checkpoint: Checkpoint, renderer: Renderer, from_run: np.ndarray, max_splats: int | None, max_bytes: int
) -> bytes:
    """Return an SPZ file of `max_splats` Gaussians, or without that the best that fits into `max_bytes`.

    It has those within the renderer's crop, after the [4, 4] similarity `from_run`.
    """
    cameras = checkpoint.training_cameras

    def encoded(splats: Splats, precision: Precision) -> bytes:
        splats = splats.transformed(from_run)
        if precision.rounds_geometry:
            splats = _rounded(splats, [camera.transformed(from_run) for camera in subsample(cameras, _EYES)])
        return encode_spz(splats, precision.sh_step)

    def pruned(count: int) -> Splats:
        if count >= len(whole):
            return whole
        kept = chosen_splats(checkpoint, renderer, renderer.crop, count)
        if _agreement(kept, renderer, cameras) < _CLOSE_ENOUGH:
            kept = refitted(kept, renderer, cameras)
        return kept

    whole = chosen_splats(checkpoint, renderer, renderer.crop, None)
    if max_splats:
        kept = pruned(min(max_splats, _MAX_SPLATS))
        log.info("The page has %s of the %s Gaussians.", f"{len(kept):,}", f"{len(whole):,}")
        return encoded(kept, _PRECISIONS[0])

    sample = whole.take(np.arange(len(whole)) // _RUN % math.ceil(len(whole) / _SAMPLE) == 0)
    for precision in _PRECISIONS:
        count = int(_MARGIN * max_bytes * len(sample) / len(encoded(sample, precision)))
        if count >= precision.least_share * len(whole):
            break
    kept = pruned(count)
    # The Gaussians that matter most take more bytes than the forecast. Those that go now are the faintest and smallest.
    while len(spz := encoded(kept, precision)) > max_bytes:
        kept = _strongest(kept, int(_MARGIN * len(kept) * max_bytes / len(spz)), cameras)
    if len(kept) < len(whole):
        words = (
            "The page has room for %s of the %s Gaussians. --max_splats %d keeps them all, in a larger file."
        )
        log.info(words, f"{len(kept):,}", f"{len(whole):,}", len(whole))
    return spz


def _strongest(splats: Splats, count: int, cameras: Sequence[Camera]) -> Splats:
    """Keep those that can cover most of a photo, whatever is in front of them."""
    areas = np.exp(np.sort(splats.log_scales, axis=1)[:, 1:].sum(axis=1))
    strengths = splats.opacities * areas / _pixel_sizes(splats, subsample(cameras, _EYES)) ** 2
    return splats.take(np.sort(np.argsort(-strengths)[:count]))


def _agreement(splats: Splats, renderer: Renderer, cameras: Sequence[Camera]) -> float:
    """Return the PSNR of these Gaussians' images against the renderer's own."""
    other = with_splats(renderer, splats)
    views = subsample(cameras, _CHECK_VIEWS)
    return float(np.mean([psnr(other.render(view).rgb, renderer.render(view).rgb) for view in views]))


def _rounded(splats: Splats, cameras: Sequence[Camera]) -> Splats:
    """Clear the low bits of positions and rotations, which no photo resolved and gzip cannot compress."""
    steps = 2 ** np.floor(np.log2(_POSITION_STEP * _pixel_sizes(splats, cameras)))[:, None]
    quaternions = splats.unit_quaternions
    is_largest = np.arange(4) == np.abs(quaternions).argmax(axis=1)[:, None]
    smaller = np.where(is_largest, 0, _ROTATION_STEP * np.rint(quaternions / _ROTATION_STEP))
    largest = np.sqrt(1 - np.square(smaller).sum(axis=1, keepdims=True))
    quaternions = np.where(is_largest, np.copysign(largest, quaternions), smaller)
    return replace(splats, means=steps * np.rint(splats.means / steps), quaternions=quaternions)


def _pixel_sizes(splats: Splats, cameras: Sequence[Camera]) -> np.ndarray:
    """Return the size of a pixel at each Gaussian, in the camera for which that is least."""
    means = torch.from_numpy(splats.means)
    sizes = torch.full((len(means),), math.inf)
    for camera in cameras:
        sizes = sizes.minimum((means - means.new_tensor(camera.position)).norm(dim=1) / camera.fy)
    return sizes.clamp(min=1e-12).numpy()
