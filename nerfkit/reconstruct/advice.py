"""What would make the next capture better, from what was measured of this one."""

import math
from collections.abc import Iterator, Sequence

import cv2
import numpy as np
import torch

from nerfkit.cameras.box import Box
from nerfkit.cameras.camera import Camera
from nerfkit.cameras.turntable import azimuths_of, covered_arc
from nerfkit.data.prepare.photos import exif_exposure
from nerfkit.data.prepare.video import sharpness
from nerfkit.data.scene import Frame, Scene, subsample
from nerfkit.host.threads import parallel_map
from nerfkit.outputs.views import ViewScores
from nerfkit.runs.checkpoint import Checkpoint
from nerfkit.runs.crop import Crop
from nerfkit.watch.findings import INFO

_MIN_PHOTOS = 40
_MIN_PLACED = 0.9  # the fraction of the photos for which COLMAP should find a pose
_MIN_ELEVATION_RANGE = 20  # degrees
_MIN_FILL = 0.4  # of the frame's width or height
_MAX_EXPOSURE_RATIO = 1.3
_MAX_PSNR_DROP = 5  # dB, from the median view to the worst
_BLURRED = 0.5  # of the median sharpness of a photo's neighbours
_MAX_BLURRED = 0.1  # of the photos


def advice_on(
    checkpoint: Checkpoint, scene: Scene, crop: Crop | None, scores: Sequence[ViewScores], images: int | None
) -> list[str]:
    """Return a sentence or two for each weakness. `images` counts the photos given to COLMAP, if it ran."""
    placed = sum(frame.read is not None for frames in scene.splits.values() for frame in frames)
    lines = []
    # Only the causes are listed, since a finding's text may name files and the page is meant to be shared.
    if faults := [found.cause.replace("_", " ") for found in scene.findings if found.severity != INFO]:
        listed = ", ".join(dict.fromkeys(faults))
        lines.append(f"The scene has faults ({listed}), which `nerfkit check` explains.")
    if images and placed < _MIN_PLACED * images:
        lines.append(
            f"Only {placed} of {images} images could be placed. Move more slowly, so that each overlaps the last, "
            "and keep something with a pattern in view."
        )
    elif placed < _MIN_PHOTOS:
        lines.append(f"There are only {placed} images. 60 to 150 give a fuller model.")
    if crop:
        lines += _on_framing(checkpoint.training_cameras, crop.box)
    else:
        lines.append(
            "The cameras face no one subject. For a model of one thing, walk round it with it in the middle."
        )
    if scene.is_capture:
        lines += _on_blur(scene.splits["train"])
        lines += _on_exposure(checkpoint, scene.splits["train"])
    psnrs = {view.name: view.psnr for view in scores if view.psnr is not None}
    worst = min(psnrs, key=psnrs.__getitem__)
    median = np.median(list(psnrs.values()))
    if psnrs[worst] < median - _MAX_PSNR_DROP:
        lines.append(
            f"The view {worst} scores {median - psnrs[worst]:.0f} dB less than most. "
            "Take more photos from near there, and see that nothing moves."
        )
    return lines


def _on_framing(cameras: Sequence[Camera], box: Box) -> Iterator[str]:
    first, last = covered_arc(azimuths_of(cameras, box))
    if last - first < math.tau:
        yield (
            f"The cameras go only {math.degrees(last - first):.0f}° round the subject, so its far side is a guess. "
            "Stand it clear of walls, and walk all the way round."
        )
    offsets = box.to_local(np.array([camera.position for camera in cameras]))
    distances = np.linalg.norm(offsets, axis=1)
    low, high = np.degrees(np.quantile(np.arcsin(offsets[:, 1] / distances), [0.05, 0.95]))
    if high - low < _MIN_ELEVATION_RANGE:
        yield f"All the views are from {low:.0f}° to {high:.0f}° above the subject. Add a circle at another height."
    if (fill := np.median([_frame_share(camera, box) for camera in cameras])) < _MIN_FILL:
        yield f"The subject spans only {fill:.0%} of the frame. Move closer, and it gets more detail."


def _frame_share(camera: Camera, box: Box) -> float:
    """Return the larger fraction of the frame's width or height that the box would span in the middle of the view."""
    middle = camera.position + np.linalg.norm(box.centre - camera.position) * camera.forward
    halves = (camera.pose[:, :2] * box.size[:2] / 2).T  # to the right, and up
    columns, rows, depths = camera.project(torch.from_numpy(middle + np.vstack([halves, -halves])))
    if depths.min() <= 0:  # it reaches beyond all that the lens sees
        return 1.0
    return max(float(columns[0] - columns[2]) / camera.width, float(rows[3] - rows[1]) / camera.height)


def _on_exposure(checkpoint: Checkpoint, frames: Sequence[Frame]) -> Iterator[str]:
    """Yield advice if the exposure varies, by the photos' EXIF data or else by the gains that training found."""
    levels = [level for frame in frames if frame.source and (level := exif_exposure(frame.source))]
    if not levels and "exposure.gains" in checkpoint.training:
        levels = checkpoint.training["exposure.gains"].mean(dim=1).tolist()
    low, high = np.quantile(levels or [1.0], [0.05, 0.95])
    if high > _MAX_EXPOSURE_RATIO * low:
        yield f"The exposure varies {high / low:.1f} times between images. Lock it before you start."


def _on_blur(frames: Sequence[Frame]) -> Iterator[str]:
    def measure(frame: Frame) -> float:
        small = frame.shrunk(max(frame.camera.width, frame.camera.height) / 640)
        return sharpness(cv2.cvtColor(small.pixels(white=True), cv2.COLOR_RGBA2RGB))

    scores = np.array(list(parallel_map(measure, subsample(frames, 100))))
    # Sharpness depends on what is in view, so each photo is compared with a window of 7 around it.
    around = np.lib.stride_tricks.sliding_window_view(np.pad(scores, 3, "edge"), 7)
    if (share := np.mean(scores < _BLURRED * np.median(around, axis=1))) > _MAX_BLURRED:
        yield f"{share:.0%} of the images are much less sharp than their neighbours. Move more slowly, or add light."
