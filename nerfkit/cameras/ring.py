"""The ring on which a path may go round a subject: among the capture's cameras, and clear of any surface."""

import itertools
import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from nerfkit.cameras.box import Box
from nerfkit.cameras.camera import Camera
from nerfkit.cameras.obstacles import Obstacles
from nerfkit.cameras.rays import Rays

log = logging.getLogger(__name__)

_AZIMUTHS = np.linspace(0, math.tau, 72, endpoint=False)  # at which a ring is tabulated
_MAX_GAP = math.radians(70)  # in azimuth between cameras, that the path may cross
_ROUND_GAP = math.radians(40)  # one that it crosses on an arc. It crosses wider ones nearer to their chord.
_AZIMUTH_SIGMA, _ELEVATION_SIGMA = math.radians(30), math.radians(20)  # for averaging over nearby cameras
_SMOOTHING = math.radians(15)
_MAX_ELEVATION = math.radians(65)
_FROM_ABOVE = 0.25  # an elevation from which things look better than from 0
_CLOSE_UP = 0.65  # of the upper quartile of the cameras' distances
_MAX_SWING = math.radians(200)  # a wider one would be far quicker than a turn
_SHRINKS, _LIFTS = (1.0, 0.85, 0.7), (0.0, 0.1)  # of the ring's distance and elevation, to pass an obstacle
_DETOUR_GAIN = 1.1  # the factor by which those must lengthen an arc, unless they close it
_CHECKS = 73  # positions along a ring that are checked for obstacles
_AIMS = 0.3 * np.array([[0, 0, 0], [1, 0, 1], [1, 0, -1], [-1, 0, 1], [-1, 0, -1]])  # in a box of size 1


class Ring(NamedTuple):
    box: Box
    # For each of _AZIMUTHS: the distance, the elevation, and the spread of the cameras' elevations.
    table: np.ndarray
    first: float = 0.0  # azimuth of the arc that may be used
    last: float = math.tau
    shrink: float = 1.0  # a factor on the distances

    @classmethod
    def circle(cls, box: Box, distance: float) -> "Ring":
        return cls(box, np.tile([distance, 2 * _FROM_ABOVE, 0], (len(_AZIMUTHS), 1)))

    @property
    def is_whole(self) -> bool:
        return self.last - self.first >= math.tau

    def sweep(self, phases: np.ndarray) -> np.ndarray:
        """Return the azimuths of a loop whose phase goes from 0 to 2 pi: a turn, or a swing from the arc's middle."""
        if self.is_whole:
            return phases
        return (self.first + self.last) / 2 + min(self.last - self.first, _MAX_SWING) / 2 * np.sin(phases)

    def positions(self, azimuths: np.ndarray, bobs: np.ndarray | float) -> np.ndarray:
        """Return [N, 3] positions. `bobs` raise them, in standard deviations of the cameras' elevations."""
        weights = _softmax((np.cos(azimuths[:, None] - _AZIMUTHS) - 1) / _SMOOTHING**2)
        distances, elevations, spreads = (weights @ self.table).T
        pitches = (elevations + bobs * spreads).clip(-_MAX_ELEVATION, _MAX_ELEVATION)
        directions = [np.sin(azimuths) * np.cos(pitches), np.sin(pitches), np.cos(azimuths) * np.cos(pitches)]
        return self.box.to_world(np.column_stack(directions) * self.shrink * distances[:, None])


def azimuths_of(cameras: Sequence[Camera], box: Box) -> np.ndarray:
    """Return each camera's azimuth: its angle round the box's y axis from its z axis, in radians."""
    x, _, z = box.to_local(np.array([camera.position for camera in cameras])).T
    return np.arctan2(x, z)


def covered_arc(azimuths: np.ndarray) -> tuple[float, float]:
    """Return the first and last azimuths of the arc that has most cameras and no wide gap. It may be a whole turn."""
    ordered = np.sort(azimuths)
    gaps = np.diff(ordered, append=ordered[0] + math.tau)
    if gaps.max() < _MAX_GAP:
        return 0.0, math.tau
    start = ordered[(gaps.argmax() + 1) % len(ordered)]
    ordered = start + np.sort((azimuths - start) % math.tau)
    arc = max(np.split(ordered, 1 + np.flatnonzero(np.diff(ordered) >= _MAX_GAP)), key=len)
    return float(arc[0]), float(arc[-1])


def stands_inside(cameras: Sequence[Camera], box: Box) -> bool:
    """Return whether most cameras are within the box, which then holds a place and not a subject."""
    offsets = box.to_local(np.array([camera.position for camera in cameras]))
    return bool((np.abs(offsets) < box.size / 2).all(axis=1).mean() > 0.5)


