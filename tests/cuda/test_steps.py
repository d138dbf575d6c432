"""Whole steps as a card takes them."""

import dataclasses
import math

import numpy as np
import pytest
import torch

from nerfkit.cameras.rays import camera_rays
from nerfkit.config.settings import ComputeSettings
from nerfkit.data.pixels import PixelStore
from nerfkit.host.team import Team
from nerfkit.kernels import Draw, Ledger, Rates, Work, choose_backend
from nerfkit.kernels.room import Room
from nerfkit.kernels.trust import Exam, Licence
from nerfkit.render.classic import ClassicModel
from nerfkit.render.images import Renderer
from nerfkit.render.occupancy import Occupancy
from nerfkit.render.space import Space
from nerfkit.train.steppers import new_stepper
from tests.cuda.spies import Customs, use_meta_card, use_tapes
from tests.helpers import flat_weights, relative_error, small_settings, stepper, tiny

pytestmark = pytest.mark.extra("triton")

CLASSIC = {"N_rand": 48, "N_samples": 12, "N_importance": 4}
HASH = {"model": "hash", "lrate": 0.03, "batch_samples": 150, "hash_bits": 10, "N_iters": 1000}


@pytest.fixture
def both(card, monkeypatch, store):
    """Makes a stepper on the card, whose graphs are tapes, and one of plain torch."""

    def make(store=store, **changes):
        ours = stepper(store, **changes)
        assert ours.backend.uses_triton
        with monkeypatch.context() as patch:
            patch.delenv("NERFKIT_INTERPRET")
            plain = {"backend": "reference"} if changes.get("model") == "hash" else {}
            return ours, stepper(store, **changes | plain | {"precision": "fp32"})

    make.tapes = use_tapes(monkeypatch)
    return make


def error_of(model, store):
    """On some training views, by the CPU's kernels."""
    renderer = Renderer(model, choose_backend(ComputeSettings(precision="fp32")))
    colours = [renderer.colours(camera_rays(store.cameras[n])).numpy() for n in (0, 9, 20)]
    return np.mean(
        [
            (each - store.image(n)[..., :3].reshape(-1, 3) / 255) ** 2
            for each, n in zip(colours, (0, 9, 20), strict=True)
        ]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "steps"),
    [(CLASSIC | {"no_batching": False}, 16), (HASH | {"lrate": 0.1}, 12)],
    ids=["classic", "hash"],
)
def test_a_short_run_lowers_the_loss_as_the_reference_does(both, store, changes, steps):
    ours, theirs = both(precision="fp16", **changes)
    first = error_of(theirs.model, store)
    for step in range(steps):
        for each in (ours, theirs):
            if "model" in changes:
                each._course.samples_a_ray = 4.0  # the card's late counts would give it other batches
            each.step(step, 0)
    reached, expected = error_of(ours.model, store), error_of(theirs.model, store)
    assert reached < 0.85 * first and reached == pytest.approx(expected, rel=0.08)
    assert 2 <= len(both.tapes) < steps / 2 and ours.backend.work.samples > 0
    assert ours.state().keys() - {"loss_scale"} == theirs.state().keys()


@pytest.mark.parametrize(
    "changes",
    [
        {"raw_noise_std": 0.5, "accumulate": 2, "grad_clip": 1e-3, "no_batching": False},
        {"netchunk": 400, "embed_depth": True, "precrop_iters": 1, "perturb": 0, "skip_empty": False},
        {"valid_ratio": 0.5, "N_importance": 0, "use_viewdirs": False},
    ],
    ids=["accumulated and clipped", "in parts", "drawn on the host"],
)
@pytest.mark.slow
def test_the_classic_step_is_that_of_autograd(both, changes):
    ours, theirs = both(**CLASSIC | changes)
    errors = [[each.step(step, 0) for step in range(2)] for each in (ours, theirs)]
    assert errors[0][0] == errors[0][1] == pytest.approx(errors[1][0], rel=1e-3)  # the card reports late
    means = [
        torch.cat([part.flatten() for name, part in each.state().items() if name.endswith("mean")])
        for each in (ours, theirs)
    ]
    assert relative_error(*means) < 0.01


