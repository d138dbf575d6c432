"""Finding the ground, and where to stand, among Gaussians that come without cameras."""

import math

import numpy as np

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.poses import from_quaternion, look_at, unit
from nerfkit.data.scene import spaced_indices
from nerfkit.outputs.splat_files.splats import Splats

_SAMPLE = 20_000  # Gaussians

# Lengths are in radii, which are the Gaussians' median distance from their middle.
_REACH, _THICKNESS = 3.0, 0.1  # beyond which a Gaussian is far, and of the ground
_MAX_TILT = math.radians(45)
_NORMALS = 1000  # that are tried
_MIN_ON_GROUND, _MAX_BELOW = 0.05, 0.2  # shares: of all the Gaussians, and of those above
_MIN_WIDTH = 0.3  # its standard deviation across its narrower side. The subject's own top has less.

_WIDTH, _HEIGHT, _FOV = 800, 600, 60.0
_ELEVATION = math.radians(20)
_AZIMUTHS = 24
_DISTANCES = 0.8 ** np.arange(8)  # shares of that from which the subject fits in the frame
_MAX_BACKDROP = 0.5  # the share of the sky that far Gaussians may cover round an object that stands alone
_FOREGROUND = 0.5  # of the way to the subject
_CLEAR = 0.1  # the share of a view that the foreground may cover


def ground_normal(splats: Splats, axis: np.ndarray) -> np.ndarray | None:
    """Return the up direction if there is a ground: a wide plane across ±`axis`, with little on one side of it."""
    splats = _sample(splats)
    offsets = splats.means - np.median(splats.means, axis=0)
    distances = np.linalg.norm(offsets, axis=1)
    offsets = offsets / (np.median(distances) or 1)
    is_near = np.linalg.norm(offsets, axis=1) < _REACH
    splats, offsets = splats.take(is_near), offsets[is_near]
    thinnest = splats.log_scales.argmin(axis=1)
    normals = from_quaternion(splats.quaternions)[np.arange(len(splats)), :, thinnest]

    def fullest_slab(normal: np.ndarray) -> tuple[int, float]:
        """Return the most Gaussians that lie flat at one height, and that height."""
        heights = offsets[np.abs(normals @ normal) > 0.8] @ normal
        counts, edges = np.histogram(heights, round(4 * _REACH / _THICKNESS), (-_REACH, _REACH))
        pairs = counts[1:] + counts[:-1]
        return pairs.max(), edges[pairs.argmax() + 1]

    normal = max(_directions_near(axis), key=lambda each: fullest_slab(each)[0])
    count, height = fullest_slab(normal)
    heights = offsets @ normal - height
    below, above = sorted([heights < -_THICKNESS, heights > _THICKNESS], key=np.sum)
    if count < _MIN_ON_GROUND * len(heights) or below.sum() >= _MAX_BELOW * above.sum():
        return None
    width = math.sqrt(max(0.0, np.linalg.eigvalsh(np.cov(offsets[~above & ~below].T))[1]))
    if width < _MIN_WIDTH:
        return None
    return normal * np.sign(heights[above][0])


def _directions_near(axis: np.ndarray) -> np.ndarray:
    """Return [_NORMALS, 3] directions on a Fibonacci spiral, from `axis` out to `_MAX_TILT`."""
    tilts = _MAX_TILT * np.sqrt(np.arange(_NORMALS) / _NORMALS)
    return _directions(axis, np.arange(_NORMALS) * math.pi * (3 - math.sqrt(5)), math.pi / 2 - tilts)


def _directions(up: np.ndarray, azimuths: np.ndarray, elevations: np.ndarray) -> np.ndarray:
    """Azimuth 0 is a file's front, which is -Z, or -Y if Z is up."""
    right = unit(np.cross(up, (0, -1, 0) if abs(up[2]) > 0.9 else (0, 0, -1)))
    level = np.outer(np.cos(azimuths), np.cross(right, up)) + np.outer(np.sin(azimuths), right)
    return level * np.cos(elevations)[:, None] + np.outer(np.sin(elevations), up)


def cameras_round(splats: Splats, up: np.ndarray) -> tuple[list[Camera], float]:
    """Return a circle of cameras that starts with a clear view, and their distance from the subject.

    They stand back until the subject fits in the frame, unless its surroundings would then be in the way.
    """
    sample = _sample(splats)
    scales = np.exp(sample.log_scales.astype(float))
    # The area that a Gaussian hides from a typical direction, with those that it stands for in the sample
    areas = math.pi * sample.opacities * np.linalg.norm(scales * np.roll(scales, 1, axis=1), axis=1)
    areas *= len(splats) / len(sample)
    centre, radius = _subject(sample.means.astype(float), areas)
    radius = max(radius, 3 * float(np.median(scales.max(axis=1))))
    offsets = sample.means - centre
    tangent = math.tan(math.radians(_FOV) / 2) * _HEIGHT / _WIDTH

    def hidden(direction: np.ndarray, distance: float) -> float:
        """Return the share of the view's middle that the foreground covers, with overlaps counted again."""
        depths = distance - offsets @ direction
        in_view = np.square(offsets).sum(axis=1) - np.square(distance - depths) < np.square(tangent * depths)
        is_before = in_view & (depths > 0) & (depths < _FOREGROUND * distance)
        return float((areas[is_before] / (math.pi * np.square(tangent * depths[is_before]))).sum())

    directions = _directions(up, np.arange(_AZIMUTHS) * math.tau / _AZIMUTHS, np.full(_AZIMUTHS, _ELEVATION))
    distances = radius / math.sin(math.atan(tangent)) * _DISTANCES
    covered = np.array([[hidden(direction, distance) for direction in directions] for distance in distances])
    covered = covered.clip(_CLEAR, 1)  # so that the farthest, and then the front, comes first among the clear
    ring = int(np.quantile(covered, 0.75, axis=1).argmin())
    directions = np.roll(directions, -covered[ring].argmin(), axis=0)
    poses = [look_at(centre + distances[ring] * direction, centre, up) for direction in directions]
    return [Camera.with_fov(pose, _FOV, _WIDTH, _HEIGHT) for pose in poses], float(distances[ring])


def _subject(means: np.ndarray, areas: np.ndarray) -> tuple[np.ndarray, float]:
    """Return a centre and a radius: of an object that stands alone, or of the dense middle of a scene."""
    centre = np.median(means, axis=0)
    distances = np.linalg.norm(means - centre, axis=1)
    is_far = distances > _REACH * np.median(distances)
    backdrop = (areas[is_far] / (4 * math.pi * np.square(distances[is_far]))).sum()
    if is_far.mean() < 0.05 and backdrop < _MAX_BACKDROP:
        centre = np.quantile(means, (0.05, 0.95), axis=0).mean(axis=0)
        return centre, float(np.quantile(np.linalg.norm(means - centre, axis=1), 0.95))
    for _ in range(8):  # mean shift
        centre = means[distances <= np.quantile(distances, 1 / 3)].mean(axis=0)
        distances = np.linalg.norm(means - centre, axis=1)
    return centre, float(np.median(distances))


def _sample(splats: Splats) -> Splats:
    return splats.up_to_degree(0).take(np.array(spaced_indices(len(splats), _SAMPLE)))
