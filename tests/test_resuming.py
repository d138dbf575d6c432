"""A run is the folder that is named, and resuming it changes nothing without a word."""

import logging
import os
import shutil
import sys
from pathlib import Path

import imageio.v3 as iio
import pytest

from nerfkit.runs.folder import RunFolder
from tests.helpers import checkpoint_of, contents, names


def steps(run):
    return [int(path.stem[5:]) for path in RunFolder(Path(run)).checkpoints()]


@pytest.mark.parametrize("config", ["backup/a/args.txt", "backup/a"])
def test_a_copy_or_a_moved_run_is_trained_where_it_is(train, nerfkit, config):
    train()
    before = contents(shutil.copytree("logs/run", "backup/a"))
    assert "Resuming" in nerfkit("train", "--config", config, "--N_iters", 5).out
    assert steps("backup/a") == [4, 5] and contents("logs/run") == before

    shutil.rmtree("logs")
    Path("backup/a").rename("b")
    nerfkit("train", "--config", "b/args.txt", "--N_iters", 6)
    assert steps("b") == [4, 5, 6] and names(".") == ["b", "backup"] and names("backup") == []


def test_resuming_keeps_the_checkpoints_that_the_run_kept_unless_a_flag_says_otherwise(train):
    train("--N_iters", 5, "--i_weights", 1, "--keep_checkpoints", 0)
    assert "still keeps all" in train("--N_iters", 6)
    settings = Path("logs/run/args.txt")
    settings.write_text(settings.read_text() + "keep_checkpoints = 2\n")
    train("--N_iters", 7, "--config", settings)
    assert steps("logs/run") == [1, 2, 3, 4, 5, 6, 7]
    train("--N_iters", 8, "--keep_checkpoints", 2)
    assert steps("logs/run") == [7, 8]


def test_each_change_is_named_and_a_harmful_one_keeps_the_model_as_it_was(train):
    train()
    assert "not applied: i_print = 7 (was 100)" in train("--i_print", 7)

    train("--N_iters", 6, "--i_weights", 1)
    checkpoint_of().unlink()
    sound = checkpoint_of().read_bytes()
    said = train("--N_iters", 9, "--N_rand", 64, "--near", 3.9, "--lrate", 0.01, "--i_weights", 1, "--resume")
    assert "N_iters = 9 (was 6), N_rand = 64 (was 256)" in said and "N_rand = 64 (was 256) can" not in said
    assert "warning: near = 3.9 (was 2.0) can spoil" in said and "warning: lrate = 0.01" in said
    assert Path("logs/run/checkpoints/kept_step_000005.safetensors").read_bytes() == sound
    assert steps("logs/run") == [7, 8, 9]


@pytest.mark.parametrize("photo", ["train/r_7.png", "val/r_2.png"])
def test_eval_refuses_other_photos(train, nerfkit, scene_folder, photo):
    train("--datadir", scene_folder, "--calibrate", "off")
    other = shutil.copytree(scene_folder, Path("other"))
    nerfkit("eval", "logs/run", "--datadir", other)
    iio.imwrite(other / photo, iio.imread(other / photo)[..., [2, 0, 1, 3]])
    assert f"{Path(photo)} has changed" in nerfkit("eval", "logs/run", "--datadir", other, status=2).err


@pytest.mark.parametrize("name", ["[v2]", *[os.fsdecode(b"caf\xe9")] * (sys.platform == "linux")])
def test_any_name_serves_for_a_run_and_its_scene(train, nerfkit, scene_folder, monkeypatch, name):
    monkeypatch.setattr(logging.getLogger("nerfkit"), "propagate", False)  # xdist could not send such a log
    train("--datadir", scene_folder.rename(name), "--expname", name, "--calibrate", "off")
    run = Path("logs", name)
    assert "Resuming" in nerfkit("train", "--config", run / "args.txt", "--N_iters", 5).out
    assert "PSNR" in nerfkit("eval", run).out
    nerfkit("report", run)
    assert steps(run) == [4, 5] and (run / "report.html").exists()
