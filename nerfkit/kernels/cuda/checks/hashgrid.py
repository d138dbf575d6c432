"""The hash model's kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nerfkit.kernels.cuda.checks.trial import Trial, agree, awkward_rays, ragged_cells, random_images
from nerfkit.kernels.cuda.hashgrid import choosing, compositing, encoding, layout, marching, rays
from nerfkit.kernels.cuda.hashgrid.stage import Stage, as_points, as_table, network_for
from nerfkit.kernels.hash_types import (
    ENCODED,
    FEATURES,
    LEVELS,
    VIEW,
    WEIGHTS,
    Deck,
    Draw,
    HashNet,
    Marching,
    Pictures,
    Shots,
    Source,
)
from nerfkit.kernels.reference.compositing import middle
from nerfkit.kernels.reference.hashgrid import network as plain
from nerfkit.kernels.reference.hashgrid.compositing import composite, spread, thin
from nerfkit.kernels.reference.hashgrid.encoding import blend, locate
from nerfkit.kernels.reference.hashgrid.marching import march, plan
from nerfkit.kernels.reference.hashgrid.rays import draw_rays

STRAIGHT = Marching((-1.2, -1.0, -1.4), 0.2, 0.5, 5.5, 0.027, 0.05, 0.02, 0.07)
CURVED = STRAIGHT._replace(far=900.0, centre=(0.1, -0.2, 0.3), radius=0.55)
_RAYS, _ROWS = 101, 128


def rough_net() -> HashNet:
    """With 256 entries a level, they collide all the time."""
    multipliers = torch.randint(-(2**31), 2**31, (LEVELS, 3))
    hashing = torch.column_stack([multipliers, torch.full((LEVELS,), 24), 256 * torch.arange(LEVELS)]).int()
    return HashNet(
        torch.randn(256 * LEVELS, FEATURES), torch.randn(WEIGHTS) * 0.2, 1.6 ** torch.arange(LEVELS), hashing
    )


def random_source(background: float = 1.0) -> Source:
    rgba, starts, cameras = random_images()
    tiles = torch.cartesian_prod(torch.arange(3), torch.tensor([0, 8]), torch.tensor([0, 8])).int()
    pictures = Pictures(rgba, torch.rand(len(rgba)) > 0.1, starts, tiles, 8, cameras, background)
    cards = torch.randint(len(tiles), (41,)).sort().values.int()
    return Source(pictures, Deck(cards, *(torch.rand(len(tiles)) + 0.5 for _ in range(3))))


def _staged(trial: Trial, net: HashNet, cells: Tensor, course: Marching) -> tuple[Stage, Shots, Tensor]:
    stage = Stage(trial.card(net), trial.dtype)
    stage.enter(trial.card(cells), course)
    stage.whole.set((layout.COUNT, _RAYS))
    shots = Shots(*awkward_rays(_RAYS), torch.rand(_RAYS, 2), torch.rand(_RAYS, 3))
    return stage, shots, trial.card(as_table(shots, None, _ROWS))


def _spread_out(steps: Tensor, values: Tensor, counts: Tensor, width: int) -> Tensor:
    """[R, width], with each ray's first `counts` values at their steps."""
    used = torch.arange(steps.shape[1]) < counts.cpu()[:, None]
    places, values = torch.where(used, steps.cpu().long(), 0), torch.where(used, values.cpu().float(), 0)
    return torch.zeros(len(steps), width).scatter_add_(1, places, values)[:_RAYS]


def check_drawing(trial: Trial) -> None:
    for background in (0.0, 1.0):
        source = random_source(background)
        draw = Draw(0xFEDCBA98, 300, 0.7)
        stage = Stage(trial.card(rough_net()), trial.dtype)
        stage.whole.set((layout.KEY, draw.key), (layout.RAYS, 300), (layout.FIRST, 150), (layout.CARDS, 41))
        stage.real.set((layout.TINT, draw.tint))
        shots = torch.zeros(_ROWS, int(layout.ROW), device=trial.device)
        rays.draw(trial.card(source.pictures), trial.card(source.deck.cards), *stage.dials, shots)
        agree(
            "the rays", shots, as_table(*draw_rays(source, draw, range(150, 278)), _ROWS), 1e-5, astray=0.02
        )


