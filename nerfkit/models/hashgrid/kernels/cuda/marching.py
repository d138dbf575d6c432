"""Each ray's path, and the steps along it that fall in occupied cells.

A row of `rays` has RAY_COLUMNS, and a row of `paths` is a ray's `reference.marching.Paths`.

R  rays      S  slots for each ray's steps
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from nerfkit.compute.graphs import bucket
from nerfkit.compute.triton_language import Ptr, Val, cell_of, constants, kernel, load3, programs, store3
from nerfkit.rays.kernels import types

from ..types import Marching
from .layout import CENTRE, FAR, LOW, NEAR, RADIUS, SIDE, SIZES, SPACING, VIEW

ORIGIN, DIRECTION, JITTER, RAY_ROW = constants(types, "ORIGIN DIRECTION JITTER RAY_COLUMNS")
A, B, C, E, U0, DU, STEPS, ROW = map(tl.constexpr, (0, 3, 6, 9, 10, 11, 12, 16))  # of a path
RAY_BLOCK = tl.constexpr(128)
"""Tables of rays hold a multiple of this many."""
_RAYS, _STEPS = tl.constexpr(4), tl.constexpr(32)  # for one warp, whose sums need no shared memory


def max_steps(shape: torch.Size, marching: Marching) -> int:
    """Return the most steps that a ray can take. A contracted one has at most 4 radii of speed, over a range of 2."""
    length = 8 * marching.radius or math.hypot(*shape) * marching.side
    return math.ceil(length / marching.spacing) + 1


class MarchedRays(NamedTuple):
    rays: Tensor  # [R, RAY_COLUMNS], padded to whole blocks with rays that take no steps
    paths: Tensor  # [R, ROW]
    views: Tensor  # [R, VIEW] the encoded directions
    steps: Tensor  # [R, S] int32: those that fall in occupied cells, near to far
    counts: Tensor  # [R] int32
    order: Tensor  # [R] the rays with the most steps first, so that those of a block finish together


def march(rays: Tensor, cells: Tensor, integers: Tensor, floats: Tensor, slots: int) -> MarchedRays:
    rows = bucket(len(rays), int(RAY_BLOCK))
    padded = F.pad(rays, (0, 0, 0, rows - len(rays))).contiguous()
    paths, views = rays.new_empty(rows, int(ROW)), rays.new_empty(rows, int(VIEW))
    _plan[(programs(rows, RAY_BLOCK),)](padded, integers, floats, paths, views, len(rays))
    steps, counts = rays.new_empty(rows, slots, dtype=torch.int32), rays.new_empty(rows, dtype=torch.int32)
    grid = (programs(rows, _RAYS),)
    _march[grid](paths, cells.view(torch.uint8), integers, floats, steps, counts, slots, num_warps=1)
    order = counts.clamp(max=255).byte().argsort(descending=True, stable=True)  # a radix sort of one pass
    return MarchedRays(padded, paths, views, steps, counts, order)


@triton.jit
def load_path(rows: Ptr) -> Val:
    return load3(rows + A), load3(rows + B), load3(rows + C), load3(rows + E)


@triton.jit
def point_at(path: Val, step: Val) -> Val:
    a, b, c, rest = path
    u = rest[1] + rest[2] * step.to(tl.float32)
    shrink = 1 / (1 + rest[0] * u * u)
    x = ((c[0] * u + b[0]) * u + a[0]) * shrink
    y = ((c[1] * u + b[1]) * u + a[1]) * shrink
    z = ((c[2] * u + b[2]) * u + a[2]) * shrink
    return x, y, z


@kernel
def _plan(rays: Ptr, integers: Ptr, floats: Ptr, paths: Ptr, views: Ptr, count: tl.int32) -> None:
    ray = tl.program_id(0) * RAY_BLOCK + tl.arange(0, RAY_BLOCK)
    row, rows = rays + ray * RAY_ROW, paths + ray * ROW
    x, y, z = load3(row + DIRECTION)
    length = tl.maximum(tl.sqrt(x * x + y * y + z * z), 1e-20)
    if tl.load(floats + RADIUS) != 0:
        u0, du, steps = _curved(row, floats, length, rows)
    else:
        u0, du, steps = _straight(row, integers, floats, length, rows)
    shift = tl.load(row + JITTER)
    tl.store(rows + U0, u0 + shift * du)
    tl.store(rows + DU, du)
    marches = (ray < count) & (steps > shift) & (steps < 1e7)  # false for a NaN
    tl.store(rows + STEPS, tl.where(marches, tl.ceil(steps - shift), 0.0))
    _encode_view(x / length, y / length, z / length, views + ray * VIEW)


@triton.jit
def _straight(row: Ptr, integers: Ptr, floats: Ptr, length: Val, rows: Ptr) -> Val:
    zeros = tl.zeros_like(length)
    enter = zeros + tl.load(floats + NEAR)
    leave = zeros + tl.load(floats + FAR)
    step = tl.load(floats + SPACING) / length
    for axis in tl.static_range(3):
        start = tl.load(row + ORIGIN + axis) - tl.load(floats + LOW + axis)
        heading = tl.load(row + DIRECTION + axis)
        inverse = 1 / tl.where(heading == 0, 1e-20, heading)  # avoids 0 / 0 on a face
        extent = tl.load(integers + SIZES + axis).to(tl.float32) * tl.load(floats + SIDE)
        enter = tl.maximum(enter, tl.minimum(-start * inverse, (extent - start) * inverse))
        leave = tl.minimum(leave, tl.maximum(-start * inverse, (extent - start) * inverse))
    for axis in tl.static_range(3):
        start = tl.load(row + ORIGIN + axis) - tl.load(floats + LOW + axis)
        heading = tl.load(row + DIRECTION + axis)
        tl.store(rows + A + axis, start + tl.minimum(enter, leave) * heading)
        tl.store(rows + B + axis, step * heading)
        tl.store(rows + C + axis, zeros)
    tl.store(rows + E, zeros)
    return zeros, zeros + 1, (leave - enter) / step


@triton.jit
def _curved(row: Ptr, floats: Ptr, length: Val, rows: Ptr) -> Val:
    radius = tl.load(floats + RADIUS)
    origin = load3(row)
    centre = load3(floats + CENTRE)
    direction = load3(row + DIRECTION)
    x = (origin[0] - centre[0]) / radius
    y = (origin[1] - centre[1]) / radius
    z = (origin[2] - centre[2]) / radius
    heading = direction[0] / length, direction[1] / length, direction[2] / length
    closest = -(x * heading[0] + y * heading[1] + z * heading[2])
    nearest = x + closest * heading[0], y + closest * heading[1], z + closest * heading[2]
    height = tl.sqrt(1 + nearest[0] * nearest[0] + nearest[1] * nearest[1] + nearest[2] * nearest[2])
    bend, speed = (height - 1) / (height + 1), 4 * radius * height / (height + 1)
    for axis in tl.static_range(3):
        apex = 2 * radius * nearest[axis] / (height + 1)
        low = tl.load(floats + LOW + axis)
        tl.store(rows + A + axis, apex - low)
        tl.store(rows + B + axis, speed * heading[axis])
        tl.store(rows + C + axis, -apex - bend * low)
    tl.store(rows + E, bend)
    near = tl.load(floats + NEAR) * length / radius - closest
    far = tl.load(floats + FAR) * length / radius - closest
    far = tl.minimum(far, 1e15)  # its square must be finite
    enter = near / (height + tl.sqrt(height * height + near * near))
    leave = far / (height + tl.sqrt(height * height + far * far))
    step = tl.load(floats + SPACING) / speed
    return enter, step, (leave - enter) / step


@triton.jit
def _encode_view(x: Val, y: Val, z: Val, rows: Ptr) -> None:
    xx, yy, zz = x * x, y * y, z * z
    every = x == x  # the mask that `store3` needs
    tl.store(rows, 1.0)
    store3(rows + 1, x, y, z, every)
    store3(rows + 4, 2 * x * y, 2 * y * z, 2 * x * z, every)
    store3(rows + 7, xx - yy, 1.5 * zz - 0.5, x * (xx - 3 * yy), every)
    store3(rows + 10, y * (3 * xx - yy), 5 * x * y * z, 2.5 * z * (xx - yy), every)
    store3(rows + 13, z * (2.5 * zz - 1.5), x * (3.75 * zz - 0.75), y * (3.75 * zz - 0.75), every)


@kernel
def _march(
    paths: Ptr, cells: Ptr, integers: Ptr, floats: Ptr, steps: Ptr, counts: Ptr, slots: tl.int32
) -> None:
    ray = tl.program_id(0) * _RAYS + tl.arange(0, _RAYS)[:, None]
    path = load_path(paths + ray * ROW)
    length = tl.load(paths + ray * ROW + STEPS).to(tl.int32)
    sizes = load3(integers + SIZES)
    scale = 1 / tl.load(floats + SIDE)
    size_x, size_y, size_z = sizes[0].to(tl.int32), sizes[1].to(tl.int32), sizes[2].to(tl.int32)
    found = tl.zeros([_RAYS, 1], tl.int32)
    longest = tl.max(length)
    start = 0
    while start < longest:
        step = start + tl.arange(0, _STEPS)[None, :]
        x, y, z = point_at(path, step)
        cell = cell_of(x * scale, y * scale, z * scale, size_x, size_y, size_z)
        held = tl.load(cells + cell, step < length, 0).to(tl.int32)
        rank = found + tl.cumsum(held, 1) - 1
        tl.store(steps + ray * slots + rank, step, (held != 0) & (rank < slots))
        found += tl.sum(held, 1, keep_dims=True)
        start += _STEPS
    tl.store(counts + ray, tl.minimum(found, slots))