def test_a_checkpoint_moves_between_the_card_and_the_cpu(both, store):
    ours, theirs = both(**CLASSIC)
    for step in range(3):
        theirs.step(step, 0)
    ours.model.load_state_dict(theirs.model.state_dict())
    ours.start(theirs.state())
    before = flat_weights(theirs.model)
    ours.step(3, 0), theirs.step(3, 0)
    assert relative_error(flat_weights(ours.model) - before, flat_weights(theirs.model) - before) < 0.02
    assert ours.state()["adam.steps"] == 4


def test_without_alpha_the_card_learns_the_same_empty_space(both):
    opaque = PixelStore(tiny().splits["train"][:3], white=True)
    opaque.rgba[:, 3] = 255
    results = []
    for each in both(opaque, **CLASSIC):
        each._pruner.quiet.fill_(9)
        each.step(0, 0), each.step(1, 0)
        results.append(each.state()["quiet"] == 0)
    assert results[1].sum() > 200 and (results[0] != results[1]).sum() < 0.02 * results[1].sum()


@pytest.mark.parametrize("changes", [CLASSIC | {"skip_empty": False}, HASH], ids=["classic", "hash"])
@pytest.mark.slow
def test_an_overflow_drops_whole_rays_and_is_counted(card, store, changes):
    made = stepper(store, **changes | {"batch_samples": 500})
    if changes is HASH:
        made._tracer.learn(made._focus.source, made._ledger, Draw(0, 1, 0.0), Rates(0.0, 0.0), Work())
        learner = made._tracer._learner
        learner._samples_a_ray, learner._late = 0.0, type(learner._late)(learner._figures)
        made._focus.source.deck.cards[:] = made._focus.source.deck.errors.argmax()
        made._focus.source.pictures.tiles[:, 1:] = learner._pictures.tiles[:, 1:] = (
            12  # every ray is on the object
        )
    else:
        made._trainer._needs = [1.0, 1.0]
    errors, work = made.step(0, 0), made.backend.work
    assert 0 < work.dropped < 2 * work.rays and 0 < errors.final < 1
    assert flat_weights(made.model).isfinite().all()
    before = work.dropped
    made.step(1, 0)
    assert work.dropped == before  # the first reading stands in, and is not counted twice


@pytest.mark.parametrize("changes", [CLASSIC, HASH], ids=["classic", "hash"])
def test_a_step_that_overflows_float16_changes_only_the_scale(card, store, changes):
    made = stepper(store, precision="fp16", **changes)
    made.step(0, 0)
    adam = (made._tracer._learner if changes is HASH else made._trainer)._adam
    before = flat_weights(made.model)
    adam.scale.fill_(2.0**60)
    made.step(1, 0)
    assert torch.equal(flat_weights(made.model), before) and adam.scale == 2.0**59


def test_pictures_that_do_not_fit_are_drawn_on_the_host(card, store, monkeypatch, caplog):
    resident = stepper(store, **HASH)
    expected = resident.step(0, 0)
    monkeypatch.setattr("nerfkit.kernels.cuda.residence.free_bytes", lambda device: 1000)
    assert stepper(store, **HASH).step(0, 0) == pytest.approx(expected, rel=1e-4)
    assert caplog.text.count("drawn on the host") == 1


@pytest.mark.parametrize("changes", [CLASSIC, HASH], ids=["classic", "hash"])
@pytest.mark.slow
def test_running_out_of_memory_does_the_same_batch_in_smaller_parts(
    card, store, monkeypatch, caplog, changes
):
    from nerfkit.kernels.cuda.classic.trainer import CardTrainer
    from nerfkit.kernels.cuda.hashgrid.learner import Learner

    def means(made):
        made.step(0, 0)
        return torch.cat(
            [part.flatten() for name, part in made.state().items() if name.endswith(("mean", "adam.weights"))]
        )

    expected, made = means(stepper(store, **changes)), stepper(store, chunk=32, **changes)
    kind, calls = Learner if changes is HASH else CardTrainer, []
    trace = kind._trace

    def fail_once(self, *arguments):
        trace(self, *arguments)
        calls.append(arguments)
        if len(calls) == 2:  # with gradients already added
            raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(kind, "_trace", fail_once)
    assert relative_error(means(made), expected) < 1e-3
    assert made.backend.room.rays == 16 and "done again with --chunk 16" in caplog.text


