"""Retracing a capture: which cameras to visit, at what pace, and how to take out their shake."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.obstacles import Obstacles
from nerfkit.cameras.poses import look_at

_SPEED = 0.6  # in a second, as a share of the photos' median depth
_TURN = math.radians(45)  # in a second
_JUMP = 2.5  # times the median distance between consecutive cameras
_NEIGHBOURS = 10  # of a camera, to which the way is checked
_DETOUR = 1e3  # the cost of a way that is blocked
STEP = 0.2  # seconds between the keyframes that are smoothed
_POSITION_SIGMA, _DIRECTION_SIGMA = 0.3, 0.6  # in seconds. Smoothing the position more would cut corners.
_LEVEL = 0.8  # the sine of the steepest pitch at which the horizon is levelled


def durations_of(keys: Sequence[Camera], obstacles: Obstacles | None) -> np.ndarray:
    """Return the seconds that it takes to walk and turn from each keyframe to the next."""
    positions = np.array([key.position for key in keys])
    forward = np.array([key.forward for key in keys])
    depth = obstacles.depth if obstacles else float(np.linalg.norm(positions.std(axis=0))) or 1.0
    moves = _hops(positions) / (_SPEED * depth)
    turns = np.arccos((forward[1:] * forward[:-1]).sum(axis=1).clip(-1, 1)) / _TURN
    return np.hypot(moves, turns)


def route(cameras: Sequence[Camera], obstacles: Obstacles | None) -> np.ndarray:
    """Return the indices of the cameras to visit: in capture order if that is short, else each time the nearest.

    Only the longest stretch is kept that has no jump, since a jump could cross the subject or a wall.
    """
    positions = np.array([camera.position for camera in cameras])
    spread = np.sqrt(positions.var(axis=0).mean()) or 1
    features = np.column_stack([positions / spread, [camera.forward for camera in cameras]])
    order = np.arange(len(cameras))
    if len(order) < 3:
        return order
    is_captured_so = _hops(features).sum() < 1.5 * _hops(features[_greedy(features, positions, None)]).sum()
    if not is_captured_so:
        order = _greedy(features, positions, obstacles)
    hops = _hops(positions if is_captured_so else features[order])
    is_cut = is_jump = hops > _JUMP * np.median(hops)
    if obstacles:
        is_blocked = obstacles.block(positions[order[:-1]], positions[order[1:]])
        # The camera itself went along a short step of the capture, so what blocks that is a floater.
        is_cut = is_jump & is_blocked if is_captured_so else is_jump | is_blocked
    return max(np.split(order, 1 + np.flatnonzero(is_cut)), key=len)


def _greedy(features: np.ndarray, positions: np.ndarray, obstacles: Obstacles | None) -> np.ndarray:
    """Return an order that goes each time to the nearest of [N, 6] features, but not to a neighbour behind a wall."""
    count = len(features)
    neighbours = np.array(
        [np.linalg.norm(features - each, axis=1).argsort()[:_NEIGHBOURS] for each in features]
    )
    is_blocked: np.ndarray = np.zeros(neighbours.shape, bool)
    if obstacles:
        starts = np.repeat(positions, neighbours.shape[1], axis=0)
        is_blocked = obstacles.block(starts, positions[neighbours.ravel()]).reshape(count, -1)
    order = [0]
    penalties = np.zeros(count)
    for _ in range(count - 1):
        here = order[-1]
        penalties[here] = np.inf
        costs = np.linalg.norm(features - features[here], axis=1) + penalties
        costs[neighbours[here, is_blocked[here]]] += _DETOUR
        order.append(int(costs.argmin()))
    return np.array(order)


def _hops(points: np.ndarray) -> np.ndarray:
    return np.linalg.norm(np.diff(points, axis=0), axis=1)


def smoothed(keys: Sequence[Camera], up: np.ndarray) -> list[Camera]:
    """Average keyframes that are STEP apart with their neighbours, and level their horizon."""
    poses = np.array([key.pose for key in keys])
    positions = _blurred(poses[..., 3], _POSITION_SIGMA)
    forward = _blurred(-poses[..., 2], _DIRECTION_SIGMA)
    own_up = _blurred(poses[..., 1], _DIRECTION_SIGMA)
    # Looking straight down there is no horizon, so there the camera keeps its roll.
    level = (1 - np.abs(forward @ up) / _LEVEL).clip(0) * (own_up @ up).clip(0)
    ups = own_up + 10 * level[:, None] * up
    return [
        replace(keys[0], pose=look_at(position, position + ahead, top))
        for position, ahead, top in zip(positions, forward, ups, strict=True)
    ]


def _blurred(values: np.ndarray, seconds: float) -> np.ndarray:
    """Filter [N, 3] values with a Gaussian. They are mirrored at the ends, so that a path starts and stops gently."""
    radius = math.ceil(3 * seconds / STEP)
    kernel = np.exp(-((np.arange(-radius, radius + 1) * STEP / seconds) ** 2) / 2)
    padded = np.pad(values, ((radius, radius), (0, 0)), "reflect")
    return np.column_stack([np.convolve(each, kernel / kernel.sum(), "valid") for each in padded.T])
