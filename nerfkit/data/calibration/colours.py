"""Detecting a file's camera axes by photo-consistency, for images too small or too plain to match.

The poses give a first guess, and the images can overrule it: under the right convention a pixel
has, at some depth along its ray, the same colour in the neighbouring views.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.poses import from_axes
from nerfkit.cameras.rays import camera_rays
from nerfkit.cameras.rig import crossing, subject
from nerfkit.data.scene import Frame, spaced_indices
from nerfkit.host.threads import parallel_map

CANDIDATES = ("RUB", "LUF", "RDF", "LDB")  # the right-handed conventions that look along z

_VIEWS, _NEIGHBOURS = 8, 4  # views that are tested, and the views that each is compared with
_PIXELS, _DEPTHS = 160, 96  # samples in a view, and along each of their rays
_WIDTH = 96  # to which the photos are shrunk
# The stated focal length may be wrong too, and must not decide the axes.
_ZOOMS = (0.72, 0.85, 1.0, 1.18, 1.39)
_CLEARLY_BETTER = 0.85  # as a ratio of errors
_MIN_CONTRAST = 0.05


def detect_axes(frames: Sequence[Frame]) -> tuple[str, str]:
    """Return the convention of the frames' unconverted poses, and the reason for believing it."""
    guess, reason = _guess([frame.camera for frame in frames])
    if len(frames) <= _NEIGHBOURS:
        return guess, reason
    centre = np.mean([frame.camera.position for frame in frames], axis=0)  # so that float32 is precise enough
    errors = _colour_errors([replace(frame, camera=frame.camera.moved(-centre)) for frame in frames])
    best, second = sorted(errors, key=errors.__getitem__)[:2]
    if errors[best] < _CLEARLY_BETTER * errors[second if best == guess else guess]:
        return best, "the images agree best that way"
    return guess, reason


def _guess(cameras: Sequence[Camera]) -> tuple[str, str]:
    if subject(cameras) is not None:
        return "RUB", "the cameras then face a common subject"
    if subject([_converted(camera, "LUF") for camera in cameras]) is None:
        return "RUB", "the format's usual axes, and nothing speaks against them"
    # LUF and RDF differ by a half turn of the image. The world's up is nearly always +y or +z.
    mean_y = np.mean([camera.pose[:, 1] for camera in cameras], axis=0)
    upright = mean_y[np.abs(mean_y).argmax()] > 0
    return "LUF" if upright else "RDF", "the cameras then face a common subject and stand upright"


def _converted(camera: Camera, axes: str) -> Camera:
    return replace(camera, pose=from_axes(camera.pose, axes))


def _colour_errors(frames: Sequence[Frame]) -> dict[str, float]:
    cameras = [frame.camera for frame in frames]
    positions = np.array([camera.position for camera in cameras])
    forward = np.array([camera.forward for camera in cameras])
    found = crossing(cameras)
    to_crossing = float(np.median(np.abs(found.depths))) if found else 0
    distance = max(to_crossing, float(positions.std(axis=0).max()), 1e-9)
    depths = distance * torch.logspace(-0.4, 0.5, _DEPTHS).expand(_PIXELS, -1)

    groups = []
    for view in spaced_indices(len(frames), _VIEWS):
        apart = np.linalg.norm(positions - positions[view], axis=1) / distance
        apart += np.linalg.norm(forward - forward[view], axis=1)
        # The very nearest views look alike under any convention, so take those about 20 degrees off.
        order = [index for index in np.argsort(np.abs(apart - 0.7)).tolist() if index != view]
        groups.append([view, *order[:_NEIGHBOURS]])
    used = sorted({index for group in groups for index in group})
    small = {index: frames[index].shrunk(frames[index].camera.width / _WIDTH) for index in used}
    images = dict(zip(used, parallel_map(_as_tensor, small.values()), strict=True))
    if max(float(image.std(dim=(1, 2)).max()) for image in images.values()) < _MIN_CONTRAST:
        return dict.fromkeys(CANDIDATES, 1.0)  # they would differ only in how far the views overlap
    pixels = {group[0]: _distinctive_pixels(images[group[0]]) for group in groups}

    def error(axes: str, zoom: float) -> float:
        views = {index: _converted(frame.camera, axes).zoomed(zoom) for index, frame in small.items()}
        total = 0.0
        for view, *others in groups:
            points = camera_rays(views[view], pixels[view]).at(depths)  # [pixels, depths, 3]
            colour = images[view].flatten(1)[:, pixels[view], None]  # [4, pixels, 1]
            errors = sum(_photometric_error(points, colour, views[other], images[other]) for other in others)
            total += float(torch.as_tensor(errors).amin(dim=1).mean())
        return total

    return {axes: min(error(axes, zoom) for zoom in _ZOOMS) for axes in CANDIDATES}


def _as_tensor(frame: Frame) -> Tensor:
    return torch.from_numpy(frame.pixels(white=True).transpose(2, 0, 1) / np.float32(255))


def _distinctive_pixels(image: Tensor) -> Tensor:
    """Sample pixels by their distance from the image's median colour, which would match anywhere."""
    flat = image.flatten(1)
    weights = (flat - flat.median(dim=1, keepdim=True).values).abs().sum(dim=0) + 1e-6
    return torch.multinomial(weights, _PIXELS, replacement=True, generator=torch.Generator().manual_seed(0))


def _photometric_error(points: Tensor, colour: Tensor, camera: Camera, image: Tensor) -> Tensor:
    projection = camera.project(points.flatten(0, 1))
    grid = torch.stack([projection.columns / camera.width, projection.rows / camera.height], dim=1)
    grid = 2 * grid.view(*points.shape[:2], 2) - 1
    visible = camera.in_frame(projection).view(points.shape[:2])
    seen = F.grid_sample(image[None], grid.nan_to_num()[None], padding_mode="border", align_corners=False)[0]
    # Capped, so that a view in which the point is hidden counts no more than one that misses it.
    return torch.where(visible, (seen - colour).abs().sum(dim=0).clamp(max=0.5), 0.5)
