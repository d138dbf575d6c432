"""Finding the samples that count in an image, and packing samples.

One kernel encodes, finds densities and thins, a few samples from each of a few rays at a time. So a ray stops when its
transmittance is spent, and the many samples that are evaluated and dropped never reach memory.

R  rays      K  slots for each ray's kept samples      N  packed samples
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nerfkit.compute import triton_language as language
from nerfkit.compute.triton_language import Ptr, Val, dot_kernel, kernel, programs, row_sum, store3

from .. import types
from ..types import HashNet, Marching
from .encoding import PackedSamples, features_at
from .layout import FEATURES, GEOMETRY, KEPT_BLOCK, LEVELS, MIN_TRANSMITTANCE, MIN_WEIGHT, THICKNESS, WIDTH
from .marching import JITTER, RAY_ROW, ROW, MarchedRays, load_path, point_at
from .network import FIRST, SECOND, matrix, product, relu

ALONG = tl.constexpr(8)  # samples of each ray that are evaluated at a time
_PACKED_RAYS = tl.constexpr(16)
_LOGIT_LIMIT = tl.constexpr(types.LOGIT_LIMIT)
OPAQUE = tl.constexpr(30.0)
"""A greater optical thickness looks the same, and would swamp the running sum that it is added to."""
TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


class Chosen(NamedTuple):
    steps: Tensor  # [R, K]
    thickness: Tensor  # [R, K]
    counts: Tensor  # [R] int32
    ends: Tensor  # [R] int32: their running sum
    evaluated: Tensor  # [R] int32


def max_kept(marching: Marching, max_steps: int) -> int:
    """Return a bound on the samples that one ray keeps, in whole blocks.

    A sample of thickness up to 1 counts for at most 1.6 times its weight over `min_weight`. A thicker one takes a
    factor of e from the transmittance. Training's roulette adds at most ten times `min_transmittance` to the weights.
    """
    cutoff = marching.min_transmittance
    bound = (1.6 + 10 * cutoff) / marching.min_weight - math.log(cutoff) + 2
    return programs(math.ceil(min(bound, max_steps)), KEPT_BLOCK) * int(KEPT_BLOCK)


def block_for(device: torch.device, dtype: torch.dtype) -> tuple[int, int]:
    """Return the rays and the warps of a block that traces.

    With a thread for each sample, none repeats another's work. Products outside the tensor cores need more registers.
    """
    return (16, 4) if language.has_tensor_cores(device) and dtype != torch.float32 else (8, 8)


def choose(net: HashNet, marched: MarchedRays, floats: Tensor, slots: int, dtype: torch.dtype) -> Chosen:
    steps, thickness = (floats.new_empty(len(marched.rays), slots) for _ in range(2))
    counts, evaluated = (torch.empty_like(marched.counts) for _ in range(2))
    block, warps = block_for(floats.device, dtype)
    tensors = marched.rays, marched.paths, *marched[3:], *net, floats, steps, thickness, counts, evaluated
    sizes = marched.steps.shape[1], slots
    _choose[(programs(len(steps), block),)](*tensors, *sizes, TYPES[dtype], block, num_warps=warps)
    return Chosen(steps, thickness, counts, counts.cumsum(0, dtype=torch.int32), evaluated)


def pack(marched: MarchedRays, chosen: Chosen, capacity: int) -> tuple[PackedSamples, Tensor]:
    """Return the samples of the rays that fit in `capacity`, and [R] bool: whether each ray does."""
    points = marched.paths.new_zeros(capacity, 4)
    fits = (chosen.ends <= capacity) | (chosen.counts == 0)
    tensors = marched.paths, chosen.steps, chosen.counts, chosen.ends, points
    _pack[(programs(len(fits), _PACKED_RAYS),)](*tensors, chosen.steps.shape[1], capacity, num_warps=8)
    total = (chosen.counts * fits).sum(0, keepdim=True, dtype=torch.int32)
    return PackedSamples(points, marched.views, total), fits


@triton.jit
def density_at(paths: Ptr, step: Val, live: Val, net: Val, floats: Ptr, TYPE: tl.constexpr) -> Val:
    """Return the optical thicknesses at [rays, ALONG] steps, and a row of the density network's units for each."""
    TRACED: tl.constexpr = step.shape[0] * ALONG
    table, weights, scales, hashing = net
    x, y, z = point_at(load_path(paths), step)
    points = tl.reshape(x, [TRACED]), tl.reshape(y, [TRACED]), tl.reshape(z, [TRACED])
    hidden = tl.zeros([TRACED, WIDTH], tl.float32)
    # A product needs at least two levels. More would need padding, and more registers.
    for level in tl.static_range(0, LEVELS, 2):
        features = features_at(points, tl.reshape(live, [TRACED]), table, scales, hashing, level, 2)
        part, _ = matrix(weights + FIRST + level * FEATURES * WIDTH, 2 * FEATURES, WIDTH, 2 * FEATURES, WIDTH)
        hidden += product(features, tl.load(part), TYPE)
    hidden = relu(hidden)
    logit = tl.sum(hidden * tl.load(weights + SECOND + GEOMETRY * tl.arange(0, WIDTH))[None, :], 1)
    logit = tl.minimum(tl.maximum(tl.reshape(logit, step.shape), -_LOGIT_LIMIT), _LOGIT_LIMIT)
    return tl.where(live, tl.minimum(tl.exp(logit) * tl.load(floats + THICKNESS), OPAQUE), 0.0), hidden