def on_meta(store, changes, space):
    """A function that takes a step."""
    from nerfkit.kernels.cuda.checks import hashgrid
    from nerfkit.kernels.cuda.checks.trial import Trial, ragged_cells
    from nerfkit.kernels.cuda.hashgrid.tracer import CardTracer

    meta = torch.device("meta")
    if changes is HASH:
        trial = Trial(meta, torch.bfloat16, 0)
        net = trial.card(hashgrid.rough_net())
        cells = trial.card(ragged_cells())
        source = hashgrid.random_source()
        tracer = CardTracer(net, trial.dtype, Room(999, 99_999), Team(), pytest.fail)
        tracer.enter(cells, hashgrid.CURVED)
        ledger = Ledger(
            net.table.new_zeros(len(net.table), 2, 8),
            net.weights.expand(2, -1).clone(),
            cells.byte(),
            torch.zeros(3, 6),
        )
        return lambda step: tracer.learn(
            source, ledger, Draw(step, 200 + step, 0.3), Rates(1 / (1 + step), 0.1), Work()
        )
    settings = small_settings(**changes, N_rand=16_384, raw_noise_std=1.0, accumulate=2, grad_clip=1.0)
    model = ClassicModel(settings).to(meta)
    model.space = space
    if not space.is_ndc:  # a fixed grid, as a hull is
        model.occupancy = Occupancy.around(store.cameras, 2.0, 6.0, 16).to(meta)
    backend = choose_backend(settings.compute)
    licence = Licence(backend.device, Exam("nerf", "fp16"))
    made = new_stepper(
        model,
        dataclasses.replace(backend, device=meta, precision="fp16", licence=licence, uses_triton=True),
        store,
        settings,
    )
    made.start({})
    return lambda step: made.step(step, 0)


@pytest.mark.parametrize(
    ("changes", "in_ndc"),
    [({}, False), ({"no_batching": False}, True), (HASH, False)],
    ids=["hull", "NDC, pruned", "hash"],
)
def test_a_step_neither_copies_to_the_card_nor_reads_from_it(card, store, monkeypatch, changes, in_ndc):
    launches = use_meta_card(monkeypatch)
    step = on_meta(
        store, changes, Space.ndc(store.cameras[:1], 1.0) if in_ndc else Space.centred(np.ones(3), 2.0)
    )
    step(0)
    launches.clear()
    with Customs():
        step(1)
    assert len(launches) > 10


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x.sum().item(),
        lambda x: x[x > 0],
        lambda x: x + torch.ones(3),
        lambda x: torch.ones(3).to(x),
        lambda x: x.new_tensor([1.0]),
    ],
    ids=["item", "mask", "mix", "copy", "new_tensor"],
)
def test_that_test_catches_each_kind_of_fault(monkeypatch, fault):
    use_meta_card(monkeypatch)
    with pytest.raises((AssertionError, RuntimeError), match=r"host|expected device"), Customs():
        fault(torch.ones(3, device="meta"))


def test_late_readings_and_capacities():
    from nerfkit.kernels.cuda.replay import LAG, Late, rung

    late = Late(torch.zeros(1))
    read = [late.exchange(torch.tensor([float(step)]), step=step) for step in range(LAG + 4)]
    assert (
        [figures[0] for figures, _, _ in read]
        == [note["step"] for _, note, _ in read]
        == [0] * (LAG + 1) + [1, 2, 3]
    )
    assert [figures[0] for figures, _, is_new in read if is_new] == [0, 1, 2, 3]
    counts = [*range(3000), *np.geomspace(3000, 1e7, 3000).tolist()]
    assert all(
        count <= rung(count, 256) <= max(1024, 1.25 * math.ceil(count)) and rung(count, 256) % 256 == 0
        for count in counts
    )
    assert len({rung(count, 256) for count in range(50_000, 200_000)}) <= 10


@pytest.mark.gpu
@pytest.mark.parametrize(
    "changes", [{}, {"model": "hash", "lrate": 0.03, "refine_poses": True}], ids=["classic", "hash"]
)
def test_a_real_card_trains_on_graphs_without_waiting(store, caplog, changes):
    made = stepper(store, device="cuda", precision="auto", N_iters=400, **changes)
    assert made.backend.uses_triton, caplog.text
    errors = [made.step(step, 0).final for step in range(400)]
    assert np.nanmean(errors[-20:]) < 0.1 * np.nanmax(errors) and "warning" not in caplog.text.lower()
    if not changes:
        torch.cuda.set_sync_debug_mode("error")
        try:
            made.step(400, 0)
        finally:
            torch.cuda.set_sync_debug_mode("default")
