"""An experiment is never answered with an old run, and the same command still finds its own."""

import json
import logging
import shutil
import sys
from pathlib import Path

import pytest
import torch

import nerfkit as api
from nerfkit.runs.resolve import resolve
from tests.helpers import SMALL_VALUES, checkpoint_of, contents, metrics, names
from tests.own_models import Voxels, Whole
from tests.promises.observing import RELEASED, copy_run

HASH = {"hash_bits": 10, "batch_samples": 500, "N_iters": 3, "device": "cpu"}
OWN = {"expname": "run", "device": "cpu", "N_samples": 8, "N_importance": 0, "N_rand": 32, "N_iters": 2}


def fit(**changes):
    return api.fit("builtin:tiny", **HASH | changes)


def solid(output, batch):
    return {"solid": -0.01 * output.opacity.mean()}


def warnings(caplog):
    return " ".join(record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING)


def interrupted(train, *arguments):
    """Leave a run of 4 steps at its second."""
    train("--i_weights", 2, *arguments)
    checkpoint_of().unlink()


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"lrate": 0.01}, "lrate = 0.03, not 0.01"),
        ({"seed": 1}, "seed = 0, not 1"),
        ({"seed": 1, "N_iters": 5}, "seed = 0, not 1"),
        ({"hash_bits": 9}, "hash_bits = 10, not 9"),
        ({"N_iters": 2}, "N_iters = 3, not 2"),
        ({"half_res": True}, "half_res = False, not True"),
        ({"extra_loss": solid}, "no extra loss"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_settings_start_a_numbered_run_and_say_so(caplog, change, said):
    first = fit()
    before = contents(first.path)
    second = fit(**change)
    assert (first.path.name, second.path.name) == ("tiny-hash", "tiny-hash-2")
    assert contents(first.path) == before
    assert [line["step"] for line in second.metrics] == [change.get("N_iters", 3)]
    assert not torch.equal(first.field.field.weights, second.field.field.weights)
    assert f"new run in {second.path}" in warnings(caplog) and said in warnings(caplog)


def test_each_call_finds_its_own_run_again_and_a_longer_one_extends_it():
    for _ in range(2):
        assert [fit(seed=seed).path.name[9:] for seed in (0, 1, 2)] == ["", "-2", "-3"]
    longer = fit(seed=1, N_iters=5, i_print=1, chunk=999)  # the last two change nothing that it learns
    assert longer.path.name == "tiny-hash-2" and [line["step"] for line in longer.metrics] == [3, 4, 5]
    assert fit(seed=1, resume=False).path.name == "tiny-hash-4"


@pytest.mark.parametrize("given", [{"near": 2.5}, {"exposure": True}, {"blender_factor": 2}], ids=str)
def test_a_setting_that_is_left_out_is_not_taken_from_a_run_that_was_given_it(given):
    assert [fit(**each).path.name for each in (given, {})] == ["tiny-hash", "tiny-hash-2"]


def test_another_device_extends_a_run_but_is_not_answered_with_it():
    runs = [fit(), fit(device="cpu:0", N_iters=4), fit(N_iters=4)]
    assert [run.path.name for run in runs] == ["tiny-hash", "tiny-hash", "tiny-hash-2"]


def test_the_first_command_finds_a_run_that_was_since_resumed_from_its_folder(train, nerfkit):
    train("--half_res")
    nerfkit("train", "--config", "logs/run", "--N_iters", 5)
    assert "Resuming" in train("--half_res", "--N_iters", 6) and names("logs") == ["run"]


def test_another_scene_of_the_same_name_is_another_run_and_a_moved_one_is_not(scene_folder):
    def run_of(folder, resume=None):
        return api.fit(folder, **HASH, calibrate="off", camera_axes="RUB", resume=resume).path.name

    copy = shutil.copytree(scene_folder, Path("other/scene"))
    assert [run_of(scene_folder), run_of(copy, resume=True)] == ["scene-hash", "scene-hash-2"]
    Path("other").rename("moved")
    assert [run_of("moved/scene"), run_of(scene_folder)] == ["scene-hash-2", "scene-hash"]


def test_an_unfinished_run_takes_other_settings_only_when_asked(train, nerfkit):
    interrupted(train)
    said = train("--lrate", 0.001)
    assert "run-2" in said and "--resume" in said and "Resuming" not in said
    shutil.rmtree("logs/run-2")
    said = train("--lrate", 0.001, "--resume")
    assert "warning: Changed settings: " in said and "Resuming" in said and names("logs") == ["run"]
    # It is finished now, so nothing builds on it.
    assert "run-2" in nerfkit("train", "--config", "logs/run", "--seed", 1, "--N_iters", 6, "--resume").err
    assert [line["step"] for line in metrics()] == [4] and metrics("logs/run-2")[0]["step"] == 6


def test_the_same_command_resumes_an_unfinished_numbered_run_and_renders_it(train):
    train()
    train("--seed", 1, "--i_weights", 2)
    checkpoint_of("logs/run-2").unlink()
    assert "Found step 2" in train("--seed", 1) and names("logs") == ["run", "run-2"]
    train("--seed", 1, "--render_only", "--render_test", "--render_factor", 8)
    assert "renderonly_test_000004" in names("logs/run-2")


def test_a_run_goes_with_the_weights_that_it_started_from_though_they_move(train, trained):
    weights = shutil.copy(checkpoint_of(trained("nerf")), "start.safetensors")
    train("--ft_path", weights, "--N_iters", 301)
    Path("moved").mkdir()
    assert "Resuming" in train("--ft_path", shutil.move(weights, "moved"), "--N_iters", 302)
    assert "start.safetensors, not None" in train("--N_iters", 2) and metrics("logs/run-2")[-1]["step"] == 2


def test_torchrun_starts_no_further_run_when_it_restarts_a_command(train, monkeypatch):
    train()
    monkeypatch.setattr("nerfkit.runs.folder.launch_name", lambda: "the same launch")
    train("--resume", "off")
    assert "already finished" in train("--resume", "off") and names("logs") == ["run", "run-2"]


def test_a_numbered_name_that_is_someone_elses_is_passed_over(train):
    train()
    Path("logs/run-2").mkdir()
    Path("logs/run-2/notes.txt").write_text("mine")
    assert "run-3" in train("--seed", 1) and names("logs/run-2") == ["notes.txt"]


def test_a_loss_of_your_own_resumes_only_when_asked_and_with_the_same_terms(caplog, nerfkit):
    assert [fit(extra_loss=solid).path.name for _ in range(2)] == ["tiny-hash", "tiny-hash-2"]
    assert "resume=True" in warnings(caplog)
    before = contents("logs")
    for loss in (None, lambda output, batch: output.opacity.mean()):
        for steps in (3, 5):
            with pytest.raises(api.InputError, match="loss terms rgb, solid, and this has rgb"):
                fit(extra_loss=loss, N_iters=steps, resume=True)
    assert "solid" in nerfkit("train", "--config", "logs/tiny-hash", "--N_iters", 5, status=2).err
    assert contents("logs") == before

    run = fit(extra_loss=solid, N_iters=5, resume=True)
    assert run.path.name == "tiny-hash-2" and [line["step"] for line in run.metrics] == [3, 5]
    assert fit(N_iters=5).path.name == "tiny-hash-3"


def test_the_check_of_the_terms_changes_no_bit_of_a_resumed_run():
    straight = fit(extra_loss=solid, N_iters=4, i_weights=2)
    checkpoint_of(straight.path).unlink()
    resumed = fit(extra_loss=solid, N_iters=4, resume=True)
    assert resumed.path == straight.path and torch.equal(
        resumed.field.field.table, straight.field.field.table
    )


def test_a_term_that_starts_late_does_not_stop_a_run_from_resuming():
    class Late(Whole):
        def get_loss_dict(self, output, batch):
            return super().get_loss_dict(output, batch) | ({"late": self.gain} if self.steps > 0 else {})

    api.fit("builtin:tiny", model=Late, **OWN)
    assert api.fit("builtin:tiny", model=Late, **OWN | {"N_iters": 3}, resume=True).path.name == "run"


def test_a_model_of_your_own_is_trained_again_unless_it_is_resumed():
    runs = [api.fit("builtin:tiny", model=Voxels, resume=resume, **OWN) for resume in (True, None, True)]
    assert [run.path.name for run in runs] == ["run", "run-2", "run-2"]


def test_the_command_line_goes_by_the_code_of_a_model_and_of_its_neighbours(nerfkit, monkeypatch):
    source = Path(__file__).with_name("own_models.py").read_text().replace("F.softplus", "shapes.rectify")
    model, neighbour = Path("mine.py"), Path("shapes.py")
    flags = [word for key, value in OWN.items() for word in (f"--{key}", value)]
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def train(*more):
        try:
            nerfkit("train", "--datadir", "builtin:tiny", "--model", "mine.py:Voxels", *flags, *more)
        finally:
            del sys.modules["shapes"]
        return names("logs")

    neighbour.write_text("from torch import relu as rectify")
    model.write_text(f"import shapes\n{source}")
    assert train() == ["run"]
    model.write_text(f"import shapes  # a comment\n{source}")
    assert train("--N_iters", 3) == ["run"]
    neighbour.write_text("from torch import tanh as rectify")
    assert train("--N_iters", 3) == ["run", "run-2"]
    model.write_text(f"import shapes\n{source.replace('10 *', '20 *')}")
    assert train("--N_iters", 3) == ["run", "run-2", "run-3"]
    assert "has changed since" in nerfkit("eval", "logs/run", "--model", "mine.py:Voxels").err
    assert not nerfkit("eval", "logs/run-3", "--model", "mine.py:Voxels").err
    del sys.modules["shapes"]


@pytest.mark.parametrize("stored", sorted(RELEASED.glob("run*")), ids=lambda path: path.name)
def test_a_released_run_is_found_by_its_first_command_and_by_no_other(train, stored):
    run = copy_run(stored, "nerf")
    command = "--netwidth", 16, "--netwidth_fine", 16, "--basedir", ".", "--expname", "nerf", "--N_iters", 201
    assert "Resuming" in train(*command)
    assert "near = 2.0, not 3.0" in train(*command, "--near", 3, "--N_iters", 1)
    assert metrics(run)[-1]["step"] == 201


def test_a_released_run_with_an_extra_loss_is_known_by_its_metrics(nerfkit):
    run = copy_run(RELEASED / "run1-checkpoint2-baselines1", "hash")
    (line,) = metrics(run)
    line["losses"]["solid"] = -0.001
    (run / "metrics.jsonl").write_text(json.dumps(line) + "\n")
    assert "rgb, solid" in nerfkit("train", "--config", run, "--N_iters", 201, status=2).err
    assert api.fit(config=run, N_iters=201, extra_loss=solid, resume=True).step == 201


@pytest.mark.parametrize(
    ("config", "flags", "model"),
    [
        (None, {}, "hash"),
        (None, {"N_iters": 9, "lrate": 0.01, "near": 1.0, "half_res": True, "N_rand": None}, "hash"),
        (None, {"N_rand": 512}, "nerf"),
        (None, {"netwidth": 64}, "nerf"),
        (None, {"use_viewdirs": False}, "nerf"),
        (None, {"model": "hash", "N_rand": 512}, "hash"),
        (None, {"ft_path": "200000.tar"}, "nerf"),
        (None, {"ft_path": str(RELEASED / "run1-checkpoint1-baselines1" / "nerf")}, "nerf"),
        (None, {"ft_path": str(RELEASED / "run1-checkpoint1-baselines1" / "hash")}, "hash"),
        (None, {"ft_path": str(RELEASED / "run1-checkpoint2-baselines1" / "compact.safetensors")}, "hash"),
        ("easyship", {}, "nerf"),
        ("easyship-fast", {}, "hash"),
    ],
)
def test_the_model_is_hash_unless_a_config_a_flag_or_the_weights_are_classic(config, flags, model):
    assert resolve(config, {"datadir": "builtin:tiny"} | flags).model == model


def test_resume_and_no_reload_contradict_each_other():
    with pytest.raises(api.InputError, match="only one"):
        api.fit(**SMALL_VALUES, resume=True, no_reload=True)
