"""`nerfkit train` and `nerfkit eval`, as a user meets them."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import cv2
import imageio.v3 as iio
import numpy as np
import pytest
import safetensors.torch
import torch

from nerfkit.bench.fast_models import TimingPlan
from nerfkit.cli import main
from nerfkit.config.settings import TrainSettings
from nerfkit.outputs.renderer import Renderer
from nerfkit.runs import checkpoint as checkpoints
from nerfkit.training import images as pictures
from nerfkit.training import meter
from tests.helpers import SMALL, checkpoint_of, contents, metrics, names, same_weights, tiny
from tests.promises import surface

RUN = Path("logs/run")


def newest(run=RUN):
    return checkpoints.load_checkpoint(checkpoint_of(run))


def endless_run():
    """In a process of its own, once it has logged a few steps."""
    command = [sys.executable, "-m", "nerfkit.train", *SMALL, "--N_iters", "1000000", "--i_print", "3"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    next(line for line in process.stdout if "TFLOP/s" in line)
    return process


def test_a_run_logs_real_figures_and_ends_with_a_score_and_a_picture(train):
    printed = train("--N_iters", 5, "--i_print", 2)
    assert names(RUN) == [
        ".lock",
        "args.txt",
        "checkpoints",
        "final.png",
        "metrics.jsonl",
        "result.json",
        "run.json",
        "telemetry.jsonl",
    ]
    assert [line["step"] for line in metrics()] == [2, 4, 5]
    for line in metrics():
        keys = "elapsed_s loss psnr iters_per_s rays_per_s samples_per_s tflops world_size"
        assert all(line[key] > 0 for key in keys.split())
        assert line["rays_per_s"] == pytest.approx(256 * line["iters_per_s"])
    for words in (
        "Running on cpu",
        "TFLOP/s",
        "ETA",
        "dB on 3 val views",
        str((RUN / "final.png").absolute()),
    ):
        assert words in printed
    np.testing.assert_array_equal(
        iio.imread(RUN / "final.png")[:, 32:], tiny().splits["val"][0].pixels(True)[..., :3]
    )


def test_each_output_keeps_its_own_interval(train):
    intervals = (
        "--i_img",
        3,
        "--i_weights",
        5,
        "--i_testset",
        4,
        "--i_tottest",
        6,
        "--i_video",
        7,
        "--i_print",
        0,
    )
    train("--N_iters", 7, "--testskip", 1, "--faketestskip", 2, "--render_factor", 3, *intervals)
    assert [name for name in names(RUN) if "_0" in name] == [
        *("testset_000004", "testset_000006", "val_000003.png", "val_000006.png", "video_000007")
    ]
    assert names(RUN / "checkpoints") == ["step_000005.safetensors", "step_000007.safetensors"]
    assert names(RUN / "testset_000004") == ["r_0.png", "r_2.png"]
    assert len(names(RUN / "testset_000006")) == 4
    assert iio.imread(RUN / "testset_000004" / "r_0.png").shape == (10, 10, 3)
    assert cv2.VideoCapture(str(RUN / "video_000007" / "video.mp4")).get(cv2.CAP_PROP_FRAME_COUNT) == 40


def test_a_failed_encoder_costs_neither_the_run_nor_the_frames(train, monkeypatch):
    monkeypatch.setenv("IMAGEIO_FFMPEG_EXE", sys.executable)
    assert "could not encode" in train("--i_video", 3, "--render_factor", 6)
    assert len(names(RUN / "video_000003")) == 40
    assert newest().step == 4


def test_the_preview_comes_by_the_clock_and_is_renewed(train, monkeypatch):
    written, write = [], pictures.write_png
    monkeypatch.setattr(
        pictures, "write_png", lambda path, image: (written.append(path.name), write(path, image))
    )
    monkeypatch.setattr(pictures, "_FIRST_PREVIEW_S", 0)
    monkeypatch.setattr(pictures, "_PREVIEW_EVERY_S", 0)
    assert train().count("preview.png") == 1
    assert written == ["preview.png"] * 3 + ["final.png"]


def test_a_long_eta_suggests_a_quicker_way(train, monkeypatch):
    monkeypatch.setattr(meter, "_SETTLED_S", 0)
    assert "--max_time 600" not in train()
    monkeypatch.setattr("nerfkit.config.settings.TrainSettings.seconds_left", lambda *_: 1200)
    assert train("--no_reload").count("needs another 20 min") == 1
    monkeypatch.setattr("nerfkit.config.settings.TrainSettings.seconds_left", lambda *_: 7200)
    printed = train("--no_reload", "--backend", "reference")
    assert printed.count("2.0 more hours") == printed.count("drop --backend reference") == 1


def test_the_forecast_is_made_again_from_the_steps_after_the_centre_crop(caplog):
    train = TrainSettings(N_iters=36_500, no_batching=True, precrop_iters=500)
    progress, elapsed = meter.Progress(train, 0, "hurry", shown=False), 0.0
    for step in range(1, 700):
        seconds = 0.5 if step <= 500 else 0.2
        progress.update(step, elapsed := elapsed + seconds, seconds, 0.01)
    first, second = caplog.messages
    assert "5.1 more hours. The first 500 steps" in first and "hurry" in first
    assert second == "At this speed the run needs 2.0 more hours."


@pytest.mark.parametrize(
    "arguments", [(), ("--no_batching", "off", "--raw_noise_std", 1, "--precision", "fp16")]
)
@pytest.mark.slow
def test_a_resumed_run_equals_a_straight_one(train, arguments):
    train("--N_iters", 8, "--expname", "straight", *arguments)
    train("--N_iters", 3, *arguments)
    assert "Resuming" in train("--N_iters", 8, *arguments)
    assert same_weights(newest().model, newest("logs/straight").model)
    assert metrics()[0]["elapsed_s"] < metrics()[1]["elapsed_s"]


def test_the_seed_and_the_saved_settings_decide_the_weights(train, nerfkit):
    train("--random_seed", 5)
    nerfkit("train", "--config", RUN / "args.txt", "--expname", "again")
    nerfkit("train", "--config", RUN / "args.txt", "--expname", "other", "--seed", 6)
    assert same_weights(newest().model, newest("logs/again").model)
    assert not same_weights(newest().model, newest("logs/other").model)


@pytest.mark.parametrize("limit", [("--N_iters", 3), ("--N_iters", 10**9, "--max_time", 0.3)])
def test_rerunning_a_finished_run_says_so_and_changes_nothing(train, limit):
    train(*limit)
    before = contents(RUN)
    assert f"already finished. Raise {limit[-2]}" in train(*limit)
    assert contents(RUN) == before


def test_steps_lost_in_a_crash_are_not_logged_twice(train):
    train("--i_weights", 2, "--i_print", 1)
    checkpoint_of(RUN).unlink()
    with (RUN / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "elaps')
    train("--i_print", 1)
    assert [line["step"] for line in metrics()] == [1, 2, 3, 4]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.slow
def test_a_signal_saves_and_the_run_resumes(train):
    with endless_run() as process:
        process.send_signal(signal.SIGTERM)
        printed = process.communicate(timeout=60)[0]
    assert process.returncode == 130
    assert "Traceback" not in printed
    step = newest().step
    assert step == metrics()[-1]["step"] >= 3
    train("--N_iters", step + 1)
    assert metrics()[-1]["step"] == step + 1


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.slow
def test_ctrl_c_saves_although_it_has_also_ended_the_reader_of_the_output():
    with endless_run() as process:
        process.stdout.close()
        process.send_signal(signal.SIGINT)
    assert newest().step >= 3


def test_a_picture_that_fails_in_any_way_does_not_cost_the_training(train, monkeypatch):
    monkeypatch.setattr(pictures, "write_png", lambda path, image: bytearray(1 << 60))
    assert train("--i_img", 2).count("Training goes on") == 3 and newest().step == 4


def test_no_bar_is_written_to_a_stream_that_is_not_a_terminal(train):
    printed = train("--i_print", 2, "--i_testset", 2)
    assert "\r" not in printed and "%|" not in printed and printed.count("ETA") == 2


def test_the_help_begins_with_examples_and_gives_the_defaults_that_apply(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert (
        text.index("examples:")
        < text.index("--max_time X")
        < text.index("--config FILE a")
        < text.index("--basedir")
    )
    for words in (
        "step [1024; --config: 4096]",
        "[0.03; splat: 1; nerf: 0.0005; --config: 0.0005; own: 0.005]",
        "black [on; --config: off]",
    ):
        assert words in text


def test_no_reload_destroys_nothing(train):
    train("--N_iters", 9)
    before = contents(RUN)
    (RUN / "notes.txt").write_text("mine")
    train("--no_reload", "--netwidth", 16)
    assert contents(RUN / "earlier_1") | {Path(".lock"): b""} == before
    assert (newest().step, (RUN / "notes.txt").read_text()) == (4, "mine")
    assert "no_reload = False" in (RUN / "args.txt").read_text()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("--netwidth", 16), "netwidth = 32, not 16"),
        (("--fov_x", 50), "fov_x = 40, not 50"),
        (("--camera_axes", "LDB"), "camera_axes = RUB"),
    ],
)
def test_resuming_with_another_model_or_other_cameras_is_refused(train, scene_folder, change, message):
    scene = ("--datadir", scene_folder, "--camera_axes", "RUB")
    train(*scene, "--i_weights", 2)
    checkpoint_of(RUN).unlink()
    before = contents(RUN)
    assert message in train(*scene, "--resume", *change, status=2)
    assert contents(RUN) == before


@pytest.mark.parametrize("arguments", [(), ("--no_reload",)])
def test_another_programs_folder_is_left_alone(train, arguments):
    RUN.mkdir(parents=True)
    (RUN / "args.txt").write_text("theirs")
    (RUN / "010000.tar").write_text("weights")
    assert "--ft_path" in train(*arguments, status=2)
    assert contents(RUN) == {Path("args.txt"): b"theirs", Path("010000.tar"): b"weights"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--datadir", "gone"), "no such folder"),
        (("--N_ran", 4), "Did you mean --N_rand?"),
        (("--near", 7), "near (7) must be less than far (6)"),
        (("--lindisp", "--near", 0), "lindisp"),
        (("--render_only",), "no checkpoint to render"),
        (("--ft_path", "gone.tar"), "gone.tar"),
        (("--config", "gone.txt"), "gone.txt"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(train, arguments, message):
    assert message in train(*arguments, status=2)
    assert not Path("logs").exists()


def test_eval_scores_every_view_from_the_saved_pixels(train, nerfkit):
    train("--N_iters", 30, "--testskip", 8)
    result = json.loads(nerfkit("eval", RUN, "--split", "val", "--out", "out", "--json").out)
    assert names("out") == ["r_0.png", "r_1.png", "r_2.png", "r_3.png", "scores.json"]
    scores = []
    for frame in tiny().splits["val"]:
        rgba = frame.read(32, 32) / 255
        truth = rgba[..., :3] * rgba[..., 3:] + 1 - rgba[..., 3:]
        scores.append(-10 * np.log10(np.mean((iio.imread(f"out/{frame.name}.png") / 255 - truth) ** 2)))
    assert (result["views"], result["psnr"]) == (4, pytest.approx(np.mean(scores), abs=0.01))
    assert 0 < result["ssim"] < 1

    # The grid is part of the model, so the plain backend draws the same pictures.
    plain = json.loads(nerfkit("eval", RUN, "--backend", "reference", "--json").out)
    assert plain["psnr"] == pytest.approx(result["psnr"], abs=0.01)


def test_test_poses_without_images_still_render(train, nerfkit, scene_folder):
    shutil.rmtree(scene_folder / "test")
    scene = ("--datadir", scene_folder, "--camera_axes", "RUB", "--testskip", 2)
    train(*scene)
    result = json.loads(nerfkit("eval", RUN, "--split", "test", "--out", "out", "--json").out)
    assert (result["psnr"], result["ssim"], result["views"]) == (None, None, 4)
    train(*scene, "--render_only", "--render_test")
    assert names(RUN / "renderonly_test_000004") == ["r_0.png", "r_2.png", "video.mp4"]
    assert "render_only = False" in (RUN / "args.txt").read_text()


def test_eval_finds_a_moved_scene_and_never_overwrites_it(train, nerfkit, scene_folder):
    train("--datadir", scene_folder, "--camera_axes", "RUB")
    assert "own images" in nerfkit("eval", RUN, "--out", scene_folder / "val", status=2).err
    scene_folder.rename("moved")
    assert "pass --datadir" in nerfkit("eval", RUN, status=2).err
    assert "4 views, PSNR" in nerfkit("eval", RUN, "--datadir", "moved").out


@pytest.mark.slow
def test_a_checkpoint_renders_alone_and_render_factor_matches_shrinking(train):
    train("--N_iters", 100)
    train("--render_only", "--render_test", "--render_factor", 2)
    saved = newest()
    saved.model.prepare(saved.settings.compute)
    full = Renderer(saved.model).render(saved.cameras["test"][0]).rgb
    small = iio.imread(RUN / "renderonly_test_000100" / "r_0.png")
    assert np.abs(full.reshape(16, 2, 16, 2, 3).mean(axis=(1, 3)) - small).mean() < 3


def test_unreadable_checkpoints_are_named(train, nerfkit, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "VERSION", checkpoints.VERSION + 1)
        train()
    path = checkpoint_of(RUN)
    assert "needs a newer nerfkit" in nerfkit("eval", RUN, status=2).err
    path.write_bytes(path.read_bytes()[:-100])
    assert f"{path.name}: the checkpoint is damaged" in nerfkit("eval", RUN, status=2).err
    safetensors.torch.save_file({"x": torch.ones(1)}, path)
    assert "not a nerfkit checkpoint" in nerfkit("eval", path, status=2).err


def test_the_shipped_config_trains_the_built_in_ship_when_easyship_is_absent(nerfkit):
    small = ("--netwidth", 16, "--netwidth_fine", 16, "--blender_factor", 8, "--N_iters", 1)
    printed = nerfkit("train", "--config", "configs/easyship.txt", *small)
    assert "built-in ship" in printed.err
    assert "fov 40.0" in printed.out
    assert names("logs") == ["builtin-ship"]


@pytest.mark.slow
def test_bench_prints_one_json_document(nerfkit, monkeypatch):
    monkeypatch.setattr("nerfkit.bench.fast_models.QUICK", TimingPlan(20, 10, 2, 0.05))
    monkeypatch.setattr("nerfkit.bench.ceiling._SECONDS", 0.1)
    result = json.loads(
        nerfkit("bench", "--datadir", "builtin:tiny", "--device", "cpu", "--N_rand", 4, "--json").out
    )
    surface.assert_kept(surface.bench, result)
    runs = result["runs"]
    assert list(runs) == ["reference", "skipping_off", "default"]
    assert runs["reference"]["samples_per_s"] / runs["reference"]["rays_per_s"] == pytest.approx(256)
    assert runs["default"]["speedup"] == runs["reference"]["step_s"] / runs["default"]["step_s"]
    assert result["ceiling_gflops"]["torch_fp32"] > 0
    hashed = result["hash"]["runs"]
    assert "reference backend" in hashed["reference"]["backend"]
    assert (
        hashed["default"]["speedup"]
        == hashed["default"]["samples_per_s"] / hashed["reference"]["samples_per_s"]
    )
    splats = result["splat"]["runs"]
    assert (
        splats["default"]["speedup"] == splats["default"]["iters_per_s"] / splats["reference"]["iters_per_s"]
    )
    table = nerfkit("bench", "--datadir", "builtin:tiny", "--model", "splat").out
    assert f"{result['splat']['gaussians']} Gaussians" in table and "Hash" not in table
    table = nerfkit("bench", "--datadir", "builtin:tiny", "--model", "hash").out
    assert "A view of 16x16" in table and "Classic" not in table
