import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import safetensors.torch
import torch

from nerfkit.data.builtin import builtin_scene, true_surface
from nerfkit.data.builtin.models import FLOOR_Z
from nerfkit.data.extent import Subject
from nerfkit.data.pixels import PixelStore
from nerfkit.errors import InputError, RunError
from nerfkit.models.hashgrid.model import HashModel
from nerfkit.outputs.renderer import Renderer
from nerfkit.outputs.scores import psnr
from nerfkit.rays.pixels import ErrorMap
from nerfkit.runs.checkpoint import load_checkpoint, save_checkpoint
from nerfkit.runs.resolve import resolve
from nerfkit.training.trainer import Trainer
from tests.helpers import checkpoint_of, edit_json, metrics, tiny, write_scene

RUN = Path("logs/run")


@pytest.fixture
def fit(nerfkit):
    def run(*arguments, status=0):
        usual = "--datadir", "builtin:tiny", "--expname", "run", "--device", "cpu", "--batch_samples", 2048
        return "".join(
            nerfkit("train", "--model", "hash", *usual, "--N_iters", 250, *arguments, status=status)
        )

    return run


@pytest.fixture
def score(nerfkit):
    return lambda *arguments: json.loads(nerfkit("eval", RUN, "--json", *arguments).out)["psnr"]


def trainer(frames=None, **changes):
    flags = {"model": "hash", "datadir": "builtin:tiny", "near": 2.0, "far": 6.0, "device": "cpu"}
    settings = resolve(None, flags | {"batch_samples": 2048, "N_iters": 300} | changes)
    model, store = HashModel(settings), PixelStore(frames or tiny().splits["train"], white=True)
    model.subject = Subject(distance=4.0)
    model.prepare(settings.compute, training=True, fused=True)
    return Trainer(model, store, {})


@pytest.mark.parametrize(
    "arguments",
    [
        (),
        pytest.param(("--backend", "reference"), marks=pytest.mark.slow),
        ("--white_bkgd", "off"),
        ("--hash_bits", 10, "--seed", 5),
        pytest.param(("--device", "cuda"), marks=pytest.mark.gpu),
    ],
    ids=lambda arguments: " ".join(map(str, arguments[:2])),
)
def test_the_tiny_scene_trains_to_a_real_psnr(fit, score, arguments):
    assert "warning" not in fit(*arguments)
    assert score() > 25  # an empty picture scores about 11 dB
    assert score("--backend", "reference") == pytest.approx(score(), abs=0.02)
    assert all(
        line[key] > 0 for line in metrics() for key in ("rays_per_s", "samples_per_s", "tflops", "psnr")
    )


@pytest.mark.parametrize("scale", [1e-3, 100])
@pytest.mark.slow
def test_the_scenes_units_and_place_do_not_matter(fit, score, tmp_path, scale):
    def moved(document):
        for frame in document["frames"]:
            for row, offset in zip(frame["transform_matrix"], (7, -3, 20), strict=False):
                row[3] = (row[3] + offset) * scale

    edit_json(folder := write_scene(tmp_path / "scene"), moved)
    fit("--datadir", folder)
    assert score() > 25


def without_alpha(level):
    def flattened(frame):
        rgba = frame.read(32, 32) / 255
        colours = 255 * rgba[..., :3] * rgba[..., 3:] + level * (1 - rgba[..., 3:])
        return replace(
            frame, read=lambda *_: np.dstack([colours.round(), np.full((32, 32), 255)]).astype(np.uint8)
        )

    return [flattened(frame) for frame in tiny().splits["train"]]


def held_out_psnr(made, steps, frames):
    for step in range(steps):
        made.step(step, 0)
    return np.mean(
        [psnr(Renderer(made.model).render(each.camera).rgb, each.pixels(True)[..., :3]) for each in frames]
    )


@pytest.mark.slow
def test_an_object_on_plain_white_scores_as_with_alpha():
    twins = trainer(N_iters=250), trainer(without_alpha(255), N_iters=250)
    with_alpha, on_white = (held_out_psnr(made, 250, tiny().splits["val"]) for made in twins)
    assert not twins[1].model.is_unbounded and on_white > with_alpha - 1 > 24
    assert trainer(without_alpha(200)).model.is_unbounded


def test_a_white_highlight_is_not_background():
    store = PixelStore(without_alpha(255), white=True)
    before = store.silhouette(0) > 0
    row, column = np.argwhere(cv2.erode(before.astype(np.uint8), np.ones((5, 5))))[0]
    store.image(0)[row, column] = 255
    assert 0.1 < before.mean() < 0.6 and np.array_equal(store.silhouette(0) > 0, before)


