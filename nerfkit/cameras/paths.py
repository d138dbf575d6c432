"""Camera paths for videos. They take the up direction from the cameras, whatever the world's axes are."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.poses import from_quaternion, look_at, to_quaternion, unit
from nerfkit.cameras.rig import subject, up_direction

_FORWARD_FACING = 0.8  # a capture is, if the mean of its unit view directions is longer than this
_MAX_GAP = math.radians(100)  # in azimuth, between cameras that surround the subject
_JUMP = 2.5  # times the median distance between consecutive cameras
_MAX_KEYFRAMES = 24  # on a path through the cameras. More would reproduce the camera shake.


def choose_path(cameras: Sequence[Camera]) -> tuple[str, str]:
    """Return the name of the path that stays nearest to what the cameras saw, and the reason."""
    if _is_forward_facing(cameras):
        return "spiral", "the cameras all face one way"
    if (found := subject(cameras)) is None:
        return "cameras", "the cameras face no common subject"
    if not _surround(cameras, found.point):
        return "cameras", "the cameras go only part of the way round"
    return "orbit", "the cameras go all the way round"


def orbit(cameras: Sequence[Camera], frames: int) -> list[Camera]:
    """Return a circle round the subject at the cameras' median distance and height, or among forward-facing ones."""
    return _circles(cameras, frames, turns=1)


def spiral(cameras: Sequence[Camera], frames: int) -> list[Camera]:
    """Return two turns of an orbit that rise and fall, or for forward-facing cameras move in and out."""
    return _circles(cameras, frames, turns=2)


def tour(cameras: Sequence[Camera], frames: int) -> list[Camera]:
    """Return a smooth path through some of the cameras: in capture order if that is short, else greedily."""
    features = np.array([camera.position for camera in cameras])
    features = np.column_stack([features / (features.std() or 1), [camera.forward for camera in cameras]])
    order = [0]
    unvisited = np.arange(1, len(cameras))
    while len(unvisited):
        nearest = np.linalg.norm(features[unvisited] - features[order[-1]], axis=1).argmin()
        order.append(unvisited[nearest])
        unvisited = np.delete(unvisited, nearest)
    hops = np.linalg.norm(np.diff(features[order], axis=0), axis=1)
    if np.linalg.norm(np.diff(features, axis=0), axis=1).sum() < 1.5 * hops.sum():
        order = list(range(len(cameras)))
    # A greedy order ends with scattered leftovers, and a jump to one of them could cross the subject.
    elif len(order) > 2:
        runs = np.split(np.array(order), 1 + np.flatnonzero(hops > _JUMP * np.median(hops)))
        order = max(runs, key=len).tolist()
    chosen = np.linspace(0, len(order) - 1, min(len(order), _MAX_KEYFRAMES)).round().astype(int)
    keyframes = [replace(cameras[0].ideal(), pose=cameras[order[index]].pose) for index in chosen]
    return interpolate(keyframes, frames)


PATHS = {"orbit": orbit, "spiral": spiral, "cameras": tour}


def _is_forward_facing(cameras: Sequence[Camera]) -> bool:
    """Return whether the capture is forward-facing. A circle high above the subject faces down, and is not."""
    if np.linalg.norm(np.mean([camera.forward for camera in cameras], axis=0)) > _FORWARD_FACING:
        return (found := subject(cameras)) is None or not _surround(cameras, found.point)
    return False


