"""Each shortcut of the hash model's step gives the exact gradient in expectation."""

import numpy as np
import pytest
import torch

from nerfkit.cameras.rays import Rays
from nerfkit.compute.work import Work
from nerfkit.data.pixels import PixelStore
from nerfkit.host.process_group import ProcessGroup
from nerfkit.models.hashgrid.kernels.cpu.renderer import CpuHashRenderer
from nerfkit.models.hashgrid.kernels.reference.estimator import estimate
from nerfkit.models.hashgrid.kernels.reference.marching import march
from nerfkit.models.hashgrid.kernels.reference.renderer import query_hash_field, render_columns
from nerfkit.models.hashgrid.kernels.types import GRADIENT_COLUMNS, ROULETTE_SLOTS
from nerfkit.rays.kernels.types import TILE
from tests.helpers import relative_error, table_gradient, tiny, trainer
from tests.test_hash_kernels import MARCHING, awkward_rays, plain, ragged_cells, rough_net

# Far coarser than in training, so that a bias would be large.
SHORTCUTS = pytest.mark.parametrize(
    "cutoffs",
    [(0.3, 1e-7), (1e-7, 0.3), (0.3, 0.3)],
    ids=["stopping", "keeping few samples", "both"],
)


def loss(rendered, truth):
    """Return each ray's loss. It is not linear, so errors shared by a pixel and its derivatives would show."""
    opacity, step_sum, distortion = rendered[:, 3:GRADIENT_COLUMNS].unbind(dim=1)
    colour = rendered[:, :3] + (1 - opacity[:, None])
    return (colour - truth).square().sum(dim=1) + 0.01 * distortion + 1e-4 * (step_sum - 9).square()


def even_draws(count):
    """Return [count, 3] quasi-random numbers: one for each roulette, and the phase of the kept samples."""
    return torch.quasirandom.SobolEngine(3, scramble=True, seed=0).draw(count)


def jitter_of(draws):
    """Return jitter that holds those numbers, and moves the samples by a negligible part of a step."""
    slots = torch.column_stack([torch.zeros(len(draws)), (draws[:, 2] * ROULETTE_SLOTS).floor()])
    return (slots + (draws[:, :2] * ROULETTE_SLOTS).floor() / ROULETTE_SLOTS) / ROULETTE_SLOTS


@SHORTCUTS
@pytest.mark.parametrize("mean_logit", [-3.0, -2.0], ids=["reaching the background", "opaque"])
def test_for_each_sample_of_a_ray(cutoffs, mean_logit):
    torch.manual_seed(0)
    logits, colours = (
        (torch.randn(1, 24) + mean_logit).requires_grad_(),
        torch.rand(1, 24, 3).requires_grad_(),
    )
    steps, truth, count = torch.arange(24.0)[None], torch.rand(3), 1 << 14
    exact = render_columns(logits.exp(), colours, steps)
    for_logits, for_colours = torch.autograd.grad(loss(exact, truth).sum(), (logits, colours))

    inputs = (each.detach().expand(count, *each.shape[1:]) for each in (logits.exp(), colours, steps))
    settings = MARCHING._replace(min_transmittance=cutoffs[0], min_weight=cutoffs[1])
    found = estimate(*inputs, jitter_of(even_draws(count)), settings)
    assert found.rendered[:, :3].std(dim=0).max() > 0.01 or found.is_kept.float().mean() < 0.5
    (upstream,) = torch.autograd.grad(loss(found.rendered.requires_grad_(), truth).sum(), found.rendered)
    upstream = upstream[:, None, :GRADIENT_COLUMNS] * found.is_kept[..., None]
    torch.testing.assert_close(found.rendered[:, :6].mean(dim=0), exact[0, :6], rtol=3e-3, atol=0)
    assert relative_error((upstream * found.jacobian).sum(dim=2).mean(dim=0), for_logits) < 0.02
    assert relative_error((upstream[..., :3] * found.weights[..., None]).mean(dim=0), for_colours) < 0.02


