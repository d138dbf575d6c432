"""The hash model's self-test: its kernels' `checks`, and a whole pass that is also replayed as a graph."""

import torch
from torch import Tensor

from nerfkit.cameras.rays import Rays
from nerfkit.compute.chunks import ChunkSizes
from nerfkit.compute.graphs import GraphCache, SampleBudget
from nerfkit.compute.self_test.checks import CheckSetup, agree, fail
from nerfkit.compute.work import Work
from nerfkit.host.process_group import ProcessGroup
from nerfkit.rays.kernels.checks import awkward_rays, check_pixels, ragged_cells
from nerfkit.rays.kernels.types import PIXELS_CHECK

from ..optimizers import SparseRmsprop
from ..reference.renderer import TorchHashRenderer
from ..renderer import HashRenderer
from ..types import NETWORK_CHECK, RMSPROP_CHECK, HashNet
from . import checks
from .checks import CURVED, rough_net
from .renderer import TritonHashRenderer
from .rmsprop import TritonSparseRmsprop

_RAYS = 32


def check_rmsprop(setup: CheckSetup) -> None:
    """Compare three steps. The second is not finite, and must only clear the gradient."""
    table = torch.randn(300, 8)
    world = ProcessGroup()
    both = TritonSparseRmsprop(setup.to_device(table), world, False), SparseRmsprop(table, world, False)
    for step in range(3):
        touched = torch.rand(300) < 0.4
        gradient = torch.randn(300, 8) * touched[:, None]
        norms = []
        for each in both:
            each.gradient.add_(gradient.to(each.values.device))
            each.touched.add_(touched.to(each.values.device))
            norms.append(each.grad_norm().view(1))
            rate, factor, is_finite = each.values.new_tensor([[0.1], [0.5], [step != 1]])
            each.step(rate, factor, is_finite > 0)
        agree("the gradient's norm", norms[0], norms[1], 1e-5)
    agree("the table", both[0].values, table, 1e-5)
    agree("its moments", both[0].moments, both[1].moments, 1e-5)


def check_whole_pass(setup: CheckSetup) -> None:
    """Compare whole passes. No samples are thinned, since a rounding error would send that another way."""
    net, cells, given_rays = rough_net(), ragged_cells(), awkward_rays(_RAYS)
    marching = CURVED._replace(spacing=0.15, thickness_scale=0.2, min_transmittance=1e-6, min_weight=1e-7)
    scales = torch.tensor([1, 1, 1, 1, 0.1, 0.1])
    batches = [(torch.rand(_RAYS, 2), torch.randn(_RAYS, 6) * scales) for _ in range(3)]
    budget, graphs = SampleBudget(setup.device, Work()), GraphCache(setup.device, fail)
    chunks = ChunkSizes(999, 9999)
    budget.is_exact = False

    def results(side: CheckSetup, is_ours: bool) -> list[Tensor]:
        own: HashNet = side.to_device(net)
        own.weights.requires_grad_()
        renderer: HashRenderer = TorchHashRenderer(own, Work(), chunks)
        if is_ours:
            renderer = TritonHashRenderer(own, setup.dtype, chunks, budget, graphs, setup.replaced)
        renderer.set_grid(side.to_device(cells), marching, side.to_device(cells.byte()))
        optimizer = renderer.table_optimizer(ProcessGroup(), False)
        rays = side.to_device(given_rays)
        jitter, upstream = side.to_device(batches[0])
        sums = [torch.zeros_like(each) for each in (own.weights, *rays)]

        def job() -> None:
            leaves = Rays(*(part.clone().requires_grad_() for part in rays))
            outputs = torch.column_stack(renderer(leaves, jitter)[:4])
            gradients = torch.autograd.grad(outputs, (own.weights, *leaves), upstream)
            for total, gradient in zip(sums, gradients, strict=True):
                total += gradient

        for batch in batches:
            jitter.copy_(batch[0]), upstream.copy_(batch[1])
            graphs.run("pass", job) if is_ours else job()
        with torch.no_grad():
            image = torch.column_stack(renderer.see(rays, 0.0, with_depth=False)[:2])
            return [image, renderer.log_density(rays.origins.abs()), optimizer.gradient, *sums]

    inputs = "table", "weights", "origins", "directions"
    names = "the image", "the densities", *(f"the gradient of the {each}" for each in inputs)
    both = results(setup, True), results(setup._replace(device=torch.device("cpu")), False)
    for index, (name, ours, theirs) in enumerate(zip(names, *both, strict=True)):
        tolerance = 2 * setup.rounding if index < 2 else 0.03 + 8 * setup.rounding
        agree(name, ours, theirs, tolerance, outliers=0.04)


CHECKS = {
    PIXELS_CHECK: check_pixels,
    "marching": checks.check_marching,
    "the hash encoding": checks.check_encoding,
    NETWORK_CHECK: checks.check_network,
    "choosing samples": checks.check_choosing,
    "compositing": checks.check_compositing,
    "the estimator": checks.check_estimator,
    RMSPROP_CHECK: check_rmsprop,
    "a whole pass": check_whole_pass,
}
