"""A small ray tracer: exact intersections, one sun with shadows, a sky, and gloss."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from nerfkit.cameras.camera import CX, CY, FX, FY
from nerfkit.compute.jit import stage
from nerfkit.compute.structs import by_pointer
from nerfkit.data.builtin.shapes import CHECKS, CUBE, DISC, PLANKS, SPHERE, STRIPES, TUBE, WAVES

Array = np.ndarray
Vector = tuple[float, float, float]

_SUN = (0.48, 0.36, 0.8)
_SKY = (0.75, 0.86, 1.0)
_MISS = 1e30
_TILE, _SUN_CELLS = 8, 48  # shapes are listed by tiles of an image, and by cells across the sun's rays
_EPSILON = 1e-4  # a shadow ray starts this far out, so that it does not hit its own surface


class _Shapes(NamedTuple):
    """What `tabulate` gives."""

    kinds: Array
    maps: Array
    cuts: Array
    bounds: Array
    materials: Array


class _Cells(NamedTuple):
    """For each cell of a grid on a plane, the shapes that may cover it."""

    starts: Array  # [rows, columns] where its list begins in `shapes`
    counts: Array
    shapes: Array
    mapping: Array  # [3, 4] from the scene to the grid, where that is affine


def trace(tables: tuple[Array, ...], camera: Array, grid: int, rgba: Array) -> None:
    """Fill a zeroed image, with `grid` x `grid` rays for each pixel. `camera` is a `Camera.row`."""
    corners = tables[3][:, list(itertools.product((0, 1), repeat=3)), range(3)]  # [shapes, 8, 3]
    pose = camera[:FX].reshape(3, 4)
    x, y, z = np.moveaxis((corners - pose[:, 3]) @ pose[:, :3], 2, 0)
    pixels = np.dstack([camera[CX] - camera[FX] * x / z, camera[CY] + camera[FY] * y / z])
    pixels[z.max(axis=1) >= 0, :2] = [
        [-_MISS],
        [_MISS],
    ]  # a shape that reaches behind the camera may be anywhere
    in_view = _cells(pixels / _TILE, [-(-size // _TILE) for size in rgba.shape[:2]], np.zeros((3, 4)))

    axes = np.linalg.svd([_SUN])[2][::-1]  # the first two are across the sun's rays
    low, size = (corners @ axes.T).min(axis=(0, 1)), np.ptp(corners @ axes.T, axis=(0, 1))
    mapping = np.column_stack([axes, -low]) * (_SUN_CELLS / size)[:, None]
    in_sun = _cells((corners @ mapping[:, :3].T + mapping[:, 3])[..., :2], [_SUN_CELLS] * 2, mapping)
    _trace(by_pointer(_Shapes(*tables)), by_pointer(in_view), by_pointer(in_sun), pose, camera, grid, rgba)


def _cells(corners: Array, shape: list[int], mapping: Array) -> _Cells:
    """List the shapes in each cell, from the [shapes, 8, 2] columns and rows of their boxes' corners."""
    low, high = corners.min(axis=1).T, corners.max(axis=1).T
    rows, columns = (np.arange(size)[:, None] for size in shape)
    covers = (
        ((low[1] <= rows + 1) & (rows <= high[1]))[:, None] & (low[0] <= columns + 1) & (columns <= high[0])
    )
    counts = covers.sum(axis=2)
    return _Cells(
        counts.cumsum().reshape(shape) - counts, counts, np.flatnonzero(covers) % len(corners), mapping
    )


