"""Scenes that need no download. They are ray-traced, and share nothing with the volume renderer."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.poses import look_at
from nerfkit.cameras.rays import camera_rays
from nerfkit.data.builtin.models import room, ship, tiny
from nerfkit.data.builtin.shapes import Primitive, tabulate
from nerfkit.data.builtin.tracer import first_hits, trace
from nerfkit.data.scene import SPLITS, Frame, Scene
from nerfkit.errors import InputError

_DISTANCE = 4.0  # of the cameras from the origin
_FOV = 40.0
_GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))


class _Recipe(NamedTuple):
    shapes: Callable[[], list[Primitive]]
    side: int  # of the square images
    views: tuple[int, int, int]  # in each split


_RECIPES = {
    "ship": _Recipe(ship, 400, (100, 10, 20)),
    "tiny": _Recipe(tiny, 32, (24, 4, 4)),
    "room": _Recipe(room, 96, (48, 4, 4)),
}


def builtin_scene(name: str) -> Scene:
    if name not in _RECIPES:
        raise InputError(f"builtin:{name}: no such scene. There are builtin:{', builtin:'.join(_RECIPES)}")
    recipe = _RECIPES[name]
    tables = tabulate(recipe.shapes())
    splits = {}
    for number, (split, count) in enumerate(zip(SPLITS, recipe.views, strict=True)):
        # A spiral over the upper half of a sphere. Held-out views keep within the training views' band.
        low, high = (-0.1, 0.95) if split == "train" else (0.25, 0.7)
        frames = []
        for index, height in enumerate(np.linspace(low, high, count)):
            angle = index * _GOLDEN_ANGLE + 0.95 * number
            radius = math.sqrt(1 - height**2)
            position = _DISTANCE * np.array([radius * math.cos(angle), radius * math.sin(angle), height])
            pose = look_at(position, np.zeros(3), np.array([0.0, 0.0, 1.0]))
            camera = Camera.with_fov(pose, _FOV, recipe.side, recipe.side)
            frames.append(Frame(f"r_{index}", camera, functools.partial(_render, tables, camera)))
        splits[split] = frames
    return Scene("built-in", splits)


def true_surface(name: str, camera: Camera) -> np.ndarray:
    """Return [pixels, 3]: the point seen at each pixel's centre, or NaN. It is the truth for depths and meshes."""
    origins, directions = (part.double().contiguous().numpy() for part in camera_rays(camera))
    points = np.full(origins.shape, np.nan)
    first_hits(tabulate(_RECIPES[name].shapes()), origins, directions, points)
    return points


def surface_points(name: str) -> np.ndarray:
    """Return [N, 3] points that the training views see, like those that structure from motion finds in photos."""
    cameras = [camera.resized(16, 16) for camera in builtin_scene(name).cameras("train")]
    points = np.concatenate([true_surface(name, camera) for camera in cameras])
    return points[np.isfinite(points[:, 0])]


def _render(tables: tuple[np.ndarray, ...], camera: Camera, width: int, height: int) -> np.ndarray:
    rgba = np.zeros((height, width, 4), np.uint8)
    trace(tables, camera.resized(width, height).row(), 2 if width > 100 else 4, rgba)
    return rgba
