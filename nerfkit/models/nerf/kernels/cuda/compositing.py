"""From the network's raw outputs to each ray's colour, and back. All of it is float32.

R  rays      S  samples on each      N  packed samples
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nerfkit.compute.triton_language import Ptr, Val, absorbed, kernel, load3, row_sum
from nerfkit.rays import sampling

from .sampling import tile, tile_indices

_LAST_INTERVAL = tl.constexpr(sampling.LAST_INTERVAL)


class RawSamples(NamedTuple):
    """One network's samples along some rays."""

    rows: Tensor  # [R, S] int32, or -1 for a sample that was not evaluated
    depths: Tensor  # [R, S]
    directions: Tensor  # [R, 3]
    noise: Tensor  # [R, S]
    raw: Tensor  # [N] densities before their noise and ReLU
    logits: Tensor  # [N, 3 or more] of the colours


def forward(inputs: RawSamples) -> tuple[Tensor, Tensor, Tensor]:
    """Return the [R, 3] colours over black, and the [R, S] weights and densities."""
    colours = torch.empty_like(inputs.directions)
    weights, density = torch.empty_like(inputs.depths), torch.empty_like(inputs.depths)
    launch, *block = tile(*weights.shape)
    _forward[launch](*inputs, colours, weights, density, inputs.logits.stride(0), *weights.shape, *block)
    return colours, weights, density


def backward(inputs: RawSamples, upstream: Tensor, for_weights: Tensor) -> Tensor:
    """Turn the gradients of the colours and the weights into [N, 4], for the logits and the raw density."""
    grads = upstream.new_zeros(len(inputs.raw), 4)
    shape = inputs.depths.shape
    launch, *block = tile(*shape)
    _backward[launch](*inputs, upstream, for_weights, grads, inputs.logits.stride(0), *shape, *block)
    return grads


@triton.jit
def _sample(tables: Val, ray: Val, sample: Val, samples: Val, live: Val) -> Val:
    """Return each sample's row, its density, and the length of its interval."""
    rows, depths, directions, noise, raw = tables
    places = ray * samples + sample
    x, y, z = load3(directions + 3 * ray)
    row = tl.load(rows + places, live, -1)
    density = tl.load(raw + row, row >= 0, 0.0) + tl.load(noise + places, row >= 0, 0.0)
    followed = live & (sample < samples - 1)
    gap = tl.load(depths + places + 1, followed, 0.0) - tl.load(depths + places, followed, 0.0)
    length = tl.where(followed, gap, _LAST_INTERVAL) * tl.sqrt(x * x + y * y + z * z)
    return row, tl.where(density < 0, 0.0, density), length


@triton.jit
def _weigh(tables: Val, ray: Val, sample: Val, samples: Val, live: Val) -> Val:
    row, density, length = _sample(tables, ray, sample, samples, live)
    # The sum is of the samples before, and not the whole less this one: an unbounded interval would swamp it.
    _, density_before, length_before = _sample(tables, ray, sample - 1, samples, live & (sample > 0))
    transmittance = tl.exp(-tl.cumsum(density_before * length_before, 1))
    return row, density, length, transmittance, transmittance * absorbed(density * length)


@kernel
def _forward(
    rows: Ptr,
    depths: Ptr,
    directions: Ptr,
    noise: Ptr,
    raw: Ptr,
    logits: Ptr,
    colours: Ptr,
    weights: Ptr,
    densities: Ptr,
    stride: tl.int32,
    rays: tl.int32,
    samples: tl.int32,
    RAYS: tl.constexpr,
    SAMPLES: tl.constexpr,
) -> None:
    ray, sample, live, is_real = tile_indices(rays, samples, RAYS, SAMPLES)
    row, density, _, _, weight = _weigh((rows, depths, directions, noise, raw), ray, sample, samples, live)
    tl.store(weights + ray * samples + sample, weight, live)
    tl.store(densities + ray * samples + sample, density, live)
    for channel in tl.static_range(3):
        colour = tl.sigmoid(tl.load(logits + row * stride + channel, density != 0, 0.0).to(tl.float32))
        tl.store(colours + 3 * ray + channel, row_sum(weight * colour), is_real)


@kernel
def _backward(
    rows: Ptr,
    depths: Ptr,
    directions: Ptr,
    noise: Ptr,
    raw: Ptr,
    logits: Ptr,
    upstream: Ptr,
    for_weights: Ptr,
    grads: Ptr,
    stride: tl.int32,
    rays: tl.int32,
    samples: tl.int32,
    RAYS: tl.constexpr,
    SAMPLES: tl.constexpr,
) -> None:
    ray, sample, live, _ = tile_indices(rays, samples, RAYS, SAMPLES)
    tables = rows, depths, directions, noise, raw
    row, density, length, transmittance, weight = _weigh(tables, ray, sample, samples, live)
    along = tl.load(for_weights + ray * samples + sample, live, 0.0)  # the loss's gradient for each weight
    for channel in tl.static_range(3):
        colour = tl.sigmoid(tl.load(logits + row * stride + channel, density != 0, 0.0).to(tl.float32))
        grad = tl.load(upstream + 3 * ray + channel)
        along += grad * colour
        tl.store(grads + 4 * row + channel, grad * weight * colour * (1 - colour), density != 0)
    # Nothing is behind the last sample, and its unbounded interval would magnify a rounding error that said otherwise.
    hidden = tl.where(sample < samples - 1, tl.cumsum(weight * along, 1, reverse=True) - weight * along, 0.0)
    for_density = (transmittance * tl.exp(-density * length) * along - hidden) * length
    tl.store(grads + 4 * row + 3, for_density, density != 0)