@stage
def _trace(
    shapes: _Shapes, in_view: _Cells, in_sun: _Cells, pose: Array, camera: Array, grid: int, rgba: Array
) -> None:
    fx, fy, cx, cy = camera[FX], camera[FY], camera[CX], camera[CY]
    origin = (pose[0, 3], pose[1, 3], pose[2, 3])
    for row in range(rgba.shape[0]):
        for column in range(rgba.shape[1]):
            left, top = (column - cx) / fx, (row - cy) / fy
            total = (0.0, 0.0, 0.0)
            hits = 0
            for sub in range(grid * grid if in_view.counts[row // _TILE, column // _TILE] else 0):
                x, y = left + (sub % grid + 0.5) / grid / fx, top + (sub // grid + 0.5) / grid / fy
                direction = _unit(_apply(pose, (x, -y, -1.0), 0.0))
                t, shape, normal = _nearest(shapes, in_view, row // _TILE, column // _TILE, origin, direction)
                if shape >= 0:
                    point = _along(origin, direction, t)
                    u, v, _ = _apply(in_sun.mapping, point, 1.0)
                    cell = min(int(v), _SUN_CELLS - 1), min(int(u), _SUN_CELLS - 1)
                    lit = _dot(normal, _SUN) > 0 and _nearest(shapes, in_sun, *cell, point, _SUN)[1] < 0
                    total = _along(
                        total, _colour(shapes.materials[shape], point, normal, direction, lit), 1.0
                    )
                    hits += 1
            if hits:
                for channel in range(3):
                    rgba[row, column, channel] = round(255 * total[channel] / hits)
                rgba[row, column, 3] = round(255 * hits / (grid * grid))


@stage
def _nearest(
    shapes: _Shapes, cells: _Cells, row: int, column: int, o: Vector, d: Vector
) -> tuple[float, int, Vector]:
    """Return the first hit's distance in a cell, its shape (-1 for none), and the unit normal on the ray's side."""
    bounds, maps = shapes.bounds, shapes.maps
    best = _MISS
    found = -1
    normal = (0.0, 0.0, 1.0)
    inverse = (1 / (d[0] + 1e-30), 1 / (d[1] + 1e-30), 1 / (d[2] + 1e-30))
    for index in range(cells.counts[row, column]):
        shape = cells.shapes[cells.starts[row, column] + index]
        enter, leave = 0.0, best
        for axis in range(3):
            a = (bounds[shape, 0, axis] - o[axis]) * inverse[axis]
            b = (bounds[shape, 1, axis] - o[axis]) * inverse[axis]
            enter, leave = max(enter, min(a, b)), min(leave, max(a, b))
        if enter <= leave:
            local_o, local_d = _apply(maps[shape], o, 1.0), _apply(maps[shape], d, 0.0)
            distance, local = _hit(shapes.kinds[shape], shapes.cuts[shape], local_o, local_d)
            if distance < best:
                best = distance
                found = shape
                normal = _unit(_apply_transposed(maps[shape], local))
    return best, found, _along((0.0, 0.0, 0.0), normal, -math.copysign(1.0, _dot(normal, d)))


@stage
def _hit(kind: int, cut: Array, o: Vector, d: Vector) -> tuple[float, Vector]:
    """Return where a ray meets a unit shape, and the normal there, in the shape's coordinates."""
    if kind in (SPHERE, TUBE):
        round_z = 1.0 if kind == SPHERE else 0.0
        flat_o, flat_d = (o[0], o[1], o[2] * round_z), (d[0], d[1], d[2] * round_z)
        a, b, c = _dot(flat_d, flat_d), _dot(flat_o, flat_d), _dot(flat_o, flat_o) - 1
        if b * b > a * c:
            for sign in (-1.0, 1.0):
                t = (-b + sign * math.sqrt(b * b - a * c)) / a
                p = _along(o, d, t)
                inside = cut[0, 0] <= p[0] <= cut[1, 0] and cut[0, 1] <= p[1] <= cut[1, 1]
                if t > _EPSILON and inside and cut[0, 2] <= p[2] <= cut[1, 2]:
                    return t, (p[0], p[1], p[2] * round_z)
    elif kind == CUBE:
        for axis in range(3):
            t = (-math.copysign(1.0, d[axis]) - o[axis]) / d[axis]
            p = _along(o, d, t)
            if t > _EPSILON and abs(p[(axis + 1) % 3]) <= 1 and abs(p[(axis + 2) % 3]) <= 1:
                return t, (1.0 if axis == 0 else 0.0, 1.0 if axis == 1 else 0.0, 1.0 if axis == 2 else 0.0)
    else:
        t = -o[2] / d[2]
        x, y, _ = _along(o, d, t)
        if t > _EPSILON and (x * x + y * y <= 1 if kind == DISC else min(x, y) >= 0 and x + y <= 1):
            return t, (0.0, 0.0, 1.0)
    return _MISS, (0.0, 0.0, 1.0)


@stage
def _colour(material: Array, point: Vector, normal: Vector, direction: Vector, lit: bool) -> Vector:
    gloss, pattern = material[3], material[4]  # the columns are the fields of `Material`, flattened
    u, v, w = point[0] * material[8], point[1] * material[9], point[2] * material[10]
    mix = 0.0
    if pattern == STRIPES:
        mix = 1.0 if _fraction(u + v + w + 0.25) < 0.5 else 0.0
    elif pattern == CHECKS:
        mix = 1.0 if (_fraction(u) < 0.5) != (_fraction(v + w) < 0.5) else 0.0
    elif pattern == PLANKS:
        stagger = _fraction(math.floor(v + w) * 0.382)
        mix = (
            1.0
            if _fraction(v + w) < 0.18 or (material[8] > 0 and _fraction(u + stagger) < 0.04)
            else 0.35 * stagger
        )
    elif pattern == WAVES:
        phase = 2 * math.pi * (u + 0.35 * math.sin(math.pi * v) + 0.4 * v)
        mix = _cube(0.5 + 0.5 * math.sin(phase))
        normal = _unit(_along(normal, (1.0, 0.5, 0.0), 0.13 * math.cos(phase)))

    facing = -_dot(direction, normal)
    reflected = _along(direction, normal, 2 * facing)
    diffuse = 0.5 + 0.12 * normal[2] + (0.5 * max(0.0, _dot(normal, _SUN)) if lit else 0.0)
    glint = _cube(max(0.0, _dot(reflected, _SUN))) if lit else 0.0
    specular = gloss * _cube(_cube(glint)) * glint  # its 30th power
    sheen = gloss * (0.08 + 0.6 * _cube(1 - abs(facing))) * (0.5 + 0.5 * reflected[2])
    to_second = material[5] - material[0], material[6] - material[1], material[7] - material[2]
    albedo = _along((material[0], material[1], material[2]), to_second, mix)
    r, g, b = _along(_along((specular, specular, specular), albedo, diffuse), _SKY, sheen)
    return min(r, 1.0), min(g, 1.0), min(b, 1.0)


@stage
def _cube(x: float) -> float:
    return x * x * x


@stage
def _fraction(x: float) -> float:
    return x - math.floor(x)


@stage
def _dot(a: Vector, b: Vector) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@stage
def _along(start: Vector, step: Vector, amount: float) -> Vector:
    return start[0] + step[0] * amount, start[1] + step[1] * amount, start[2] + step[2] * amount


@stage
def _unit(a: Vector) -> Vector:
    return _along((0.0, 0.0, 0.0), a, 1 / math.sqrt(_dot(a, a)))


@stage
def _apply(m: Array, a: Vector, weight: float) -> Vector:
    """Apply a [3, 4] affine map to a point (`weight` 1) or a direction (0)."""
    return (
        m[0, 0] * a[0] + m[0, 1] * a[1] + m[0, 2] * a[2] + m[0, 3] * weight,
        m[1, 0] * a[0] + m[1, 1] * a[1] + m[1, 2] * a[2] + m[1, 3] * weight,
        m[2, 0] * a[0] + m[2, 1] * a[1] + m[2, 2] * a[2] + m[2, 3] * weight,
    )


@stage
def _apply_transposed(m: Array, a: Vector) -> Vector:
    return (
        m[0, 0] * a[0] + m[1, 0] * a[1] + m[2, 0] * a[2],
        m[0, 1] * a[0] + m[1, 1] * a[1] + m[2, 1] * a[2],
        m[0, 2] * a[0] + m[1, 2] * a[1] + m[2, 2] * a[2],
    )


def first_hits(tables: tuple[Array, ...], origins: Array, directions: Array, points: Array) -> None:
    """Fill in where [R, 3] rays meet a shape, and leave the rows of the others as they are."""
    everywhere = _cells(np.zeros((len(tables[0]), 8, 2)), [1, 1], np.zeros((3, 4)))
    _first_hits(by_pointer(_Shapes(*tables)), by_pointer(everywhere), origins, directions, points)


@stage
def _first_hits(
    shapes: _Shapes, everywhere: _Cells, origins: Array, directions: Array, points: Array
) -> None:
    for ray in range(len(origins)):
        origin = origins[ray, 0], origins[ray, 1], origins[ray, 2]
        direction = _unit((directions[ray, 0], directions[ray, 1], directions[ray, 2]))
        distance, shape, _ = _nearest(shapes, everywhere, 0, 0, origin, direction)
        if shape >= 0:
            points[ray, 0], points[ray, 1], points[ray, 2] = _along(origin, direction, distance)