def check_marching(trial: Trial) -> None:
    for course in (STRAIGHT, CURVED):
        stage, shots, table = _staged(trial, rough_net(), cells := ragged_cells(), course)
        paths, views = marching.plan(table, *stage.dials)
        steps, counts = marching.march(paths, stage.cells, *stage.dials, stage.slots[0])
        expected, theirs = march(shots, cells, course), torch.zeros(_RAYS, stage.slots[0])
        theirs[expected.rays, expected.steps.long()] = 1 + expected.ranks.float()
        ranks = torch.arange(1, stage.slots[0] + 1).expand(_ROWS, -1)
        agree("the steps", _spread_out(steps, ranks, counts, stage.slots[0]), theirs, 0, astray=0.05)
        agree("the views", views[:_RAYS], plain.encode_view(shots.directions))


def check_encoding(trial: Trial) -> None:
    net, points, upstream = rough_net(), torch.rand(150, 3) * 2, torch.randn(150, ENCODED)
    points[:3] = torch.tensor([[0.0, 0, 0], [0.3, 0.3, 0.3], [0.7, 0.7, 0.1]])  # ties between the axes
    stage, (padded, total) = Stage(trial.card(net), trial.dtype), trial.card(as_points(points))
    corners, shares = locate(net, points.requires_grad_())
    expected = blend(net.table.requires_grad_(), corners, shares)
    for_table, for_points = torch.autograd.grad(expected, (net.table, points), upstream)
    agree(
        "the features", encoding.encode(stage.net, padded, total, trial.dtype)[:150], expected, trial.rounding
    )

    upstream = trial.card(F.pad(upstream, (0, 0, 0, len(padded) - 150), value=1))
    gradient, slopes = torch.zeros_like(stage.net.table), padded.new_zeros(len(padded), 3)
    touched = gradient.new_zeros(len(gradient), dtype=torch.uint8)
    stage.whole.set((layout.OPEN_LEVELS, LEVELS - 1))
    encoding.scatter(stage.net, padded, total, upstream, stage.whole.values, gradient, touched)
    for_table[-256:] = 0
    agree("the table's gradient", gradient, for_table)
    agree(
        "the marks",
        touched,
        F.pad(corners[:, :-1].flatten().bincount(minlength=1280) > 0, (0, 256)),
        0,
        astray=0.01,
    )
    encoding.slopes(stage.net, padded, total, upstream, slopes)
    agree("the points' gradient", slopes[3:150], for_points[3:], astray=0.02)


def check_network(trial: Trial) -> None:
    weights = (torch.randn(WEIGHTS) * 0.2).requires_grad_()
    features = torch.randn(192, ENCODED).to(trial.dtype)
    views, owners, upstream = torch.randn(20, VIEW), torch.randint(20, (150,)), torch.randn(192, 4)
    inputs = features[:150].float().requires_grad_()
    logits, geometry = plain.density(weights, inputs)
    colours = plain.colour(weights, geometry, views[owners])
    raw = torch.column_stack([colours.logit(), logits])
    for_weights, for_inputs = torch.autograd.grad(raw, (weights, inputs), upstream[:150])

    points, total = as_points(F.pad(owners[:, None].float(), (3, 0)))
    network = network_for(trial.device)
    arguments = trial.card((weights, features, points[:192], views, total))
    outputs, gradient = network.forward(*arguments)[:150], torch.zeros(WEIGHTS, device=trial.device)
    agree("the colours", outputs[:, :3], colours, trial.rounding)
    agree("the densities", outputs[:, 3], logits, trial.rounding)
    # A ReLU that rounds to the other side of 0 changes a gradient by far more than the rounding itself.
    slopes = network.backward(*arguments, trial.card(upstream), gradient)
    agree("the features' gradient", slopes[:150], for_inputs, 5 * trial.rounding, astray=0.05)
    for ours, theirs in zip(*map(plain.matrices, (gradient, for_weights)), strict=True):
        agree("the weights' gradient", ours, theirs, 0.02 + 5 * trial.rounding)


