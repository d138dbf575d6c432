"""Which samples are evaluated, packing them, and the hierarchical resampling.

R  rays      S  samples on each      K  added samples      P  probes of each sample      N  packed samples
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from nerfkit.cameras.rays import Rays
from nerfkit.kernels.classic_types import Grid
from nerfkit.kernels.cuda.language import Ptr, cell_of, kernel, load3, programs
from nerfkit.kernels.reference import sampling

_FLOOR, _TILE = tl.constexpr(sampling.FLOOR), 512
IF_HELD, ALWAYS = tl.constexpr(1), tl.constexpr(2)  # a ray's `wishes`; 0 is for no samples at all


class Packed(NamedTuple):
    rows: Tensor  # [R, S] int32: each sample's, or -1
    points: Tensor  # [N, 4] the network's coordinates, and 0 in unused rows
    views: Tensor  # [N, 3]


def tile(rays: int, samples: int) -> tuple[tuple[int], int, int]:
    """The launch grid, and the rays and the padded samples of one program."""
    padded = 1 << (samples - 1).bit_length()
    block = max(1, _TILE // padded)
    return (programs(rays, block),), block, padded


def select(rays: Rays, probes: Tensor, grid: Grid, wishes: Tensor) -> tuple[Tensor, Tensor]:
    """[R, P, S] depths -> [R, S] uint8: whether any of a sample's is in an occupied cell; and the [R] counts."""
    count, each, samples = probes.shape
    kept, counts = wishes.new_empty(count, samples), wishes.new_empty(count, dtype=torch.int32)
    launch, *block = tile(count, samples)
    tensors = *rays, probes, grid.cells.view(torch.uint8), grid.low, wishes, kept, counts
    _select[launch](
        *tensors, 1 / grid.side, *grid.cells.shape, probes.stride(0), each, count, samples, *block
    )
    return kept, counts


def pack(
    rays: Rays, views: Tensor, depths: Tensor, kept: Tensor, ends: Tensor, frame: Tensor, capacity: int
) -> Packed:
    """`ends` is the running sum of the counts, and a ray that ends beyond `capacity` is left out.

    `frame` is [4]: the point that the network has at its origin, and its scale.
    """
    packed = Packed(
        torch.empty_like(kept, dtype=torch.int32), *(depths.new_zeros(capacity, n) for n in (4, 3))
    )
    launch, *block = tile(*depths.shape)
    _pack[launch](*rays, views, depths, kept, ends, frame, *packed, capacity, *depths.shape, *block)
    return packed


def resample(depths: Tensor, weights: Tensor, uniform: Tensor) -> Tensor:
    """[R, S], [R, S], [R, K] -> [R, K], as `reference.sampling.importance_depths`."""
    (count, samples), added = depths.shape, uniform.shape[1]
    out, cdf = depths.new_empty(count, added), torch.empty_like(depths)
    launch, *block = tile(count, max(samples, added))
    _resample[launch](depths, weights, uniform.contiguous(), cdf, out, count, samples, added, *block)
    return out


@kernel
def _select(
    origins: Ptr,
    directions: Ptr,
    probes: Ptr,
    cells: Ptr,
    low: Ptr,
    wishes: Ptr,
    kept: Ptr,
    counts: Ptr,
    scale: tl.float32,
    size_x: tl.int32,
    size_y: tl.int32,
    size_z: tl.int32,
    apart: tl.int32,
    each: tl.int32,
    rays: tl.int32,
    samples: tl.int32,
    RAYS: tl.constexpr,
    SAMPLES: tl.constexpr,
) -> None:
    own, sample = tl.program_id(0) * RAYS + tl.arange(0, RAYS)[:, None], tl.arange(0, SAMPLES)[None, :]
    ray, live = tl.minimum(own, rays - 1), (own < rays) & (sample < samples)
    origin, heading, corner = load3(origins + 3 * ray), load3(directions + 3 * ray), load3(low)
    wish, probe = tl.load(wishes + ray), 0
    held = live & (wish == ALWAYS)
    while probe < each:
        depth = tl.load(probes + ray * apart + probe * samples + sample, live, 0.0)
        x = (origin[0] - corner[0] + heading[0] * depth) * scale
        y = (origin[1] - corner[1] + heading[1] * depth) * scale
        z = (origin[2] - corner[2] + heading[2] * depth) * scale
        held = held | (
            tl.load(cells + cell_of(x, y, z, size_x, size_y, size_z), live & (wish == IF_HELD), 0) != 0
        )
        probe += 1
    tl.store(kept + ray * samples + sample, held.to(tl.uint8), live)
    tl.store(counts + ray, tl.sum(held.to(tl.int32), 1, keep_dims=True), own < rays)


@kernel
def _pack(
    origins: Ptr,
    directions: Ptr,
    views: Ptr,
    depths: Ptr,
    kept: Ptr,
    ends: Ptr,
    frame: Ptr,
    rows: Ptr,
    points: Ptr,
    packed_views: Ptr,
    capacity: tl.int32,
    rays: tl.int32,
    samples: tl.int32,
    RAYS: tl.constexpr,
    SAMPLES: tl.constexpr,
) -> None:
    own, sample = tl.program_id(0) * RAYS + tl.arange(0, RAYS)[:, None], tl.arange(0, SAMPLES)[None, :]
    ray, live = tl.minimum(own, rays - 1), (own < rays) & (sample < samples)
    places, end, scale = ray * samples + sample, tl.load(ends + ray), tl.load(frame + 3)
    held, depth = tl.load(kept + places, live, 0).to(tl.int32), tl.load(depths + places, live, 0.0)
    row, stays = end - tl.cumsum(held, 1, reverse=True), (held != 0) & (end <= capacity)
    tl.store(rows + places, tl.where(stays, row, -1), live)
    for axis in tl.static_range(3):
        point = tl.load(origins + 3 * ray + axis) + tl.load(directions + 3 * ray + axis) * depth
        tl.store(points + 4 * row + axis, (point - tl.load(frame + axis)) * scale, stays)
        tl.store(packed_views + 3 * row + axis, tl.load(views + 3 * ray + axis), stays)
    tl.store(points + 4 * row + 3, depth * scale, stays)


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
    start, inner = ray * samples, (ray < rays) & (column > 0) & (column < samples - 1)
    mass = tl.where(inner, tl.load(weights + start + column, inner, 0.0) + _FLOOR, 0.0)
    mass /= tl.maximum(tl.sum(mass, 1, keep_dims=True), _FLOOR)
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
    tl.store(
        out + ray * added + column,
        low + (u - passed) / tl.where(mass < _FLOOR, 1.0, mass) * (high - low),
        live,
    )
