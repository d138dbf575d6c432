"""Adam, and whole steps. Each step is taken twice with other numbers, so the second is a graph's replay."""

import math
from typing import NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from nerfkit.cameras.rays import Rays, pixel_rays
from nerfkit.host.team import Team
from nerfkit.kernels.classic_types import Album, Batch, Course, Window
from nerfkit.kernels.cuda.adam import Adam, Group
from nerfkit.kernels.cuda.checks.hashgrid import CURVED, random_source, rough_net
from nerfkit.kernels.cuda.checks.trial import Trial, agree, awkward_rays, ragged_cells, random_images
from nerfkit.kernels.cuda.classic import trainer
from nerfkit.kernels.cuda.hashgrid import learner, tracer
from nerfkit.kernels.hash_types import FEATURES, WEIGHTS, Draw, Ledger, Rates, Tracer
from nerfkit.kernels.reference import random, sampling
from nerfkit.kernels.reference.compositing import composite, sample_weights
from nerfkit.kernels.reference.hashgrid import adam
from nerfkit.kernels.reference.hashgrid.tracer import TorchTracer
from nerfkit.kernels.reference.network import shade
from nerfkit.kernels.reference.pixels import window_places
from nerfkit.kernels.room import Room
from nerfkit.kernels.types import Linear, Network, Samples, Work

_RAYS = 32
_LOSS_SCALE = 64.0  # so few rays would overflow float16 under the usual one


def _fail(problem: str) -> NoReturn:
    raise RuntimeError(problem)


def check_sparse_adam(trial: Trial) -> None:
    table, moments, gradient = torch.randn(300, 8), torch.rand(300, 2, 8), torch.randn(300, 8)
    touched = torch.rand(300) < 0.4
    ours, optimiser = trial.card((table, moments)), Adam(learner.RECIPE, None, trial.device, Team())
    rate, clip, marks = trial.card((torch.tensor([0.1]), torch.tensor([5.0]), touched.byte()))
    group = Group(ours[0], trial.card(gradient * touched[:, None]), ours[1][:, 0], ours[1][:, 1], rate, marks)
    optimiser.step([group], clip, rate)
    adam.step_entries(
        table, moments, touched.nonzero()[:, 0], gradient[touched] * 5 / gradient[touched].norm(), 0.1
    )
    agree("the table", ours[0], table, 1e-5)
    agree("its moments", ours[1], moments, 1e-5)
    agree("what is left of the gradient", 1 + group.gradient + marks[:, None], torch.ones(300, 8), 0)


def check_dense_adam(trial: Trial) -> None:
    """The second step overflows, and must change only the scale."""
    values = torch.randn(300, 8).requires_grad_()
    optimiser = Adam(trainer.RECIPE, 2.0**16, trial.device, Team())
    twin = torch.optim.Adam([values], 0.1)
    rate, clip = trial.card((torch.tensor([0.1]), torch.tensor([math.inf])))
    group = Group(*trial.card((values, *torch.zeros(3, 300, 8), rate)))
    for step in range(3):
        values.grad = torch.randn(300, 8)
        group.gradient.copy_(values.grad).mul_(optimiser.scale)
        if step == 1:
            group.gradient[299, 7] = math.inf
        else:
            twin.step()
        optimiser.step([group], clip, rate)
    agree("the weights", group.values, values, 1e-5)
    agree("the loss scale", optimiser.scale, torch.tensor([2.0**15]), 0)


def check_hash_step(trial: Trial) -> None:
    """Without thinning, which a rounding error would send another way."""
    net, cells, source, lines = rough_net(), ragged_cells(), random_source(), awkward_rays(_RAYS)
    course, results = CURVED._replace(spacing=0.15, fog=0.2, least_light=1e-6, least_weight=1e-7), []
    card = tracer.CardTracer(
        on_card := trial.card(net), trial.dtype, Room(1 << 20, 1 << 20), Team(), _fail, _LOSS_SCALE
    )
    sides: list[tuple[Tracer, Trial]] = [
        (card, trial),
        (TorchTracer(net, Room(999, 999)), trial._replace(device=torch.device("cpu"))),
    ]
    for (each, side), table in zip(sides, (on_card.table, net.table), strict=True):
        each.enter(side.card(cells), course)
        seen = each.render(side.card(lines), 0.5, Work())
        logits = each.logits(side.card(lines.origins.abs()), Work())
        moments = (
            torch.zeros(len(table), 2, FEATURES),
            torch.zeros(2, WEIGHTS),
            torch.zeros_like(cells).byte(),
        )
        ledger = Ledger._make([*side.card(moments), torch.zeros(3, 6).double()])
        own = source._replace(deck=source.deck._replace(errors=source.deck.errors.clone()))
        for step, count in enumerate((_RAYS, _RAYS - 1, _RAYS - 2)):
            each.learn(own, ledger, Draw(step + 7, count, 0.3, 1e-2), Rates(1e-7, 1e-7), Work())
        each.settle()
        results.append(
            [seen[:, :4], logits, own.deck.errors, ledger.table[:, 0], ledger.weights[0], ledger.forces]
        )
    names = (
        "the picture",
        "the densities",
        "the errors",
        "the table's gradient",
        "the weights' gradient",
        "the forces",
    )
    for index, (name, ours, theirs) in enumerate(zip(names, *results, strict=True)):
        agree(name, ours, theirs, 2 * trial.rounding if index < 3 else 0.03 + 8 * trial.rounding, astray=0.04)