def check_choosing(trial: Trial) -> None:
    net, course = rough_net(), CURVED if trial.seed % 2 else STRAIGHT
    stage, shots, table = _staged(trial, net, cells := ragged_cells(), course)
    paths, _, chosen = stage.choose(table)
    marched, width = march(shots, cells, course), stage.slots[0]
    # The twin rounds the same two factors, since thinning turns on a sample's last digits.
    first, second = plain.matrices(net.weights)[:2]
    features = blend(net.table, *locate(net, marched.points))
    logits = (features.to(trial.dtype).float() @ first.to(trial.dtype).float()).relu() @ second[:, 0]
    thickness = torch.zeros(_RAYS, width).index_put(
        (marched.rays, marched.steps.long()), logits.exp() * course.fog
    )
    expected = thin(thickness.clamp(max=float(choosing.OPAQUE.value)), shots.dice[:, 1], course)
    agree("the thicknesses", _spread_out(*chosen[:3], width), expected, 2e-3, astray=0.1)

    counts, capacity = chosen.counts.cpu(), 64 * (int(chosen.ends[-1]) // 100)  # too small for the last rays
    points, total, fits = choosing.pack(paths, chosen, capacity)
    stays = (counts.cumsum(0) <= capacity) | (counts == 0)
    used = (torch.arange(chosen.steps.shape[1]) < counts[:, None]) & stays[:, None]
    owners = used.nonzero()[:, 0]
    agree("the rays that fit", fits, stays, 0)
    packed = torch.column_stack(
        [plan(shots, cells, course).at(owners, chosen.steps.cpu()[used]), owners / 100]
    )
    agree("the points", points[: int(total)] / points.new_tensor([1, 1, 1, 100]), packed)


def check_compositing(trial: Trial) -> None:
    stage, shots, table = _staged(trial, rough_net(), ragged_cells(), STRAIGHT)
    for slots in (64, 32):
        counts = (torch.randint(slots + 1, (_ROWS,)) * (torch.rand(_ROWS) > 0.2)).int()
        used = torch.arange(slots) < counts[:, None]
        steps = torch.randint(1, 9, (_ROWS, slots)).cumsum(1).float()
        logs = (torch.randn(_ROWS, slots) * 1.5 - 3).requires_grad_()
        logits = torch.randn(_ROWS, slots, 3).requires_grad_()
        colours, weights = composite(
            logs.exp() * used, logits.sigmoid(), F.pad(shots.backgrounds, (0, 0, 0, _ROWS - _RAYS))
        )
        chosen = trial.card(choosing.Chosen(steps, logs.exp(), counts, counts.cumsum(0).int(), counts))
        outputs = trial.card(F.pad(logits.sigmoid()[used], (0, 1)))
        seen = compositing.forward(table, chosen, outputs)
        agree("the colours", seen[:, :4], torch.column_stack([colours, weights.sum(dim=1)]))
        agree("the middles", seen[:, 4], middle(weights, steps), 1e-3)

    upstream, points = torch.randn(_ROWS, 4) * torch.tensor([1, 1, 1, 0.01]), torch.rand(len(outputs), 4) * 2
    expected = torch.autograd.grad(
        torch.column_stack([colours, spread(weights, steps)]), (logits, logs), upstream
    )
    life = torch.zeros_like(stage.cells, dtype=torch.uint8)
    slopes = compositing.backward(
        table, chosen, outputs, trial.card(upstream), trial.card(points), stage.dials, life
    )
    agree("the colours' gradient", slopes[:, :3], expected[0][used])
    agree("the densities' gradient", slopes[:, 3], expected[1][used], 1e-3)
    cells = (points[weights[used] > 0.02, :3] / STRAIGHT.side).long().unbind(dim=1)
    agree(
        "the cells renewed",
        life.flatten() > 0,
        torch.zeros(life.shape).index_put(cells, torch.ones(1)).flatten(),
        0,
        0.01,
    )
