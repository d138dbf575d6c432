"""The classic model's self-test: its kernels' `checks`, and a whole pass that is also replayed as a graph."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nerfkit.compute.graphs import GraphCache, SampleBudget
from nerfkit.compute.optimizers import DenseAdam
from nerfkit.compute.self_test.checks import CheckSetup, agree, fail
from nerfkit.compute.work import Work
from nerfkit.host.process_group import ProcessGroup
from nerfkit.rays.kernels.checks import awkward_rays, check_pixels
from nerfkit.rays.kernels.types import PIXELS_CHECK
from nerfkit.rays.samples import RaySamples

from .. import types
from ..reference import query_network
from ..renderer import NerfRenderer
from ..types import Linear, Network
from . import checks
from .renderer import TritonNerfRenderer

_RAYS = 32


def check_whole_pass(setup: CheckSetup) -> None:
    """Compare whole passes. The graph also holds a step of Adam, whose moments are compared."""

    def layer(inputs: int, outputs: int) -> Linear:
        return Linear(torch.randn(outputs, inputs) * math.sqrt(2 / inputs), torch.full((outputs,), 0.3))

    trunk = layer(15, 40), *(layer(40, 40) for _ in range(4)), layer(55, 40)
    density = Linear(0.2 * layer(40, 1).weight, torch.ones(1))
    network = Network(trunk, density, layer(40, 40), layer(49, 20), layer(20, 3), 2, 1)
    shape = _RAYS, sum(setup.sizes)
    given_rays = awkward_rays(_RAYS)
    tables = (torch.rand(shape) * 2 + 2).sort().values, torch.rand(shape) < 0.7, torch.randn(shape) * 0.1
    inputs = RaySamples(given_rays, F.normalize(given_rays.directions, dim=1), *tables)
    upstreams = [torch.rand(_RAYS, 4) for _ in range(3)]
    budget, graphs = SampleBudget(setup.device, Work()), GraphCache(setup.device, fail)
    budget.is_exact = False

    def means(side: CheckSetup, renderer: NerfRenderer) -> list[Tensor]:
        own = network.map(lambda tensor: nn.Parameter(side.to_device(tensor)))
        samples = side.to_device(inputs)
        adam = DenseAdam({str(n): each for n, each in enumerate(own.tensors())}, ProcessGroup(), False)
        upstream, one = side.to_device((upstreams[0], torch.ones(1)))

        def job() -> None:
            colour, weights, *_ = renderer.render(own, samples, 0)
            torch.column_stack([colour, weights[:, ::2].sum(dim=1)]).backward(upstream)
            adam.step(0 * one, one, one > 0)

        for each in upstreams:
            upstream.copy_(each)
            graphs.run("pass", job) if renderer.has_fixed_shapes else job()
        return [mean for name, mean in adam.state().items() if name.endswith("mean") and mean.dim() == 2]

    ours = means(setup, TritonNerfRenderer(query_network, budget, setup.dtype, setup.replaced))
    theirs = means(setup._replace(device=torch.device("cpu")), NerfRenderer(query_network, Work()))
    for index, pair in enumerate(zip(ours, theirs, strict=True)):
        agree(f"the gradient of layer {index}", *pair, 0.03 + 8 * setup.rounding)


CHECKS = {
    PIXELS_CHECK: check_pixels,
    types.LOOKUP_CHECK: checks.check_lookup,
    "packing samples": checks.check_packing,
    types.RESAMPLING_CHECK: checks.check_resampling,
    types.ENCODING_CHECK: checks.check_encoding,
    types.RELU_CHECK: checks.check_relu,
    "compositing": checks.check_compositing,
    "a whole pass": check_whole_pass,
}