@pytest.mark.slow
def test_a_room_has_no_false_surfaces():
    """Density that creeps out from the table, or hangs in the air, would hide the plain floor."""
    scene, steps = builtin_scene("room"), 1200
    made = trainer(scene.splits["train"], near=0.5, far=1e4, N_iters=steps, batch_samples=None, hash_bits=16)
    score, shares = held_out_psnr(made, steps, scene.splits["val"]), []
    for camera in scene.cameras("val"):
        points = true_surface("room", camera)
        depths = Renderer(made.model).render(camera, depth=True).depth.ravel()
        is_floor = np.abs(points[:, 2] - FLOOR_Z) < 1e-6
        shares.append((depths / ((points - camera.position) @ camera.forward))[is_floor])
    ratios = np.concatenate(shares)
    assert len(ratios) > 5000 and score > 30
    assert (ratios < 0.8).mean() < 0.05


@pytest.mark.slow
def test_another_shape_runs_on_the_twins_and_says_so(fit, score):
    shape = (
        "--hash_levels",
        5,
        "--hash_features",
        2,
        "--hash_width",
        24,
        "--hash_bits",
        22,
        "--batch_samples",
        512,
    )
    printed = fit(*shape, "--N_iters", 100)
    assert "plain torch (far slower: the tuned kernels take only 6 levels of 8 features" in printed
    field = load_checkpoint(checkpoint_of(RUN)).model.field
    assert field.net().shape == (5, 2, 24) and f"{len(field.table):,} entries of 2 features" in printed
    assert "a larger hash_bits changes nothing" in printed
    assert score() > 24
    assert "hash_levels = 5, not 6" in fit("--ft_path", RUN, status=2)


@pytest.mark.parametrize("seed", range(3))
def test_a_small_object_does_not_collapse(seed):
    def distant(frame):
        picture = np.zeros((96, 96, 4), np.uint8)
        picture[32:64, 32:64] = frame.read(32, 32)
        camera = replace(frame.camera.shifted(32), width=96, height=96)
        return replace(frame, camera=camera, read=lambda *_: picture)

    frames = [distant(frame) for frame in tiny().splits["train"]]
    made, truth = trainer(frames, seed=seed, N_iters=150), frames[5].pixels(True)
    assert (truth[..., 3] > 0).mean() < 0.05
    for step in range(150):
        made.step(step, 0)
    error = (Renderer(made.model).render(frames[5].camera).rgb / 255 - truth[..., :3] / 255) ** 2
    assert error.mean() < 0.05 * ((1 - truth[..., :3] / 255) ** 2).mean()


@pytest.mark.slow
def test_a_resumed_run_equals_a_straight_one(fit, monkeypatch):
    fit("--N_iters", 90, "--i_weights", 37, "--expname", "straight")
    start = "--ft_path", "logs/straight/checkpoints/step_000037.safetensors"
    fit("--N_iters", 90, *start)
    straight, resumed = (safetensors.torch.load_file(checkpoint_of(run)) for run in ("logs/straight", RUN))
    assert straight.keys() == resumed.keys()
    assert [name for name in straight if not torch.equal(straight[name], resumed[name])] == []
    assert "already finished" in fit("--N_iters", 90, *start)
    assert "Loaded step 90" in fit("--N_iters", 100, "--half_res", "--ft_path", RUN)


def test_a_run_is_rendered_reported_and_examined(fit, nerfkit):
    fit("--N_iters", 30, "--i_img", 20, "--i_testset", 20)
    fit("--render_only", "--render_test", "--testskip", 1)
    assert len(list((RUN / "renderonly_test_000030").glob("*.png"))) == 4
    assert (RUN / "val_000020.png").exists() and (RUN / "testset_000020").exists()
    nerfkit("report", RUN)
    assert "up to step" in nerfkit("doctor", RUN).out
    assert "no effect" not in nerfkit("train", "--config", RUN / "args.txt", "--N_iters", 31).out
    assert metrics()[-1]["step"] == 31


def test_another_models_weights_are_refused(fit, train):
    train()
    assert "model = nerf, not hash" in fit("--ft_path", RUN, status=2)
    Path("weights.tar").write_bytes(b"anything")
    assert "not a nerfkit checkpoint" in fit("--expname", "other", "--ft_path", "weights.tar", status=2)


@pytest.mark.parametrize("rate", [3, *(pytest.param(rate, marks=pytest.mark.slow) for rate in (1e4, 1e30))])
def test_a_learning_rate_far_too_high_recovers(fit, score, rate):
    assert "starts again with a learning rate of 0.03" in fit("--lrate", rate, "--N_iters", 400)
    assert score() > 24


def test_a_good_model_is_not_thrown_away_by_a_rate_that_ruins_it(fit, score):
    fit("--N_iters", 260, "--i_weights", 250)
    checkpoint_of(RUN).unlink()
    before = score()
    assert "Try a lower --lrate" in fit("--lrate", 30, "--N_iters", 1000, "--resume", status=1)
    assert score() == before


def test_a_run_too_short_to_notice_says_that_its_picture_is_blank(fit):
    assert "blank" in fit("--lrate", 1e3, "--N_iters", 15)


@pytest.mark.slow
def test_a_density_that_overflows_or_vanishes(caplog):
    made = trainer()
    with torch.no_grad():
        made.model.field.table.mul_(1e9)
    assert all(np.isfinite(made.step(step, 0).mse) for step in range(5))
    made = trainer()
    made.model.fog = torch.tensor(1e-30)
    with pytest.raises(RunError, match="lost all its density"):
        for step in range(300):
            made.step(step, 0)
    assert caplog.text.count("starts again") == 3


