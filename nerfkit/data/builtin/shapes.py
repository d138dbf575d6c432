"""The tracer's shapes: unit solids under an affine map, cut by a box in their own coordinates."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nerfkit.cameras.poses import unit

Point = Sequence[float] | np.ndarray

SPHERE, TUBE, CUBE, DISC, TRIANGLE = range(5)
PLAIN, STRIPES, PLANKS, CHECKS, WAVES = range(5)


class Material(NamedTuple):
    colour: Point
    gloss: float = 0.0  # strength of the highlight and of the sky's reflection
    pattern: int = PLAIN
    second: Point = (0, 0, 0)  # the pattern's other colour
    pitch: Point = (0, 0, 0)  # the pattern's repeats per unit, along the world's axes


@dataclass(frozen=True)
class Primitive:
    kind: int
    centre: Point
    axes: np.ndarray  # [3, 3], whose columns are the images of the unit axes
    material: Material
    low: Point = (-1, -1, -1)
    high: Point = (1, 1, 1)


def ellipsoid(centre: Point, radii: Point, material: Material, **cut: Point) -> Primitive:
    """Return an ellipsoid, cut by the shape's `low` and `high` if they are given."""
    return Primitive(SPHERE, centre, np.diag(np.array(radii)), material, **cut)


def ball(centre: Point, radius: float, material: Material) -> Primitive:
    return ellipsoid(centre, (radius,) * 3, material)


def box(centre: Point, half_sides: Point, material: Material) -> Primitive:
    return Primitive(CUBE, centre, np.diag(np.array(half_sides)), material)


def disc(centre: Point, radius_x: float, radius_y: float, material: Material) -> Primitive:
    """Return a horizontal ellipse."""
    return Primitive(DISC, centre, np.diag([radius_x, radius_y, 1e-3]), material)


def rod(start: Point, end: Point, radius: float, material: Material) -> Primitive:
    along = np.subtract(end, start) / 2
    across = unit(np.cross(along, np.eye(3)[np.abs(along).argmin()]))
    axes = np.column_stack([across * radius, np.cross(unit(along), across) * radius, along])
    return Primitive(TUBE, np.add(start, along), axes, material)


def triangle(a: Point, b: Point, c: Point, material: Material) -> Primitive:
    first, second = np.subtract(b, a), np.subtract(c, a)
    axes = np.column_stack([first, second, 1e-3 * unit(np.cross(first, second))])
    return Primitive(TRIANGLE, a, axes, material, low=(0, 0, -1))


def tabulate(shapes: Sequence[Primitive]) -> tuple[np.ndarray, ...]:
    """Return kinds, world-to-shape maps [n, 3, 4], cuts and world bounds [n, 2, 3], and materials [n, 11]."""
    maps, bounds = [], []
    for shape in shapes:
        inverse = np.linalg.inv(shape.axes)
        maps.append(np.column_stack([inverse, -inverse @ np.array(shape.centre)]))
        corners = np.array(list(itertools.product(*zip(shape.low, shape.high, strict=True)))) @ shape.axes.T
        bounds.append(np.array([corners.min(axis=0), corners.max(axis=0)]) + np.array(shape.centre))
    return (
        np.array([shape.kind for shape in shapes], np.int64),
        np.array(maps),
        np.array([(shape.low, shape.high) for shape in shapes], float),
        np.array(bounds),
        np.array([np.hstack(shape.material) for shape in shapes], float),
    )