def _orbit_axes(cameras: Sequence[Camera], centre: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return three unit vectors: horizontally towards the first camera, to its side, and up."""
    up = up_direction(cameras)
    across = np.cross(up, cameras[0].position - centre)
    is_overhead = np.linalg.norm(across) <= 1e-6 * np.linalg.norm(cameras[0].position - centre)
    across = unit(np.cross(up, np.eye(3)[np.abs(up).argmin()]) if is_overhead else across)
    return np.cross(across, up), across, up


def _surround(cameras: Sequence[Camera], centre: np.ndarray) -> bool:
    offsets = np.array([camera.position for camera in cameras]) - centre
    x, y, _ = np.array(_orbit_axes(cameras, centre)) @ offsets.T
    azimuths = np.sort(np.arctan2(y, x))
    return bool(np.diff(azimuths, append=azimuths[0] + 2 * math.pi).max() < _MAX_GAP)


def _circles(cameras: Sequence[Camera], frames: int, turns: int) -> list[Camera]:
    phases = np.linspace(0, 2 * math.pi, frames, endpoint=False)
    found = subject(cameras)
    angles = turns * phases
    if _is_forward_facing(cameras):
        mean = np.mean([camera.pose for camera in cameras], axis=0)
        middle = look_at(mean[:, 3], mean[:, 3] - mean[:, 2], mean[:, 1])
        radii = np.std([(camera.position - mean[:, 3]) @ middle[:, :3] for camera in cameras], axis=0)
        waves = np.column_stack([np.cos(angles), np.sin(angles), (turns - 1) * np.sin(phases)])
        positions = mean[:, 3] + (waves * radii) @ middle[:, :3].T
        up = middle[:, 1]
        targets = positions - middle[:, 2] if found is None else [found.point] * frames
    elif found is None:
        return tour(cameras, frames)
    else:
        ahead, across, up = _orbit_axes(cameras, found.point)
        offsets = np.array([camera.position for camera in cameras]) - found.point
        distances = np.linalg.norm(offsets, axis=1)
        low, median, high = np.quantile(offsets @ up / np.maximum(distances, 1e-12), [0.15, 0.5, 0.85])
        # A full sphere of cameras has a median height of 0, and things look better from a little above.
        height = max(median, min(0.25, high))
        heights = np.full(frames, height) if turns == 1 else low + (high - low) * np.sin(phases / 2) ** 2
        heights = heights.clip(-0.85, 0.85)[:, None]
        circle = np.outer(np.cos(angles), ahead) + np.outer(np.sin(angles), across)
        positions = found.point + np.median(distances) * (circle * np.sqrt(1 - heights**2) + up * heights)
        targets = [found.point] * frames
    poses = (look_at(position, target, up) for position, target in zip(positions, targets, strict=True))
    return [replace(cameras[0].ideal(), pose=pose) for pose in poses]


def interpolate(keys: Sequence[Camera], frames: int) -> list[Camera]:
    """Interpolate the keyframes at a nearly even speed. Position, rotation and zoom each follow a cubic spline."""
    rotations = np.array([to_quaternion(key.pose[:, :3]) for key in keys])
    # A quaternion and its negative are the same rotation, and the one nearer the previous key is the short way.
    rotations[1:] *= np.cumprod(np.where((rotations[1:] * rotations[:-1]).sum(axis=1) < 0, -1, 1))[:, None]
    positions = np.array([key.position for key in keys])
    zooms = [np.log(key.fy / key.height) for key in keys]
    values = np.column_stack([positions, rotations, zooms, [key.forward for key in keys]])
    weights = np.array([1 / (np.ptp(positions, axis=0).max() or 1)] * 3 + [1] * 5 + [0] * 3)
    gaps = np.linalg.norm(np.diff(values, axis=0) * weights, axis=1)
    values = values[np.append(True, gaps > 1e-9)]
    times = np.append(0, gaps[gaps > 1e-9].cumsum())
    if len(values) == 1:
        return [keys[0]] * frames

    slopes = np.gradient(values, times, axis=0)  # for a cubic Hermite spline
    frame_times = np.linspace(0, times[-1], frames)
    before = (np.searchsorted(times, frame_times, side="right") - 1).clip(max=len(times) - 2)
    span = np.diff(times)[before, None]
    t = (frame_times - times[before])[:, None] / span
    rows = values[before] + t * t * (3 - 2 * t) * (values[before + 1] - values[before])
    rows += span * t * (1 - t) * ((1 - t) * slopes[before] - t * slopes[before + 1])
    return [replace(keys[0], pose=_pose(row)).zoomed(np.exp(row[7] - values[0, 7])) for row in rows]


def _pose(row: np.ndarray) -> np.ndarray:
    """Return the [3, 4] pose of an interpolated row: position, quaternion, log zoom and view direction.

    The quaternion alone would look away from the subject where the camera rolls, as it does overhead. So the view
    direction has a spline of its own, and the quaternion's counts only as that one vanishes, in an about-turn.
    """
    position, quaternion, _, direction = np.split(row, [3, 7, 8])
    _, up, back = from_quaternion(quaternion).T
    return look_at(position, position + direction - max(0.0, 1 - float(np.linalg.norm(direction))) * back, up)