@pytest.mark.slow
def test_an_empty_grid_is_an_error_to_render_and_is_refilled_to_train(fit, nerfkit, score):
    fit("--N_iters", 50)
    saved = load_checkpoint(path := checkpoint_of(RUN))
    saved.model.occupancy.cells.zero_()
    save_checkpoint(saved, path)
    assert "grid is empty" in nerfkit("eval", RUN, status=1).err
    assert "filled again" in fit()
    assert score() > 25


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("model.field.hashing", lambda hashing: hashing + 2**20),
        ("model.field.table", lambda table: table[:100]),
        ("model.field.weights", lambda weights: weights[:-1]),
        ("model.field.weights", lambda weights: weights.half()),
        ("model.cutoffs", lambda cutoffs: cutoffs * 0),
        ("model.spacing", lambda spacing: spacing * 0),
        ("training.rmsprop.table", lambda moments: moments[:7]),
        ("training.life", lambda life: life[1:]),
    ],
)
@pytest.mark.slow
def test_a_checkpoint_whose_parts_do_not_fit_is_refused(fit, name, change):
    fit("--N_iters", 1)
    with safetensors.safe_open(path := checkpoint_of(RUN), "pt") as file:
        header, tensors = file.metadata(), {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    safetensors.torch.save_file(tensors | {name: change(tensors[name]).contiguous()}, path, header)
    assert "damaged" in fit(status=2)
    if name.startswith("model"):
        with pytest.raises(InputError, match=path.name):
            load_checkpoint(path)


def test_pixels_are_drawn_where_the_error_is_and_the_logged_error_is_of_all():
    store, cpu = (
        PixelStore([frame.shrunk(1.1) for frame in tiny().splits["train"]], white=True),
        torch.device("cpu"),
    )
    error_map = ErrorMap(store, cpu, cpu)
    errors = error_map.errors
    errors[:] = torch.where(torch.arange(len(errors)) % 10 == 0, 0.1, 0.001)
    error_map.rebuild()
    _, _, chosen, weights = error_map.tiles
    assert (chosen % 10 == 0).float().mean() > 0.35
    estimate = float((errors * weights)[chosen].mean())
    assert estimate == pytest.approx(np.average(errors, weights=error_map._sizes), rel=0.1)


class TestSettings:
    def test_a_datadir_alone(self):
        settings = resolve(None, {"model": "hash", "datadir": "some/scene"})
        assert (settings.run.expname, settings.data.white_bkgd) == ("scene-hash", True)
        assert (settings.train.max_time, settings.train.lrate) == (120, 0.03)

    def test_on_top_of_a_classic_config(self, caplog):
        Path("c.txt").write_text(
            "expname = a\ndatadir = d\nlrate = 5e-4\nN_samples = 9\nnear = 1\nN_iters = 70\n"
        )
        settings = resolve("c.txt", {"model": "hash"})
        assert "sets aside the config's keys for the classic model: lrate, N_samples." in caplog.text
        assert (settings.run.expname, settings.train.lrate, settings.sampling.near) == ("a-hash", 0.03, 1)
        assert (settings.train.N_iters, settings.train.max_time) == (70, 120)
        settings = resolve("c.txt", {"model": "hash", "expname": "b", "lrate": 0.1, "N_iters": 5})
        assert (settings.run.expname, settings.train.lrate, settings.train.max_time) == ("b", 0.1, None)

    def test_its_own_config_means_what_it_says(self):
        Path("c.txt").write_text("model = hash\nexpname = a\ndatadir = d\nlrate = 0.01\nN_iters = 70\n")
        settings = resolve("c.txt", {"model": "hash"})
        assert (settings.run.expname, settings.train.lrate, settings.train.max_time) == ("a", 0.01, None)

    def test_a_key_of_the_other_model_is_named(self, caplog):
        resolve(None, {"model": "hash", "datadir": "d", "N_rand": 7})
        resolve(None, {"model": "nerf", "datadir": "d", "hash_bits": 12})
        assert (
            "on the hash model: N_rand." in caplog.text and "on the classic model: hash_bits." in caplog.text
        )

    def test_the_shipped_configs(self):
        assert resolve("lego-fast", {}).model == "hash"
        stand_in = resolve("easyship-fast", {})
        assert (stand_in.data.datadir, stand_in.run.expname) == ("builtin:ship", "builtin-ship-fast")


@pytest.mark.slow
def test_a_later_start_compiles_nothing_and_writes_nothing_into_the_package(fit):
    fit("--N_iters", 20)
    command = [sys.executable, "-m", "nerfkit", "train", "--config", RUN / "args.txt", "--N_iters", "40"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ)
    assert "Finished at step 40" in done.stdout and "Compiling" not in done.stdout
    assert not list((Path(__file__).parents[1] / "nerfkit").rglob("*.nb[ic]"))
