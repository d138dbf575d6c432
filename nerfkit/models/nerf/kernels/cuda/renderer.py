"""The classic model's kernels put together for training on a GPU, with no shape that depends on the data."""

from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nerfkit.cameras.rays import Rays
from nerfkit.compute.graphs import SampleBudget
from nerfkit.rays.samples import Composited, RaySamples

from .. import types
from ..chain import POSITION, VIEW, as_flat_chain
from ..products import Products, ReluBackward, relu_backward
from ..reference import encode
from ..renderer import NerfRenderer
from ..types import Kernel, Network
from . import compositing, encoding, relu, sampling


class TritonNerfRenderer(NerfRenderer):
    has_fixed_shapes = True

    def __init__(
        self, kernel: Kernel, budget: SampleBudget, dtype: torch.dtype, replaced: Collection[str]
    ) -> None:
        super().__init__(kernel, budget.work)
        self._budget = budget
        self._dtype = dtype
        self._encode_into = _plain_encode_into if types.ENCODING_CHECK in replaced else encoding.encode_into
        self._relu_backward = relu_backward if types.RELU_CHECK in replaced else relu.backward
        if types.LOOKUP_CHECK not in replaced:
            self.occupied = sampling.occupied
        if types.RESAMPLING_CHECK not in replaced:
            self.resample = sampling.resample

    def render(self, network: Network, samples: RaySamples, level: int) -> Composited:
        rays = Rays(*(part.contiguous() for part in samples.rays))
        views, depths, kept, noise = (part.contiguous() for part in samples[1:])
        counts = kept.sum(dim=1, dtype=torch.int32)
        ends = counts.cumsum(0, dtype=torch.int32)
        capacity = self._budget.capacity(level, ends, depths.shape[1])
        packed = sampling.pack(rays, views, depths, kept, ends, capacity)
        fits = (ends <= capacity) | (counts == 0)
        self._budget.record(level, counts * fits, counts, fits, network.flops)

        chain, flat = as_flat_chain(network)
        products = Products(chain, flat, self._dtype)
        block = products.store(depths.new_empty(capacity * products.row_length, dtype=self._dtype))
        points = packed.points[:, : network.coordinates]
        self._encode_into(block.sides[POSITION], points, chain.position_octaves)
        self._encode_into(block.sides[VIEW], packed.views, chain.view_octaves, offset=1)
        tables = packed.rows, depths, rays.directions, noise
        return Composited._make([*_Render.apply(products, block, tables, self._relu_backward, flat), fits])


class _Render(torch.autograd.Function):
    """Turns encoded samples into colours, weights and densities. It is differentiable in the chain's `flat`."""

    @staticmethod
    def forward(
        ctx: Any, products: Products, block: Any, tables: tuple, through_relu: ReluBackward, flat: Tensor
    ) -> tuple[Tensor, ...]:
        inputs = compositing.RawSamples._make([*tables, products.forward(block), block.outputs[-1]])
        ctx.state = products, block, through_relu
        outputs = compositing.forward(inputs)
        ctx.save_for_backward(*inputs)
        ctx.mark_non_differentiable(outputs[2])
        return outputs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, for_colours: Tensor, for_weights: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        products, block, through_relu = ctx.state
        inputs = compositing.RawSamples(*ctx.saved_tensors)
        upstream = compositing.backward(inputs, for_colours.contiguous(), for_weights.contiguous())
        return None, None, None, None, products.backward(block, upstream, through_relu)


def _plain_encode_into(out: Tensor, values: Tensor, octaves: int, offset: int = 0) -> None:
    encoded = encode(values, octaves)
    out.copy_(F.pad(encoded, (offset, out.shape[1] - offset - encoded.shape[1])))
