"""The classic model's kernels."""

import torch
import torch.nn.functional as F

from nerfkit.cameras.rays import pixel_rays
from nerfkit.kernels.classic_types import Album, Grid, Window
from nerfkit.kernels.cuda.checks.trial import Trial, agree, awkward_rays, ragged_cells, random_images
from nerfkit.kernels.cuda.classic import compositing, encoding, rays, sampling
from nerfkit.kernels.reference import random
from nerfkit.kernels.reference.compositing import composite, sample_weights
from nerfkit.kernels.reference.encoding import encode
from nerfkit.kernels.reference.occupancy import cell_indices
from nerfkit.kernels.reference.pixels import window_places
from nerfkit.kernels.reference.sampling import importance_depths, interval_lengths

_RAYS = 45


def _depths(count: int) -> torch.Tensor:
    return (torch.rand(_RAYS, count) * 4 + 1).sort().values


def _counts(trial: Trial) -> set[int]:
    return {trial.samples, trial.samples + trial.added}


def check_drawing(trial: Trial) -> None:
    album = Album(*random_images())
    for window in (
        Window(0xFEDCBA98, 2**33, 0, len(album.rgba), len(album.rgba), 0),
        Window(5, 0, 130, 42, 7, 12),
    ):
        dials = trial.card(torch.tensor([*window, random.half_bits(window.size), 30, 0, 0x87654321, 99, 0]))
        batch = torch.zeros(150, 9, device=trial.device)
        rays.draw(trial.card(album), dials, batch)
        places = window_places(window, 180)[30:]
        images = torch.searchsorted(album.starts, places, right=True) - 1
        expected = (
            *pixel_rays(album.cameras[images], places - album.starts[images]),
            album.rgba[places, :3] / 255,
        )
        agree("the rays", batch, torch.cat(expected, dim=1), 1e-5)
    which = torch.arange(30, 180)
    agree("the jitter", rays.random_numbers(dials, batch, False), random.uniforms(0x87654321, which, 9), 0)
    agree("the noise", rays.random_numbers(dials, batch, True), random.normals(99, which, 9))


def check_selecting(trial: Trial) -> None:
    for count in _counts(trial):
        lines, views, depths = awkward_rays(_RAYS), torch.randn(_RAYS, 3), _depths(count)
        grid = Grid(ragged_cells(), torch.tensor([-1.2, -1.0, -1.4]), 0.2, depths)
        wishes = torch.randint(3, (_RAYS,))
        probes = torch.stack([depths, depths + 0.1], dim=1)
        cells = cell_indices(grid.cells.shape, grid.low, grid.side, lines, probes.flatten(1))
        held = grid.cells.flatten()[cells].view(probes.shape).any(dim=1)
        kept, counts = sampling.select(*trial.card((lines, probes, grid, wishes.byte())))
        agree("the samples", kept, (held | (wishes == 2)[:, None]) & (wishes > 0)[:, None], 0, astray=0.05)
        agree("their counts", counts, kept.sum(dim=1), 0)

        ends, frame = counts.cumsum(0, dtype=torch.int32), torch.tensor([0.1, 0.2, 0.3, 1.7])
        capacity = int(ends[-1]) * 3 // 4
        packed = sampling.pack(*trial.card((lines, views, depths, kept, ends, frame, capacity)))
        stays = (kept.bool() & (ends <= capacity)[:, None]).cpu()
        points = torch.cat([lines.at(depths) - frame[:3], depths[..., None]], dim=2)[stays] * frame[3]
        agree(
            "the rows", packed.rows, torch.where(stays, stays.flatten().cumsum(0).view_as(stays) - 1, -1), 0
        )
        agree("the points", packed.points, F.pad(points, (0, 0, 0, capacity - len(points))))
        agree("the views", packed.views[: len(points)], views[stays.nonzero()[:, 0]], 0)


def check_resampling(trial: Trial) -> None:
    if trial.added:
        weights = torch.rand(_RAYS, trial.samples) ** 8 * (torch.rand(_RAYS, 1) > 0.2)
        inputs = _depths(trial.samples), weights, torch.rand(_RAYS, trial.added)
        ours, theirs = sampling.resample(*trial.card(inputs)), importance_depths(*inputs)
        agree("the depths", ours.flatten(), theirs.flatten(), astray=0.01)


def check_encoding(trial: Trial) -> None:
    for coordinates, octaves in ((3, 10), (4, 2), (3, 0)):
        values = (torch.randn(75, coordinates) * 2).requires_grad_()
        expected, ours = encode(values, octaves), trial.card(values).requires_grad_()
        padded = torch.ones(75, 96, dtype=trial.dtype, device=trial.device)
        encoding.encode_into(padded, trial.card(F.pad(values, (0, 1)))[:, :-1], octaves, offset=1)
        agree("the encoding", padded, F.pad(expected, (1, 95 - expected.shape[1])), trial.rounding)
        upstream = torch.randn_like(expected)
        slopes = torch.autograd.grad(encoding.encode(ours, octaves), ours, trial.card(upstream))
        agree("its gradient", slopes[0], torch.autograd.grad(expected, values, upstream)[0], 1e-3)


def check_compositing(trial: Trial) -> None:
    for count in _counts(trial):
        kept = torch.rand(_RAYS, count) < torch.rand(_RAYS, 1) * 1.5 - 0.25
        rows = torch.where(kept, kept.flatten().cumsum(0).view_as(kept) - 1, -1).int()
        raw = torch.randn(int(kept.sum()) + 5).requires_grad_()
        stored = torch.randn(int(kept.sum()) + 5, 32).to(trial.dtype)
        logits = stored[:, :3].float().requires_grad_()
        noise = torch.randn(kept.shape)
        upstream = torch.randn(_RAYS, 3)
        shot = compositing.Shot(
            rows, _depths(count), awkward_rays(_RAYS).directions, noise, raw, stored, 1.3, 0.8
        )
        density = (raw[rows] + noise).relu() * kept * shot.scale
        weights = sample_weights(density, interval_lengths(shot.depths, shot.directions))
        colours = composite(weights, logits[rows].sigmoid(), shot.background)
        ours = compositing.forward(trial.card(shot))
        for name, *pair in zip(
            ("the colours", "the weights", "the densities"), ours, (colours, weights, density), strict=True
        ):
            agree(name, pair[0], pair[1])
        slopes = compositing.backward(*trial.card((shot, upstream)))
        expected = torch.autograd.grad(colours, (logits, raw), upstream)
        agree("the colours' gradient", slopes[:, :3], expected[0])
        agree("the densities' gradient", slopes[:, 3], expected[1], 1e-3)
