"""Pixel sampling, RMSprop, and whole forward and backward passes. Each pass is done again as a graph's replay."""

import math
from typing import NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nerfkit.cameras.rays import Rays
from nerfkit.host.process_group import ProcessGroup
from nerfkit.kernels.chunks import ChunkSizes
from nerfkit.kernels.cuda import pixels
from nerfkit.kernels.cuda.checks.hashgrid import CURVED, rough_net
from nerfkit.kernels.cuda.checks.inputs import CheckSetup, agree, awkward_rays, ragged_cells, random_images
from nerfkit.kernels.cuda.hashgrid.renderer import TritonHashRenderer
from nerfkit.kernels.cuda.nerf.renderer import TritonNerfRenderer
from nerfkit.kernels.cuda.rmsprop import TritonSparseRmsprop
from nerfkit.kernels.graphs import GraphCache, SampleBudget
from nerfkit.kernels.hash_renderer import HashRenderer, unjittered
from nerfkit.kernels.hash_types import HashNet
from nerfkit.kernels.nerf_renderer import NerfRenderer
from nerfkit.kernels.optimizers import DenseAdam, SparseRmsprop
from nerfkit.kernels.pixel_types import INDEX, TILE, Tiles, TrainingImages, Window
from nerfkit.kernels.reference import pixels as plain_pixels
from nerfkit.kernels.reference.hashgrid.renderer import TorchHashRenderer
from nerfkit.kernels.reference.network import query_network
from nerfkit.kernels.types import Linear, Network, RaySamples, Work

_RAYS = 32


def _fail(problem: str) -> NoReturn:
    raise RuntimeError(problem)


def check_pixels(setup: CheckSetup) -> None:
    rgba, starts, cameras = random_images()
    corners = torch.cartesian_prod(torch.arange(3), torch.tensor([0, 8]), torch.tensor([0, 8])).int()
    quantiles = torch.randint(len(corners), (41,)).sort().values.int()
    tiles = Tiles(corners, 8, quantiles, torch.rand(len(corners)))
    for background, usable in ((0.0, torch.rand(len(rgba)) > 0.1), (1.0, torch.ones(0).bool())):
        images = TrainingImages(rgba, usable, starts, cameras, background, 0.7)
        chosen = plain_pixels.tile_pixels(images, tiles, 0xFEDCBA98, range(150, 300), 300)
        ours = pixels.tile_pixels(*setup.to_device((images, tiles, 0xFEDCBA98, range(150, 300), 300)))
        found, wanted = torch.column_stack(ours[:2]), torch.column_stack(chosen[:2])
        agree("the pixels and their tiles", found, wanted, 0, outliers=0.02)
        agree("their weights", ours[2], chosen[2], 1e-5, outliers=0.02)
        inputs = images, *chosen, 0x87654321, 150
        batch, expected = pixels.gather_batch(*setup.to_device(inputs)), plain_pixels.gather_batch(*inputs)
        agree("the rays and colours", batch[:, :TILE], expected[:, :TILE], 1e-5)
        agree("their indices", batch[:, TILE : INDEX + 1], expected[:, TILE : INDEX + 1], 0)
    for window in (Window(0xFEDCBA98, 2**33, 0, len(rgba), len(rgba), 0), Window(5, 0, 130, 42, 7, 12)):
        shuffled = pixels.window_pixels(setup.to_device(images), window, 150)
        agree("a window's pixels", shuffled, plain_pixels.window_pixels(images, window, 150), 0)


def check_rmsprop(setup: CheckSetup) -> None:
    """Compare three steps. The second is not finite, and must only clear the gradient."""
    table, world = torch.randn(300, 8), ProcessGroup()
    both = TritonSparseRmsprop(setup.to_device(table), world, False), SparseRmsprop(table, world, False)
    for step in range(3):
        touched = torch.rand(300) < 0.4
        gradient, norms = torch.randn(300, 8) * touched[:, None], []
        for each in both:
            each.gradient.add_(gradient.to(each.values.device))
            each.touched.add_(touched.to(each.values.device))
            norms.append(each.grad_norm().view(1))
            rate, factor, is_finite = each.values.new_tensor([[0.1], [0.5], [step != 1]])
            each.step(rate, factor, is_finite > 0)
        agree("the gradient's norm", norms[0], norms[1], 1e-5)
    agree("the table", both[0].values, table, 1e-5)
    agree("its moments", both[0].moments, both[1].moments, 1e-5)


def check_hash_pass(setup: CheckSetup) -> None:
    """Compare whole passes. No samples are thinned, since a rounding error would send that another way."""
    net, cells, given_rays = rough_net(), ragged_cells(), awkward_rays(_RAYS)
    marching = CURVED._replace(spacing=0.15, thickness_scale=0.2, min_transmittance=1e-6, min_weight=1e-7)
    scales = torch.tensor([1, 1, 1, 1, 0.1, 0.1])
    batches = [(torch.rand(_RAYS, 2), torch.randn(_RAYS, 6) * scales) for _ in range(3)]
    budget, graphs = SampleBudget(setup.device, Work()), GraphCache(setup.device, _fail)
    chunks = ChunkSizes(999, 9999)
    budget.is_exact = False

    def results(side: CheckSetup, is_ours: bool) -> list[Tensor]:
        own: HashNet = side.to_device(net)
        own.weights.requires_grad_()
        renderer: HashRenderer = TorchHashRenderer(own, Work(), chunks)
        if is_ours:
            renderer = TritonHashRenderer(own, setup.dtype, chunks, budget, graphs, setup.replaced)
        renderer.set_grid(side.to_device(cells), marching, side.to_device(cells.byte()))
        optimizer, rays = renderer.table_optimizer(ProcessGroup(), False), side.to_device(given_rays)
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
            image = renderer.render(unjittered(rays))[:, :4]
            return [image, renderer.log_density(rays.origins.abs()), optimizer.gradient, *sums]

    inputs = "table", "weights", "origins", "directions"
    names = "the image", "the densities", *(f"the gradient of the {each}" for each in inputs)
    both = results(setup, True), results(setup._replace(device=torch.device("cpu")), False)
    for index, (name, ours, theirs) in enumerate(zip(names, *both, strict=True)):
        agree(
            name, ours, theirs, 2 * setup.rounding if index < 2 else 0.03 + 8 * setup.rounding, outliers=0.04
        )


def check_nerf_pass(setup: CheckSetup) -> None:
    """Compare whole passes of the classic model. The graph also holds a step of Adam, whose moments are compared."""

    def layer(inputs: int, outputs: int) -> Linear:
        return Linear(torch.randn(outputs, inputs) * math.sqrt(2 / inputs), torch.full((outputs,), 0.3))

    trunk = layer(15, 40), *(layer(40, 40) for _ in range(4)), layer(55, 40)
    density = Linear(0.2 * layer(40, 1).weight, torch.ones(1))
    network = Network(trunk, density, layer(40, 40), layer(49, 20), layer(20, 3), 2, 1)
    shape, given_rays = (_RAYS, setup.samples + setup.added), awkward_rays(_RAYS)
    tables = (torch.rand(shape) * 2 + 2).sort().values, torch.rand(shape) < 0.7, torch.randn(shape) * 0.1
    inputs = RaySamples(given_rays, F.normalize(given_rays.directions, dim=1), *tables)
    upstreams = [torch.rand(_RAYS, 4) for _ in range(3)]
    budget, graphs = SampleBudget(setup.device, Work()), GraphCache(setup.device, _fail)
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