def classic_case(trial: Trial) -> tuple[Course, Album, trainer.CardTrainer]:
    """Small networks on the CPU, and a trainer of copies of them."""

    def layer(inputs: int, outputs: int) -> Linear:
        return Linear(torch.randn(outputs, inputs) * math.sqrt(2 / inputs), torch.full((outputs,), 0.3))

    def network() -> Network:
        trunk = layer(15, 40), *(layer(40, 40) for _ in range(4)), layer(55, 40)
        density = Linear(0.2 * layer(40, 1).weight, torch.ones(1))
        return Network(trunk, density, layer(40, 40), layer(49, 20), layer(20, 3), 2, 1).map(
            Tensor.requires_grad_
        )

    def warp(lines: Rays) -> tuple[Rays, Tensor]:
        return lines, F.normalize(lines.directions, dim=1)

    networks, album = [network() for _ in range(1 + bool(trial.added))], Album(*random_images())
    even, frame = torch.linspace(2, 4, trial.samples), torch.tensor([0.0, 0, 0, 1])
    course = Course(networks, _RAYS, even, torch.zeros(trial.added), True, 0.1, 1.0, warp, frame, 1.0, False)
    on_card = trial.card(course)._replace(networks=[each.map(trial.card) for each in networks])
    return (
        course,
        album,
        trainer.CardTrainer(on_card, album, trial.dtype, Room(1 << 20, 1 << 20), Team(), _fail, _LOSS_SCALE),
    )


def check_classic_step(trial: Trial) -> None:
    course, album, card = classic_case(trial)
    for step in range(2):
        batch = Batch(Window(3, step * _RAYS, 0, len(album.rgba), len(album.rgba), 0), (step + 5, step + 9))
        card.learn([batch], step, 0.0, math.inf, Work())
        (_classic_loss(course, album, batch) * (0.09, 0.1)[step]).backward()  # as Adam's mean weighs them
    tensors, means = [tensor for each in course.networks for tensor in each.tensors()], card.moments().means
    for index, (ours, theirs) in enumerate(zip(means, tensors, strict=True)):
        if theirs.grad is not None and theirs.dim() == 2:
            agree(f"the gradient of layer {index // 2}", ours, theirs.grad, 0.03 + 8 * trial.rounding)


def _classic_loss(course: Course, album: Album, batch: Batch) -> Tensor:
    places, which, coarse = window_places(batch.window, _RAYS), torch.arange(_RAYS), len(course.even)
    images = torch.searchsorted(album.starts, places, right=True) - 1
    lines, views = course.warp(pixel_rays(album.cameras[images], places - album.starts[images]))
    uniform = random.uniforms(batch.keys[0], which, coarse + course.added)
    noise = random.normals(batch.keys[1], which, 2 * coarse + course.added) * course.noise
    depths, loss = sampling.jittered(course.even, uniform[:, :coarse]), torch.zeros(())
    for network, own in zip(course.networks, noise.tensor_split([coarse], dim=1), strict=False):
        lengths = sampling.interval_lengths(depths, lines.directions)
        counts = torch.full((_RAYS,), depths.shape[1])
        shaded = shade(
            network,
            Samples(lines.at(depths).flatten(0, 1), lengths.flatten(), own.flatten(), counts, views),
            Work(),
        )
        weights = sample_weights(shaded.density.view_as(depths), lengths)
        colours = composite(weights, shaded.colour.view(_RAYS, -1, 3), course.background)
        loss = loss + F.mse_loss(colours, album.rgba[places, :3] / 255)
        added = sampling.importance_depths(depths, weights.detach(), uniform[:, coarse:])
        depths = torch.cat([depths, added], dim=1).sort().values
    return loss
