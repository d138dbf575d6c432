"""Which samples are evaluated, packing them, and the hierarchical resampling.

R  rays      S  samples on each      K  added samples      P  probes of each sample      N  packed samples
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nerfkit.cameras.rays import Rays
from nerfkit.compute.triton_language import Ptr, Val, cell_of, kernel, load3, programs, row_sum
from nerfkit.rays import sampling

_FLOOR = tl.constexpr(sampling.FLOOR)
_TILE = 512  # samples in one program


class Packed(NamedTuple):
    rows: Tensor  # [R, S] int32: each sample's, or -1
    points: Tensor  # [N, 4] the network's coordinates, and 0 in unused rows
    views: Tensor  # [N, 3]


def tile(rays: int, samples: int) -> tuple[tuple[int], int, int]:
    """Return the launch grid, and the rays and the padded samples of one program."""
    padded = 1 << (samples - 1).bit_length()
    block = max(1, _TILE // padded)
    return (programs(rays, block),), block, padded


def occupied(cells: Tensor, low: Tensor, side: float, rays: Rays, probes: Tensor) -> Tensor:
    """Return [R, S] bool, as `rays.sampling.occupied` does. Each ray's [P, S] probes must be contiguous."""
    count, each, samples = probes.shape
    kept = cells.new_empty(count, samples)
    launch, *block = tile(count, samples)
    origins, directions = (part.contiguous() for part in rays)
    tensors = origins, directions, probes, cells.view(torch.uint8), low, kept.view(torch.uint8)
    _occupied[launch](*tensors, 1 / side, *cells.shape, probes.stride(0), each, count, samples, *block)
    return kept


def pack(rays: Rays, views: Tensor, depths: Tensor, kept: Tensor, ends: Tensor, capacity: int) -> Packed:
    """Pack the kept samples. `ends` is the running sum of their counts. A ray that ends past `capacity` is left out."""
    rows = torch.empty_like(depths, dtype=torch.int32)
    kept = kept.view(torch.uint8)
    packed = Packed(rows, depths.new_zeros(capacity, 4), depths.new_zeros(capacity, 3))
    launch, *block = tile(*depths.shape)
    _pack[launch](*rays, views, depths, kept, ends, *packed, capacity, *depths.shape, *block)
    return packed


def resample(depths: Tensor, weights: Tensor, uniform: Tensor) -> Tensor:
    """Turn [R, K] uniform numbers into [R, K] depths, as `rays.sampling.importance_depths` does."""
    count, samples = depths.shape
    added = uniform.shape[1]
    out, cdf = depths.new_empty(count, added), depths.new_empty(count, samples)
    launch, *block = tile(count, max(samples, added))
    inputs = (part.contiguous() for part in (depths, weights, uniform))
    _resample[launch](*inputs, cdf, out, count, samples, added, *block)
    return out


@triton.jit
def tile_indices(rays: Val, samples: Val, RAYS: tl.constexpr, SAMPLES: tl.constexpr) -> Val:
    """Return a program's rays and samples, and masks of the samples and of the rays that are not padding."""
    ray, sample = tl.program_id(0) * RAYS + tl.arange(0, RAYS)[:, None], tl.arange(0, SAMPLES)[None, :]
    return tl.minimum(ray, rays - 1), sample, (ray < rays) & (sample < samples), ray < rays


@kernel
def _occupied(
    origins: Ptr,
    directions: Ptr,
    probes: Ptr,
    cells: Ptr,
    low: Ptr,
    kept: Ptr,
    scale: tl.float32,
    size_x: tl.int32,
    size_y: tl.int32,
    size_z: tl.int32,
    stride: tl.int32,
    each: tl.int32,
    rays: tl.int32,
    samples: tl.int32,
    RAYS: tl.constexpr,
    SAMPLES: tl.constexpr,
) -> None:
    ray, sample, live, _ = tile_indices(rays, samples, RAYS, SAMPLES)
    origin, heading, corner = load3(origins + 3 * ray), load3(directions + 3 * ray), load3(low)
    held = live & (sample < 0)
    probe = 0
    while probe < each:
        depth = tl.load(probes + ray * stride + probe * samples + sample, live, 0.0)
        x = (origin[0] - corner[0] + heading[0] * depth) * scale
        y = (origin[1] - corner[1] + heading[1] * depth) * scale
        z = (origin[2] - corner[2] + heading[2] * depth) * scale
        held = held | (tl.load(cells + cell_of(x, y, z, size_x, size_y, size_z), live, 0) != 0)
        probe += 1
    tl.store(kept + ray * samples + sample, held.to(tl.uint8), live)


@kernel
def _pack(
    origins: Ptr,
    directions: Ptr,
    views: Ptr,
    depths: Ptr,
    kept: Ptr,
    ends: Ptr,
    rows: Ptr,
    points: Ptr,
    packed_views: Ptr,
    capacity: tl.int32,
    rays: tl.int32,
    samples: tl.int32,
    RAYS: tl.constexpr,
    SAMPLES: tl.constexpr,
) -> None:
    ray, sample, live, _ = tile_indices(rays, samples, RAYS, SAMPLES)
    places = ray * samples + sample
    end = tl.load(ends + ray)
    held, depth = tl.load(kept + places, live, 0).to(tl.int32), tl.load(depths + places, live, 0.0)
    row = end - tl.cumsum(held, 1, reverse=True)
    stays = (held != 0) & (end <= capacity)
    tl.store(rows + places, tl.where(stays, row, -1), live)
    for axis in tl.static_range(3):
        point = tl.load(origins + 3 * ray + axis) + tl.load(directions + 3 * ray + axis) * depth
        tl.store(points + 4 * row + axis, point, stays)
        tl.store(packed_views + 3 * row + axis, tl.load(views + 3 * ray + axis), stays)
    tl.store(points + 4 * row + 3, depth, stays)


@kernel
def _resample(
    depths: Ptr,
    weights: Ptr,
    uniform: Ptr,
    cdf: Ptr,
    out: Ptr,
    rays: tl.int32,
    samples: tl.int32,
    added: tl.int32,
    RAYS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    ray, column = tl.program_id(0) * RAYS + tl.arange(0, RAYS)[:, None], tl.arange(0, COLUMNS)[None, :]
    start = ray * samples
    inner = (ray < rays) & (column > 0) & (column < samples - 1)
    mass = tl.where(inner, tl.load(weights + start + column, inner, 0.0) + _FLOOR, 0.0)
    mass /= tl.maximum(row_sum(mass), _FLOOR)
    tl.store(cdf + start + column, tl.cumsum(mass, 1), (ray < rays) & (column < samples - 1))
    tl.debug_barrier()  # the search reads what other threads wrote

    live = (ray < rays) & (column < added)
    u = tl.load(uniform + ray * added + column, live, 0.0)
    below = tl.zeros([RAYS, COLUMNS], tl.int32)
    span = samples - 1
    while span > 1:
        later = below + span // 2
        below = tl.where(tl.load(cdf + start + later, live, 0.0) <= u, later, below)
        span -= span // 2
    below, above = start + below, start + tl.minimum(below + 1, samples - 2)
    passed = tl.load(cdf + below, live, 0.0)
    mass = tl.load(cdf + above, live, 0.0) - passed
    low = 0.5 * (tl.load(depths + below, live, 0.0) + tl.load(depths + below + 1, live, 0.0))
    high = 0.5 * (tl.load(depths + above, live, 0.0) + tl.load(depths + above + 1, live, 0.0))
    depth = low + (u - passed) / tl.where(mass < _FLOOR, 1.0, mass) * (high - low)
    tl.store(out + ray * added + column, depth, live)
