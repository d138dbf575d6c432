"""Volume rendering with the classic network, all of it on every thread. The twin is `rays.samples.render_samples`.

R  rays      S  samples on each      N  samples, packed
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nerfkit.compute.jit import Array, stage
from nerfkit.compute.structs import by_pointer
from nerfkit.compute.work import Work
from nerfkit.host.threads import in_shares
from nerfkit.rays.samples import Composited, RaySamples, Samples
from nerfkit.rays.sampling import LAST_INTERVAL

from ..renderer import NerfRenderer
from ..types import Kernel, Network
from . import sampling
from .sampling import rows_of

_F = np.float32


class _Packed(NamedTuple):
    starts: Array  # [R + 1] each ray's first sample
    ranks: Array  # [N] each sample's place among the S of its ray
    points: Array  # these three are as in `Samples`
    lengths: Array
    noise: Array
    behind: Array  # [N] the transmittance behind each, once they are composited


class CpuNerfRenderer(NerfRenderer):
    skips_misses = True

    def __init__(self, kernel: Kernel, work: Work) -> None:
        super().__init__(kernel, work)
        self.occupied = sampling.occupied
        self.uniforms = sampling.uniforms

    def fine_depths(self, depths: Tensor, weights: Tensor, uniform: Tensor) -> Tensor:
        return sampling.fine_depths(depths, weights, uniform)

    def render(self, network: Network, samples: RaySamples, level: int) -> Composited:
        kept = samples.kept.contiguous().numpy()
        counts = np.count_nonzero(kept, axis=1)
        total = int(counts.sum())
        floats = (np.empty((total, *shape), np.float32) for shape in ((network.coordinates,), (), (), ()))
        packed = by_pointer(_Packed(np.append(0, counts).cumsum(), np.empty(total, np.int32), *floats))
        tables = (
            torch.cat(samples.rays, dim=1).detach().numpy(),
            rows_of(samples.depths),
            kept,
            rows_of(samples.noise),
        )
        in_shares(lambda start, stop: _pack(*tables, start, stop, packed), len(kept))
        inputs = map(torch.from_numpy, (packed.points, packed.lengths, packed.noise, counts))
        output = self.query(network, Samples._make([*inputs, samples.views]))
        return Composited(*_Composite.apply(packed, kept.shape, *output))


@stage
def _pack(rays: Array, depths: Array, kept: Array, noise: Array, start: int, stop: int, out: _Packed) -> None:
    for ray in range(start, stop):
        line, own, place = rays[ray], depths[min(ray, len(depths) - 1)], out.starts[ray]
        length = np.sqrt(line[3] * line[3] + line[4] * line[4] + line[5] * line[5])
        for rank in range(len(own)):
            if kept[ray, rank]:
                for axis in range(out.points.shape[1]):
                    out.points[place, axis] = (
                        line[axis] + line[3 + axis] * own[rank] if axis < 3 else own[rank]
                    )
                out.lengths[place] = (
                    own[rank + 1] - own[rank] if rank + 1 < len(own) else _F(LAST_INTERVAL)
                ) * length
                out.ranks[place], out.noise[place] = rank, noise[min(ray, len(noise) - 1), rank]
                place += 1


class _Composite(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, packed: _Packed, shape: tuple[int, int], density: Tensor, colour: Tensor
    ) -> tuple[Tensor, ...]:
        given = density.detach().numpy(), colour.detach().numpy()
        results = tuple(np.empty(each, np.float32) for each in ((shape[0], 3), shape, shape))
        in_shares(lambda start, stop: _composite(packed, *given, start, stop, *results), shape[0])
        outputs = tuple(map(torch.from_numpy, results))
        ctx.packed = packed
        ctx.save_for_backward(colour, outputs[1])
        ctx.mark_non_differentiable(outputs[2])
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(
        ctx: Any, for_colours: Tensor | None, for_weights: Tensor | None, _: None
    ) -> tuple[Tensor | None, ...]:
        colour, weights = (each.detach().numpy() for each in ctx.saved_tensors)
        upstream = [
            np.zeros((1, width), np.float32) if given is None else rows_of(given)
            for given, width in ((for_colours, 3), (for_weights, weights.shape[1]))
        ]
        results = np.empty(len(colour), np.float32), np.empty_like(colour)
        in_shares(
            lambda *rays: _composite_backward(ctx.packed, colour, weights, *upstream, *rays, *results),
            len(weights),
        )
        return None, None, *map(torch.from_numpy, results)


@stage
def _composite(
    packed: _Packed,
    density: Array,
    colour: Array,
    start: int,
    stop: int,
    colours: Array,
    weights: Array,
    densities: Array,
) -> None:
    for ray in range(start, stop):
        for rank in range(weights.shape[1]):
            weights[ray, rank] = densities[ray, rank] = 0
        transmittance = 1.0
        red = green = blue = 0.0
        for place in range(packed.starts[ray], packed.starts[ray + 1]):
            behind = transmittance * math.exp(-np.float64(density[place] * packed.lengths[place]))
            weight, transmittance = transmittance - behind, behind
            packed.behind[place] = behind
            weights[ray, packed.ranks[place]], densities[ray, packed.ranks[place]] = weight, density[place]
            red, green, blue = (
                red + weight * colour[place, 0],
                green + weight * colour[place, 1],
                blue + weight * colour[place, 2],
            )
        colours[ray, 0], colours[ray, 1], colours[ray, 2] = red, green, blue


@stage
def _composite_backward(
    packed: _Packed,
    colour: Array,
    weights: Array,
    for_colours: Array,
    for_weights: Array,
    start: int,
    stop: int,
    d_density: Array,
    d_colour: Array,
) -> None:
    for ray in range(start, stop):
        given, own = for_colours[min(ray, len(for_colours) - 1)], for_weights[min(ray, len(for_weights) - 1)]
        hidden = 0.0  # a denser sample shows more of itself, and less of those behind it
        for place in range(packed.starts[ray + 1] - 1, packed.starts[ray] - 1, -1):
            weight, for_weight = weights[ray, packed.ranks[place]], own[packed.ranks[place]]
            for channel in range(3):
                for_weight += given[channel] * colour[place, channel]
                d_colour[place, channel] = given[channel] * weight
            d_density[place] = packed.lengths[place] * (packed.behind[place] * for_weight - hidden)
            hidden += weight * for_weight
