"""A loop of square frames that keeps a subject at one size while it goes round it."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from nerfkit.cameras.box import Box
from nerfkit.cameras.camera import Camera
from nerfkit.cameras.obstacles import Obstacles
from nerfkit.cameras.poses import look_at
from nerfkit.cameras.ring import Ring, find_ring, stands_inside

_BOB = 0.3  # a swing's rise and fall, in standard deviations of the cameras' elevations
_STANDOFF = 1.5  # times the subject's radius: the distance from which all of it can be framed
_PROBES = 48  # cameras from which the framing is chosen
_COVERAGE_DROP = 0.06  # below the best view's coverage, at which a swing turns back
_FILL = 0.94  # the fraction of the frame that the subject spans at its widest
_HEADROOM = 0.6  # the share of the room above the subject that may be given up
_MAX_ZOOM = 1.4  # times the capture's focal length, beyond which the image only gets softer
_MAX_FOV = math.radians(90)


def turntable(
    cameras: Sequence[Camera],
    box: Box,
    frames: int,
    points: np.ndarray | None = None,
    obstacles: Obstacles | None = None,
) -> list[Camera]:
    """Return a loop of square frames: a circle, or a swing to and fro if only part of one is free.

    It keeps the [N, 3] `points` of the subject in frame, or without them the whole box.
    """
    points = box.corners if points is None else points
    standoff = _STANDOFF * float(np.linalg.norm(points - box.centre, axis=1).max())
    if stands_inside(cameras, box):  # a cropped room, which is shown from outside like a doll's house
        ring = Ring.circle(box, standoff)
    else:
        ring = find_ring(cameras, box, obstacles, _BOB, standoff)
    # Probe cameras go before the frames and decide the framing, so that it is the same for any number of frames.
    phases = np.concatenate([np.linspace(0, math.tau, count, endpoint=False) for count in (_PROBES, frames)])
    if ring.is_whole:
        return _framing(cameras, box, points, ring.positions(phases, 0))[_PROBES:]
    # The swing ends where the photos stop covering the background, but keeps at least the middle third of the arc.
    angles = np.linspace(ring.first, ring.last, _PROBES)
    probes = _framing(cameras, box, points, ring.positions(angles, 0))
    coverage = _coverage(probes, cameras, box)
    poor = np.flatnonzero(coverage < coverage.max() - _COVERAGE_DROP)
    third = _PROBES // 3
    first = angles[max([0, *poor[poor < third] + 1])]
    last = angles[min([len(angles) - 1, *poor[poor > 2 * third] - 1])]
    positions = ring.positions(ring._replace(first=first, last=last).sweep(phases), _BOB * np.cos(phases))
    return _framing(cameras, box, points, positions)[_PROBES:]


def _framing(cameras: Sequence[Camera], box: Box, points: np.ndarray, positions: np.ndarray) -> list[Camera]:
    """Return cameras at [N, 3] positions that just show the points. The first of them are the probes."""
    offsets = box.to_local(positions)
    radii = np.linalg.norm(offsets, axis=1)
    cosines = np.hypot(offsets[:, 0], offsets[:, 2]) / radii
    up = box.rotation[:, 1]
    widest = math.tan(_MAX_FOV / 2)

    def projected(pose: np.ndarray) -> np.ndarray:
        """Return the points' [N, 2] image coordinates, rightward and upward, at a focal length of 1."""
        right, down, _ = Camera(pose, 1, 1, 0, 0, 1, 1).project(torch.tensor(points, dtype=torch.float64))
        return np.column_stack([right.numpy(), -down.numpy()]).clip(-widest, widest)

    def aimed(lift: float) -> tuple[list[np.ndarray], np.ndarray]:
        """Return the poses that aim this far above the box's centre, and the [probes, N, 2] points that they show."""
        poses = [look_at(position, box.centre + lift * up, up) for position in positions]
        return poses, np.array([projected(pose) for pose in poses[:_PROBES]])

    # Perspective makes the near side larger, so the aim is moved up or down to the middle of what is seen.
    levers = (radii / cosines)[:_PROBES]
    heights = aimed(0)[1][..., 1]
    lift = np.mean((heights.min(axis=1) + heights.max(axis=1)) / 2 * levers)
    # The focal length follows the distance, so that the subject keeps its size.
    zooms = radii / radii[:_PROBES].mean()
    poses, shown = aimed(lift)
    shown *= zooms[:_PROBES, None, None]
    # A wide subject leaves room above it, where the photos may have seen nothing. So the aim is lowered.
    tops = [math.asin(np.clip(each.forward @ up, -1, 1)) + math.radians(each.fov_y) / 2 for each in cameras]
    pitch = np.mean([math.asin(-pose[:, 2] @ up) for pose in poses[:_PROBES]])
    excess = pitch + math.atan(np.abs(shown).max() / _FILL) - np.quantile(tops, 0.75)
    room = np.abs(shown).max() - shown[..., 1].max()
    poses, shown = aimed(lift - np.clip(excess, 0, _HEADROOM * room) * levers.mean())
    reach = (np.abs(shown) * zooms[:_PROBES, None, None]).max()
    side = min(cameras[0].width, cameras[0].height)
    focals = (zooms * min(_FILL * side / 2 / reach, _MAX_ZOOM * cameras[0].fy)).tolist()
    return [Camera(pose, f, f, side / 2, side / 2, side, side) for pose, f in zip(poses, focals, strict=True)]


def _coverage(views: Sequence[Camera], cameras: Sequence[Camera], box: Box) -> np.ndarray:
    """Return the fraction of each view's frustum, from the box outward, that at least two cameras had in frame."""
    across = torch.linspace(0, 1, 8, dtype=torch.float64)
    lattice = torch.cartesian_prod(across, across, across.new_tensor([1, 1.5, 3]))
    sizes = ((view.width, view.height, np.linalg.norm(box.centre - view.position)) for view in views)
    each = [
        view.unproject(*(lattice * lattice.new_tensor(size)).T)
        for view, size in zip(views, sizes, strict=True)
    ]
    points = torch.cat(each).numpy()
    counts = np.sum([camera.sees(points) for camera in cameras], axis=0)
    return (counts >= 2).reshape(len(views), -1).mean(axis=1)
