"""The checks of the classic model's kernels."""

import torch
import torch.nn.functional as F

from nerfkit.compute.self_test.checks import CheckSetup, agree
from nerfkit.rays.compositing import composite, sample_weights
from nerfkit.rays.kernels.checks import awkward_rays, ragged_cells
from nerfkit.rays.sampling import importance_depths, interval_lengths, occupied

from ..products import relu_backward
from ..reference import encode
from . import compositing, encoding, relu, sampling

_RAYS = 45


def _depths(count: int) -> torch.Tensor:
    return (torch.rand(_RAYS, count) * 4 + 1).sort().values


def _counts(setup: CheckSetup) -> set[int]:
    """Return the samples on a ray at each level. The `sizes` are N_samples and N_importance."""
    return {setup.sizes[0], sum(setup.sizes)}


def _kept(count: int) -> torch.Tensor:
    """Return a [_RAYS, count] mask, in which some rays keep no samples and some keep all."""
    return torch.rand(_RAYS, count) < torch.rand(_RAYS, 1) * 1.5 - 0.25


def _rows(kept: torch.Tensor) -> torch.Tensor:
    return torch.where(kept, kept.flatten().cumsum(0).view_as(kept) - 1, -1).int()


def check_lookup(setup: CheckSetup) -> None:
    for count in _counts(setup):
        probes = _depths(count)[:, None] + torch.tensor([[0.0], [0.1]])
        inputs = ragged_cells(), torch.tensor([-1.2, -1.0, -1.4]), 0.2, awkward_rays(_RAYS), probes
        agree("the samples", sampling.occupied(*setup.to_device(inputs)), occupied(*inputs), 0, outliers=0.05)


def check_packing(setup: CheckSetup) -> None:
    for count in _counts(setup):
        rays, views, depths = awkward_rays(_RAYS), torch.randn(_RAYS, 3), _depths(count)
        kept = _kept(count)
        ends = kept.sum(dim=1).cumsum(0, dtype=torch.int32)
        capacity = int(ends[-1]) * 3 // 4
        packed = sampling.pack(*setup.to_device((rays, views, depths, kept, ends, capacity)))
        stays = kept & (ends <= capacity)[:, None]
        points = torch.cat([rays.at(depths), depths[..., None]], dim=2)[stays]
        agree("the rows", packed.rows, _rows(stays), 0)
        agree("the points", packed.points, F.pad(points, (0, 0, 0, capacity - len(points))))
        agree("the views", packed.views[: len(points)], views[stays.nonzero()[:, 0]], 0)


def check_resampling(setup: CheckSetup) -> None:
    coarse, added = setup.sizes
    if added:
        weights = torch.rand(_RAYS, coarse) ** 8 * (torch.rand(_RAYS, 1) > 0.2)
        inputs = _depths(coarse), weights, torch.rand(_RAYS, added)
        ours, theirs = sampling.resample(*setup.to_device(inputs)), importance_depths(*inputs)
        agree("the depths", ours.flatten(), theirs.flatten(), outliers=0.01)


def check_encoding(setup: CheckSetup) -> None:
    for coordinates, octaves in ((3, 10), (4, 2), (3, 0)):
        values = torch.randn(75, coordinates) * 2
        expected = encode(values, octaves)
        padded = torch.ones(75, 96, dtype=setup.dtype, device=setup.device)
        encoding.encode_into(padded, setup.to_device(F.pad(values, (0, 1)))[:, :-1], octaves, offset=1)
        agree("the encoding", padded, F.pad(expected, (1, 95 - expected.shape[1])), setup.rounding)


def check_relu(setup: CheckSetup) -> None:
    gradient, outputs = torch.randn(300, 96).to(setup.dtype), torch.randn(300, 96).relu().to(setup.dtype)
    expected, total = relu_backward(gradient, outputs)
    ours, sums = relu.backward(*setup.to_device((gradient, outputs)))
    agree("the gradient", ours, expected, 0)
    agree("its sum", sums.sum(dim=0), total[0])


def check_compositing(setup: CheckSetup) -> None:
    for count in _counts(setup):
        kept = _kept(count)
        rows = _rows(kept)
        raw = torch.randn(int(kept.sum()) + 5).requires_grad_()
        stored = torch.randn(int(kept.sum()) + 5, 32).to(setup.dtype)
        logits = stored[:, :3].float().requires_grad_()
        noise = torch.randn(kept.shape)
        upstream = torch.randn(_RAYS, 3), torch.randn(kept.shape)
        depths = _depths(count)
        directions = awkward_rays(_RAYS).directions
        inputs = compositing.RawSamples(rows, depths, directions, noise, raw, stored)
        density = (raw[rows] + noise).relu() * kept
        weights = sample_weights(density, interval_lengths(depths, directions))
        colours = composite(weights, logits[rows].sigmoid())
        ours = compositing.forward(setup.to_device(inputs))
        agree("the colours", ours[0], colours)
        agree("the weights", ours[1], weights)
        agree("the densities", ours[2], density)
        grads = compositing.backward(*setup.to_device((inputs, *upstream)))
        expected = torch.autograd.grad((colours, weights), (logits, raw), upstream)
        agree("the colours' gradient", grads[:, :3], expected[0])
        agree("the densities' gradient", grads[:, 3], expected[1], 1e-3)
