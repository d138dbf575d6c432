"""Camera paths for videos. They take the up direction from the cameras, whatever the world's axes are."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nerfkit.cameras import walking
from nerfkit.cameras.box import Box
from nerfkit.cameras.camera import Camera
from nerfkit.cameras.obstacles import Obstacles
from nerfkit.cameras.poses import from_quaternion, look_at, to_quaternion, unit
from nerfkit.cameras.rig import Crossing, subject, up_direction
from nerfkit.cameras.ring import azimuths_of, find_ring

log = logging.getLogger(__name__)

_FORWARD_FACING = 0.8  # a capture is, if the mean of its unit view directions is longer than this
_ADVANCING = (
    3.0  # times their spread to the sides, by which cameras that walk ahead are spread along their view
)
_MIN_ARC = math.radians(50)  # in azimuth, from which cameras go round a subject
_FRAMED = 0.6  # the share of the cameras that must have a point in frame, for a path to go round it
_SQUARE = 0.03  # the most by which a pixel's sides may differ, for it to count as square
_CHECKS = 97  # positions on a path among forward-facing cameras that are checked for obstacles


def choose_path(cameras: Sequence[Camera]) -> tuple[str, str]:
    """Return the name of the path that stays nearest to what the cameras saw, and the reason."""
    if _is_forward_facing(cameras):
        _, (across, upward, ahead) = _spread(cameras)
        if ahead > _ADVANCING * max(across, upward):
            return "cameras", "the cameras move straight ahead"
        return "spiral", "the cameras all face one way"
    if _framed_subject(cameras) is None:
        return "cameras", "the cameras face no common subject"
    return "orbit", "the cameras go round a subject"


def orbit(
    cameras: Sequence[Camera], frames: int, obstacles: Obstacles | None = None, fps: float = 0
) -> list[Camera]:
    """Return a loop round the subject, as far as the cameras went round it, or a circle among forward-facing ones."""
    return _circles(cameras, frames, obstacles, fps, turns=1)


def spiral(
    cameras: Sequence[Camera], frames: int, obstacles: Obstacles | None = None, fps: float = 0
) -> list[Camera]:
    """Return two turns of an orbit that rise and fall, or for forward-facing cameras move in and out."""
    return _circles(cameras, frames, obstacles, fps, turns=2)


def tour(
    cameras: Sequence[Camera], frames: int, obstacles: Obstacles | None = None, fps: float = 0
) -> list[Camera]:
    """Return a smooth path through the cameras. Given `fps`, it has more frames if a walking pace needs them."""
    route = walking.route(cameras, obstacles)
    keys = [replace(_plain(cameras[0]), pose=cameras[index].pose) for index in route]
    durations = walking.durations_of(keys, obstacles)
    steps = math.ceil(durations.sum() / walking.STEP)
    keys = walking.smoothed(interpolate(keys, steps + 1, durations), up_direction(cameras))
    return interpolate(keys, max(frames, round(fps * durations.sum())), np.ones(steps))


PATHS = {"orbit": orbit, "spiral": spiral, "cameras": tour}


def _plain(camera: Camera) -> Camera:
    """Return the ideal camera with square pixels, so that photos that were squeezed give a video that is not."""
    camera = camera.ideal()
    if abs(math.log(camera.fx / camera.fy)) < _SQUARE:
        return camera
    focal = max(camera.fx, camera.fy)
    return camera.resized(round(camera.width * focal / camera.fx), round(camera.height * focal / camera.fy))


def _framed_subject(cameras: Sequence[Camera]) -> Crossing | None:
    """Return the subject if most cameras show it. Those in a room may all face its middle, and few look at it."""
    found = subject(cameras)
    if found is None or np.mean([camera.sees(found.point[None]) for camera in cameras]) < _FRAMED:
        return None
    return found


def _is_forward_facing(cameras: Sequence[Camera]) -> bool:
    """Return whether the capture is forward-facing. An arc round a subject is not, nor is a circle above it."""
    if np.linalg.norm(np.mean([camera.forward for camera in cameras], axis=0)) <= _FORWARD_FACING:
        return False
    if (found := _framed_subject(cameras)) is None:
        return True
    azimuths = np.sort(azimuths_of(cameras, _box_round(found, cameras)))
    return bool(math.tau - np.diff(azimuths, append=azimuths[0] + math.tau).max() < _MIN_ARC)


def _box_round(found: Crossing, cameras: Sequence[Camera]) -> Box:
    """Return an upright box that may hold the subject, whose z points to the first camera."""
    up = up_direction(cameras)
    offset = cameras[0].position - found.point
    across = np.cross(up, offset)
    is_overhead = np.linalg.norm(across) <= 1e-6 * np.linalg.norm(offset)
    across = unit(np.cross(up, np.eye(3)[np.abs(up).argmin()]) if is_overhead else across)
    axes = np.column_stack([across, up, np.cross(across, up)])
    return Box(found.point, np.full(3, np.median(found.depths)), axes)


def _spread(cameras: Sequence[Camera]) -> tuple[np.ndarray, np.ndarray]:
    """Return forward-facing cameras' mean [3, 4] pose, and their positions' standard deviations along its axes."""
    mean = np.mean([camera.pose for camera in cameras], axis=0)
    middle = look_at(mean[:, 3], mean[:, 3] - mean[:, 2], mean[:, 1])
    return middle, np.std([camera.position @ middle[:, :3] for camera in cameras], axis=0)


def _circles(
    cameras: Sequence[Camera], frames: int, obstacles: Obstacles | None, fps: float, turns: int
) -> list[Camera]:
    phases = np.linspace(0, math.tau, frames, endpoint=False)
    camera = _plain(cameras[0])
    if _is_forward_facing(cameras):
        middle, radii = _spread(cameras)

        def among(phases: np.ndarray) -> np.ndarray:
            waves = [np.cos(turns * phases), np.sin(turns * phases), (turns - 1) * np.sin(phases)]
            return middle[:, 3] + (np.column_stack(waves) * radii) @ middle[:, :3].T

        checks = among(np.linspace(0, math.tau, _CHECKS))
        if obstacles and obstacles.block(checks[:-1], checks[1:]).any():
            log.info("A surface lies among the cameras, so the path goes from one of them to the next.")
            return tour(cameras, frames, obstacles, fps)
        positions = among(phases)
        up = middle[:, 1]
        found = subject(cameras)
        targets = positions - middle[:, 2] if found is None else [found.point] * frames
    elif found := _framed_subject(cameras):
        box = _box_round(found, cameras)
        ring = find_ring(cameras, box, obstacles, bob=turns - 1)
        positions = ring.positions(ring.sweep(turns * phases), (1 - turns) * np.cos(phases))
        camera = camera.zoomed(ring.shrink)
        up = box.rotation[:, 1]
        targets = [found.point] * frames
    else:
        return tour(cameras, frames, obstacles, fps)
    poses = (look_at(position, target, up) for position, target in zip(positions, targets, strict=True))
    return [replace(camera, pose=pose) for pose in poses]


def interpolate(keys: Sequence[Camera], frames: int, gaps: np.ndarray | None = None) -> list[Camera]:
    """Interpolate the keyframes. Position, rotation and zoom each follow a cubic spline.

    `gaps` are the times from each keyframe to the next. By default they give a nearly even speed.
    """
    rotations = np.array([to_quaternion(key.pose[:, :3]) for key in keys])
    # A quaternion and its negative are the same rotation, and the one nearer the previous key is the short way.
    rotations[1:] *= np.cumprod(np.where((rotations[1:] * rotations[:-1]).sum(axis=1) < 0, -1, 1))[:, None]
    positions = np.array([key.position for key in keys])
    zooms = [np.log(key.fy / key.height) for key in keys]
    values = np.column_stack([positions, rotations, zooms, [key.forward for key in keys]])
    if gaps is None:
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