def find_ring(
    cameras: Sequence[Camera], box: Box, obstacles: Obstacles | None, bob: float, standoff: float = math.inf
) -> Ring:
    """Return the ring round a box, for a path that rises and falls by at most `bob`.

    Close-ups do not count, since they are often all that a wall left room for. No camera beyond `standoff` is one.
    """
    cameras = [camera for camera in cameras if camera.sees(box.centre[None])[0]] or cameras
    positions = np.array([camera.position for camera in cameras])
    distances = np.linalg.norm(positions - box.centre, axis=1)
    counts = distances >= min(standoff, _CLOSE_UP * np.quantile(distances, 0.75))
    if obstacles and (is_open := counts & _shows(box, positions, obstacles)).any():
        counts = is_open
    azimuths = azimuths_of(cameras, box)[counts]
    first, last = covered_arc(azimuths)
    if last - first < math.tau:
        unwrapped = first + (azimuths - first + 1e-9) % math.tau
        first, last = np.quantile(unwrapped[unwrapped <= last + 1e-6], [0.05, 0.95])
    ring = Ring(box, _table(azimuths, box.to_local(positions[counts])), first, last)
    if obstacles is None:
        return ring
    best = None
    for shrink, lift in itertools.product(_SHRINKS, _LIFTS):
        free = _free_arc(
            ring._replace(table=ring.table + np.array([0, lift, 0]), shrink=shrink), obstacles, bob
        )
        if free and free.is_whole:
            return free
        if free and (not best or free.last - free.first > _DETOUR_GAIN * (best.last - best.first)):
            best = free
        if best and (best.first, best.last) == (ring.first, ring.last):
            break
    if best is None:
        log.warning("The model has surfaces even among the training cameras, so the path cannot avoid them.")
    return best or ring


def _table(azimuths: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return a ring's table, for cameras at these [N] azimuths and [N, 3] offsets from the box."""
    distances = np.linalg.norm(offsets, axis=1).clip(1e-12)
    elevations = np.arcsin((offsets[:, 1] / distances).clip(-1, 1))
    # A full sphere of cameras has a median elevation of 0.
    typical = max(np.median(elevations), min(_FROM_ABOVE, np.quantile(elevations, 0.85)))
    # Each side takes its height and distance from the cameras there, and less from near ones and top views.
    closeness = (np.cos(_AZIMUTHS[:, None] - azimuths) - 1) / _AZIMUTH_SIGMA**2
    weights = _softmax(
        closeness - ((elevations - typical) / _ELEVATION_SIGMA) ** 2 / 2 + 2 * np.log(distances)
    )
    pitches = weights @ elevations
    spreads = np.sqrt((_softmax(closeness) * (elevations - pitches[:, None]) ** 2).sum(axis=1))
    return np.column_stack([np.minimum(weights @ distances, _outline(azimuths, distances)), pitches, spreads])


def _outline(azimuths: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """Return how far out the cameras went at each of _AZIMUTHS, by the chords between cameras on either side of it.

    Beyond that there may be glass, or a wall that was behind every camera, which no depth map shows.
    """
    outline = []
    for azimuth in _AZIMUTHS:
        angles = (azimuths - azimuth + math.pi) % math.tau - math.pi
        before, after = (angles > -_MAX_GAP) & (angles < 0), (angles >= 0) & (angles < _MAX_GAP)
        left, right = -angles[before, None], angles[after]
        chords = np.sin(left + right) / (
            np.sin(right) / distances[before, None] + np.sin(left) / distances[after]
        )
        chords = chords[left + right < _MAX_GAP]
        outline.append(chords.max() if len(chords) else distances[np.abs(angles).argmin()])
    return np.array(outline) / math.cos(_ROUND_GAP / 2)


def _free_arc(ring: Ring, obstacles: Obstacles, bob: float) -> Ring | None:
    """Return the ring with its longest arc that meets no obstacle and from which the box shows, if it has one."""
    azimuths = np.linspace(ring.first, ring.last, _CHECKS)
    is_shown = _shows(ring.box, ring.positions(azimuths, 0), obstacles)
    is_free = is_shown[:-1] & is_shown[1:]
    for height in (-bob, 0, bob):
        positions = ring.positions(azimuths, height)
        is_free &= ~obstacles.block(positions[:-1], positions[1:])
    if is_free.all():
        return ring
    if ring.is_whole:  # the arc may span azimuth 0
        is_free = np.tile(is_free, 2)
        azimuths = np.append(azimuths, azimuths[1:] + math.tau)
    starts, ends = np.flatnonzero(np.diff(is_free, prepend=False, append=False)).reshape(-1, 2).T
    if not len(starts):
        return None
    longest = (ends - starts).argmax()
    return ring._replace(first=azimuths[starts[longest]], last=azimuths[ends[longest]])


def _shows(box: Box, positions: np.ndarray, obstacles: Obstacles) -> np.ndarray:
    """Tell from which of [N, 3] positions most lines of sight reach the box. A post may cross a few."""
    starts = np.repeat(positions, len(_AIMS), axis=0)
    offsets = np.tile(box.to_world(_AIMS * box.size), (len(positions), 1)) - starts
    enter, _ = box.grown(2 * obstacles.margin).depths(Rays(*map(torch.from_numpy, (starts, offsets))))
    is_hidden = obstacles.block(starts, starts + enter.numpy().clip(0)[:, None] * offsets)
    return is_hidden.reshape(len(positions), -1).mean(axis=1) < 0.5


def _softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)
