"""Volume rendering, the positional encoding and the sampling of depths, against their definitions."""

import math

import pytest
import torch

from nerfkit.models.nerf.kernels.reference import encode, encoded_width
from nerfkit.rays.compositing import composite, sample_weights
from nerfkit.rays.sampling import even_depths, importance_depths, interval_lengths, jittered


@pytest.fixture(params=range(4))
def seeded(request):
    torch.manual_seed(request.param)


def test_a_uniform_slab_follows_beer_lambert_however_it_is_cut(seeded):
    lengths, density = torch.rand(5, 40, dtype=torch.float64), torch.rand(5, 1, dtype=torch.float64) / 5
    colour = torch.rand(5, 1, 3, dtype=torch.float64)
    transmittance = torch.exp(-density * lengths.sum(dim=1, keepdim=True))
    seen = composite(sample_weights(density.expand(5, 40), lengths), colour.expand(5, 40, 3))
    torch.testing.assert_close(seen, colour[:, 0] * (1 - transmittance))


def test_a_colour_ramp_in_a_uniform_medium_matches_its_integral():
    count, density = 4000, 1.7
    ramp = ((torch.arange(count, dtype=torch.float64) + 0.5) / count)[None, :, None].expand(1, count, 3)
    densities, lengths = (torch.full((1, count), value).double() for value in (density, 1 / count))
    weights = sample_weights(densities, lengths)
    exact = (1 - math.exp(-density) * (1 + density)) / density
    assert float(composite(weights, ramp)[0, 0]) == pytest.approx(exact, abs=1e-6)


def test_weights_match_a_loop_over_the_samples(seeded):
    density, lengths = torch.randn(12).relu() * 5, torch.rand(12)
    lengths[-1], density[-1] = 1e10, 0.5
    transmittance, expected = 1.0, []
    for sigma, length in zip(density.tolist(), lengths.tolist(), strict=True):
        expected.append(transmittance * (1 - math.exp(-sigma * length)))
        transmittance -= expected[-1]
    torch.testing.assert_close(sample_weights(density[None], lengths[None])[0], torch.tensor(expected))


def test_gradcheck(seeded):
    shapes = (3, 7), (3, 7), (3, 7, 3)
    inputs = [torch.rand(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(lambda d, length, c: composite(sample_weights(d, length), c), inputs)


@pytest.mark.parametrize(("density", "expected"), [(0.0, 0.0), (1e30, 0.25)])
def test_empty_and_solid_rays_have_finite_values_and_gradients(density, expected):
    densities = torch.full((1, 8), density, requires_grad=True)
    lengths = interval_lengths(torch.linspace(2, 6, 8)[None], torch.ones(1, 3))
    seen = composite(sample_weights(densities, lengths), torch.full((1, 8, 3), 0.25))
    seen.sum().backward()
    assert seen.tolist() == [[expected] * 3]
    assert densities.grad.isfinite().all()


def test_encoding_order():
    x = torch.tensor([[0.1, 0.2, 0.3]])
    assert encoded_width(3, 2) == 15
    expected = torch.cat([x, x.sin(), x.cos(), (2 * x).sin(), (2 * x).cos()], dim=1)
    torch.testing.assert_close(encode(x, 2), expected)
    assert torch.equal(encode(x, 0), x)


def test_even_depths():
    assert even_depths(2, 6, 3, in_disparity=False).tolist() == [2, 4, 6]
    assert even_depths(2, 6, 3, in_disparity=True).tolist() == pytest.approx([2, 3, 6])


def test_jittered_samples_stay_sorted_and_cover_the_range(seeded):
    depths = jittered(even_depths(2, 6, 9, in_disparity=False), torch.rand(500, 9))
    assert (depths.diff() >= 0).all()
    assert 2 <= depths.min() < 2.01
    assert 5.99 < depths.max() <= 6


def test_importance_samples_follow_the_weights(seeded):
    depths, weights = torch.arange(8.0)[None], torch.rand(1, 8)
    sampled = importance_depths(depths, weights, torch.rand(1, 50_000))
    shares = torch.histc(sampled, bins=6, min=0.5, max=6.5) / 50_000
    torch.testing.assert_close(shares, weights[0, 1:-1] / weights[0, 1:-1].sum(), atol=0.01, rtol=0)


def test_an_empty_ray_samples_evenly_to_both_ends():
    sampled = importance_depths(torch.arange(6.0)[None], torch.zeros(1, 6), torch.linspace(0, 1, 5)[None])
    assert sampled[0].tolist() == pytest.approx([0.5, 1.5, 2.5, 3.5, 4.5], abs=1e-4)
