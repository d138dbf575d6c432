"""A small ray tracer: exact intersections, one sun with shadows, a sky, and gloss."""

import math

import numpy as np

from nerfkit.cameras.camera import CX, CY, FX, FY
from nerfkit.compute.jit import kernel, stage
from nerfkit.data.builtin.shapes import CHECKS, CUBE, DISC, PLANKS, SPHERE, STRIPES, TUBE, WAVES

Array = np.ndarray
Vector = tuple[float, float, float]

_SUN = (0.48, 0.36, 0.8)
_SKY = (0.75, 0.86, 1.0)
_MISS = 1e30
_EPSILON = 1e-4  # a shadow ray starts this far out, so that it does not hit its own surface


@kernel
def trace(tables: tuple[Array, ...], camera: Array, grid: int, rgba: Array) -> None:
    """Fill a zeroed image, with `grid` x `grid` rays for each pixel. `camera` is a `Camera.row`."""
    kinds, maps, cuts, bounds, materials = tables
    pose = camera[:FX].reshape(3, 4)
    fx, fy, cx, cy = camera[FX], camera[FY], camera[CX], camera[CY]
    origin = (pose[0, 3], pose[1, 3], pose[2, 3])
    everything = np.arange(len(kinds))
    nearby = np.empty(len(kinds), np.int64)
    rects = _screen_bounds(bounds, pose, origin)
    for row in range(rgba.shape[0]):
        for column in range(rgba.shape[1]):
            left, top = (column - cx) / fx, (row - cy) / fy
            count = 0
            for shape in everything:
                x0, x1, y0, y1 = rects[shape, 0], rects[shape, 1], rects[shape, 2], rects[shape, 3]
                if x0 < left + 1 / fx and left < x1 and y0 < top + 1 / fy and top < y1:
                    nearby[count] = shape
                    count += 1
            total = (0.0, 0.0, 0.0)
            hits = 0
            for sub in range(grid * grid if count else 0):
                x, y = left + (sub % grid + 0.5) / grid / fx, top + (sub // grid + 0.5) / grid / fy
                direction = _unit(_apply(pose, (x, -y, -1.0), 0.0))
                t, shape, normal = _nearest(kinds, maps, cuts, bounds, nearby, count, origin, direction)
                if shape >= 0:
                    point = _along(origin, direction, t)
                    lit = _dot(normal, _SUN) > 0 and (
                        _nearest(kinds, maps, cuts, bounds, everything, len(kinds), point, _SUN)[1] < 0
                    )
                    total = _along(total, _colour(materials[shape], point, normal, direction, lit), 1.0)
                    hits += 1
            if hits:
                for channel in range(3):
                    rgba[row, column, channel] = round(255 * total[channel] / hits)
                rgba[row, column, 3] = round(255 * hits / grid**2)


@kernel
def _screen_bounds(bounds: Array, pose: Array, origin: Vector) -> Array:
    """Return each shape's min and max x, then y, on the image plane at depth 1."""
    rects = np.empty((len(bounds), 4))
    for shape in range(len(bounds)):
        x0, x1, y0, y1 = _MISS, -_MISS, _MISS, -_MISS
        for corner in range(8):
            i, j, k = corner & 1, corner >> 1 & 1, corner >> 2
            point = bounds[shape, i, 0], bounds[shape, j, 1], bounds[shape, k, 2]
            x, y, z = _apply_transposed(pose, _along(point, origin, -1.0))
            x0, x1, y0, y1 = min(x0, x / -z), max(x1, x / -z), min(y0, y / z), max(y1, y / z)
            if z >= 0:  # a shape that reaches behind the camera may be seen anywhere
                x0, x1, y0, y1 = -_MISS, _MISS, -_MISS, _MISS
        rects[shape, 0], rects[shape, 1], rects[shape, 2], rects[shape, 3] = x0, x1, y0, y1
    return rects


@stage
def _nearest(
    kinds: Array, maps: Array, cuts: Array, bounds: Array, shapes: Array, count: int, o: Vector, d: Vector
) -> tuple[float, int, Vector]:
    """Return the first hit's distance, its shape (-1 for none), and the unit normal on the ray's side."""
    best = _MISS
    found = -1
    normal = (0.0, 0.0, 1.0)
    inverse = (1 / (d[0] + 1e-30), 1 / (d[1] + 1e-30), 1 / (d[2] + 1e-30))
    for index in range(count):
        shape = shapes[index]
        enter, leave = 0.0, best
        for axis in range(3):
            a = (bounds[shape, 0, axis] - o[axis]) * inverse[axis]
            b = (bounds[shape, 1, axis] - o[axis]) * inverse[axis]
            enter, leave = max(enter, min(a, b)), min(leave, max(a, b))
        if enter <= leave:
            local_o, local_d = _apply(maps[shape], o, 1.0), _apply(maps[shape], d, 0.0)
            distance, local = _hit(kinds[shape], cuts[shape], local_o, local_d)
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
        mix = 1.0 if (u + v + w + 0.25) % 1 < 0.5 else 0.0
    elif pattern == CHECKS:
        mix = 1.0 if (u % 1 < 0.5) != ((v + w) % 1 < 0.5) else 0.0
    elif pattern == PLANKS:
        stagger = math.floor(v + w) * 0.382 % 1
        mix = 1.0 if (v + w) % 1 < 0.18 or (material[8] > 0 and (u + stagger) % 1 < 0.04) else 0.35 * stagger
    elif pattern == WAVES:
        phase = 2 * math.pi * (u + 0.35 * math.sin(math.pi * v) + 0.4 * v)
        mix = (0.5 + 0.5 * math.sin(phase)) ** 3
        normal = _unit(_along(normal, (1.0, 0.5, 0.0), 0.13 * math.cos(phase)))

    facing = -_dot(direction, normal)
    reflected = _along(direction, normal, 2 * facing)
    diffuse = 0.5 + 0.12 * normal[2] + (0.5 * max(0.0, _dot(normal, _SUN)) if lit else 0.0)
    specular = gloss * max(0.0, _dot(reflected, _SUN)) ** 30 if lit else 0.0
    sheen = gloss * (0.08 + 0.6 * (1 - abs(facing)) ** 3) * (0.5 + 0.5 * reflected[2])
    to_second = material[5] - material[0], material[6] - material[1], material[7] - material[2]
    albedo = _along((material[0], material[1], material[2]), to_second, mix)
    r, g, b = _along(_along((specular, specular, specular), albedo, diffuse), _SKY, sheen)
    return min(r, 1.0), min(g, 1.0), min(b, 1.0)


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


@kernel
def first_hits(tables: tuple[Array, ...], origins: Array, directions: Array, points: Array) -> None:
    """Fill in where [R, 3] rays meet a shape, and leave the rows of the others as they are."""
    kinds, maps, cuts, bounds, _ = tables
    everything = np.arange(len(kinds))
    for ray in range(len(origins)):
        origin = origins[ray, 0], origins[ray, 1], origins[ray, 2]
        direction = _unit((directions[ray, 0], directions[ray, 1], directions[ray, 2]))
        distance, shape, _ = _nearest(kinds, maps, cuts, bounds, everything, len(kinds), origin, direction)
        if shape >= 0:
            points[ray, 0], points[ray, 1], points[ray, 2] = _along(origin, direction, distance)