def exact_gradient(rays, cells, settings, truth):
    """Differentiate every step of every ray, in a field whose density is 0 outside the grid."""
    net = rough_net()
    leaves = net.table.requires_grad_(), net.weights.requires_grad_()
    owners, ranks, points, steps = march(rays, torch.ones_like(cells), settings)
    logits, colours = query_hash_field(net, points, rays[owners, 3:6])
    places = (points / settings.side).long().minimum(torch.tensor(cells.shape) - 1)
    thickness = logits.exp() * settings.thickness_scale * cells[places.unbind(dim=1)]
    table = torch.zeros(len(rays), int(ranks.max()) + 1, 5)
    table = table.index_put((owners, ranks), torch.column_stack([thickness, steps, colours]))
    rendered = render_columns(table[..., 0], table[..., 2:], table[..., 1])
    return torch.autograd.grad(loss(rendered, truth).sum(), leaves)


def mean_gradient(make, rays, cells, settings, truth, count):
    net = rough_net()
    net.weights.requires_grad_()
    made = make(net, Work())
    made.set_grid(cells, settings)
    optimizer, repeated = made.table_optimizer(ProcessGroup(), is_sharded=False), rays.repeat(count, 1)
    jitter = jitter_of(even_draws(count)).repeat_interleave(len(rays), dim=0)
    rendered = torch.column_stack(made(Rays(repeated[:, :3], repeated[:, 3:6]), jitter))
    (loss(rendered, truth.repeat(count, 1)).sum() / count).backward()
    return table_gradient(optimizer), net.weights.grad


@SHORTCUTS
def test_for_the_parameters_through_the_tuned_kernels(cutoffs):
    torch.manual_seed(0)
    rays, cells, truth = awkward_rays(12), ragged_cells(0.6), torch.rand(12, 3)
    rays[:, 6:] = 0
    settings = MARCHING._replace(thickness_scale=0.1, min_transmittance=cutoffs[0], min_weight=cutoffs[1])
    found = mean_gradient(CpuHashRenderer, rays, cells, settings, truth, 2048)
    for ours, exact in zip(found, exact_gradient(rays, cells, settings, truth), strict=True):
        assert relative_error(ours, exact) < 0.03


@pytest.mark.parametrize("make", [CpuHashRenderer, plain])
def test_pruned_cells_are_a_field_without_density_there(make):
    torch.manual_seed(0)
    rays, cells, truth = awkward_rays(40), ragged_cells(0.3), torch.rand(40, 3)
    rays[:, 6:] = jitter_of(even_draws(1))
    settings = MARCHING._replace(min_transmittance=1e-7, min_weight=1e-7)
    found = mean_gradient(make, rays, cells, settings, truth, 1)
    for ours, exact in zip(found, exact_gradient(rays, cells, settings, truth), strict=True):
        assert relative_error(ours, exact) < 1e-3


def test_sampling_by_error_and_contrast_weighs_every_pixel_alike():
    """A loss's gradient is a sum over pixels, so it is exact in expectation if each pixel's weight is."""
    store = PixelStore([frame.shrunk(1.1) for frame in tiny().splits["train"][:3]], white=True)
    sampler, rays = trainer(store, model="hash", hash_bits=8).schedule.pixels, 1_000_000
    errors = sampler.error_map.errors
    errors[:] = torch.where(torch.arange(len(errors)) % 5 == 0, 0.1, 1e-4)
    sampler.error_map.rebuild()
    (batch,) = sampler.batches(0, rays)
    tiles = batch.columns(TILE)[:, 0].long()
    assert (tiles % 5 == 0).float().mean() > 0.6
    pixels = (
        torch.from_numpy(store.starts)[batch.image]
        + batch.pixel[:, 1] * store.cameras[0].width
        + batch.pixel[:, 0]
    )
    counts, shares = pixels.bincount(), pixels.bincount(batch.weight.double()) * len(store.rgba) / rays
    tile_of = torch.zeros(len(store.rgba), dtype=torch.long).index_put((pixels,), tiles)
    np.testing.assert_allclose(tile_of.bincount(shares) / tile_of.bincount(), 1, rtol=0.04)
    # Each pixel's share is 1 but for the noise in its count, whether it is favoured within its tile or passed over.
    assert len(counts) == len(store.rgba) and ((shares - 1) * counts.sqrt()).std() < 1.3
    favour = counts / (tile_of.bincount(counts.double()) / tile_of.bincount())[tile_of]
    for some in (favour > 2, favour < 0.5):
        assert some.sum() > 100 and shares[some].mean() == pytest.approx(1, abs=0.03)