@dot_kernel
def _choose(
    rays: Ptr,
    paths: Ptr,
    marched: Ptr,
    lengths: Ptr,
    order: Ptr,
    table: Ptr,
    weights: Ptr,
    scales: Ptr,
    hashing: Ptr,
    floats: Ptr,
    steps: Ptr,
    thickness: Ptr,
    counts: Ptr,
    evaluated: Ptr,
    marched_slots: tl.int32,
    slots: tl.int32,
    TYPE: tl.constexpr,
    RAYS: tl.constexpr,
) -> None:
    ray = tl.load(order + tl.program_id(0) * RAYS + tl.arange(0, RAYS)[:, None]).to(tl.int32)
    length = tl.load(lengths + ray)
    faint = tl.load(rays + ray * RAY_ROW + JITTER + 1)
    min_transmittance, min_weight = tl.load(floats + MIN_TRANSMITTANCE), tl.load(floats + MIN_WEIGHT)
    kept, passed = tl.zeros([RAYS, 1], tl.int32), tl.zeros([RAYS, 1], tl.float32)
    start = 0
    while start < tl.max(length):
        rank = start + tl.arange(0, ALONG)[None, :]
        live = rank < length
        step = tl.load(marched + ray * marched_slots + rank, live, 0)
        own, _ = density_at(paths + ray * ROW, step, live, (table, weights, scales, hashing), floats, TYPE)

        transmittance = tl.exp(own - passed - tl.cumsum(own, 1))
        units = transmittance * own / min_weight
        is_faint = units < 1
        units = tl.where(is_faint, units, 0.0)
        reached = faint + tl.cumsum(units, 1)
        is_visible = live & (transmittance > min_transmittance)
        keeps = is_visible & (~is_faint | (tl.floor(reached) > tl.floor(reached - units)))
        place = kept + tl.cumsum(keeps.to(tl.int32), 1) - 1
        own_or_merged = tl.where(is_faint, min_weight / tl.maximum(transmittance, min_transmittance), own)
        tl.store(steps + ray * slots + place, step.to(tl.float32), keeps & (place < slots))
        tl.store(thickness + ray * slots + place, own_or_merged, keeps & (place < slots))

        kept += row_sum(keeps.to(tl.int32))
        passed += row_sum(own)
        faint += row_sum(units)
        faint -= tl.floor(faint)
        start += ALONG
        length = tl.where(tl.exp(-passed) > min_transmittance, length, tl.minimum(length, start))
    tl.store(counts + ray, tl.minimum(kept, slots))
    tl.store(evaluated + ray, length)


@kernel
def _pack(
    paths: Ptr, steps: Ptr, counts: Ptr, ends: Ptr, points: Ptr, slots: tl.int32, capacity: tl.int32
) -> None:
    ray = tl.program_id(0) * _PACKED_RAYS + tl.arange(0, _PACKED_RAYS)[:, None]
    path = load_path(paths + ray * ROW)
    end, count = tl.load(ends + ray), tl.load(counts + ray)
    count = tl.where(end <= capacity, count, 0)
    start = 0
    while start < tl.max(count):
        rank = start + tl.arange(0, KEPT_BLOCK)[None, :]
        live = rank < count
        rows = points + 4 * (end - count + rank)
        x, y, z = point_at(path, tl.load(steps + ray * slots + rank, live, 0.0))
        store3(rows, x, y, z, live)
        tl.store(rows + 3, ray.to(tl.float32), live)
        start += KEPT_BLOCK
