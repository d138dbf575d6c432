"""What an experiment needs of a `Run`: scores, metrics, exports, videos, names and safe saving."""

import json
import shutil
import sys
import types
from pathlib import Path

import cv2
import pytest
import torch

import nerfkit as api
from tests.helpers import SMALL_VALUES, checkpoint_of, contents, metrics, names
from tests.own_models import Voxels


@pytest.fixture
def run(trained):
    return api.load_run(shutil.copytree(trained("hash"), Path("logs/run")))


def spoil(run):
    with torch.no_grad():
        run.field.field.weights.mul_(0.7)


def reported_psnr(nerfkit, folder):
    return json.loads(nerfkit("report", folder, "--json").out)["runs"][0]["psnr"]


def test_evaluate_and_metrics_are_those_of_the_command_line(run, nerfkit):
    scores = run.evaluate("test")
    assert json.loads(Path(scores["out"], "scores.json").read_text()) == scores
    assert json.loads(nerfkit("eval", run.path, "--split", "test", "--json").out) == scores
    assert run.metrics == metrics() and run.metrics[-1]["step"] == run.step


def test_the_scores_of_an_unsaved_change_are_not_stored_as_the_runs(run):
    stored = run.evaluate()
    before = contents(run.path)
    spoil(run)
    changed = run.evaluate()
    assert changed["psnr"] < stored["psnr"] - 1 and changed["out"] is None and contents(run.path) == before
    assert run.evaluate(out="mine")["psnr"] == changed["psnr"] and "scores.json" in names("mine")


def test_saving_keeps_the_earlier_model_with_its_scores(run, nerfkit):
    original, psnr = checkpoint_of().read_bytes(), run.evaluate()["psnr"]
    for _ in range(2):
        spoil(run)
        run.save()
    assert checkpoint_of("logs/run/earlier_1").read_bytes() == original and "earlier_2" not in names(run.path)
    assert reported_psnr(nerfkit, "logs/run/earlier_1") == psnr and reported_psnr(nerfkit, run.path) is None
    assert run.evaluate()["psnr"] == reported_psnr(nerfkit, run.path) < psnr - 1

    stale = api.load_run(run.path)
    run.save()  # which has been scored since
    assert "scores.json" in names("logs/run/earlier_2/eval_val_000700")
    with pytest.raises(api.InputError, match="saved or trained since"):
        stale.save()


def test_fit_does_not_return_a_model_that_was_changed_by_hand():
    api.fit(**SMALL_VALUES).save()
    assert api.fit(**SMALL_VALUES).path.name == "run-2"


def test_saving_a_lone_checkpoint_keeps_the_earlier_one_beside_it(run):
    original = run.export("out/a.safetensors").read_bytes()
    compact = api.load_run("out/a.safetensors")
    spoil(compact)
    saved = compact.save().read_bytes()
    assert names("out") == ["a.earlier_1.safetensors", "a.safetensors"] and names(".") == ["logs", "out"]
    assert Path("out/a.earlier_1.safetensors").read_bytes() == original != saved
    assert len(saved) == len(original)


@pytest.mark.parametrize("entries", ["as many", "more"])
def test_an_optimiser_still_trains_the_table_after_a_state_is_loaded(run, entries):
    camera = run.cameras()[0].resized(8, 8)
    optimiser = torch.optim.SGD(run.field.requires_grad_().parameters(), 1.0)
    table, state = (
        run.field.field.table,
        {name: part.clone() for name, part in run.field.state_dict().items()},
    )
    if entries == "more":
        state["field.table"] = torch.cat([state["field.table"], torch.zeros(8, 8)])
    with torch.no_grad():
        original = run.render(camera).colour
        table.zero_()
        assert not torch.equal(run.render(camera).colour, original)
        run.field.load_state_dict(state)
        assert torch.equal(run.render(camera).colour, original)
    run.render(camera).colour.sum().backward()
    optimiser.step()
    assert run.field.field.table is table and not torch.equal(table, state["field.table"])


def test_a_state_that_is_loaded_decides_the_next_image(run):
    camera = run.cameras()[0].resized(8, 8)
    before = run.render(camera).opacity
    run.field.load_state_dict({"fog": run.field.fog / 1000}, strict=False)
    assert run.render(camera).opacity.sum() < 0.9 * before.sum()


def test_each_camera_has_its_photos_name(scene_folder):
    scene = api.load_scene(scene_folder, calibrate="off")
    run = api.fit(scene, **{key: value for key, value in SMALL_VALUES.items() if key != "datadir"})
    for each in (scene, run, api.load_run(run.export("a.safetensors"))):
        assert [camera.name for camera in each.cameras("val")] == [f"r_{index}.png" for index in range(4)]
    assert run.cameras()[7].resized(4, 4).name == "r_7.png"


@pytest.mark.extra("skimage")
@pytest.mark.extra("trimesh")
def test_all_of_it_works_for_a_class_that_no_file_defines(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel", types.ModuleType("ipykernel"))
    cell = type("Field", (Voxels,), {"__module__": "__main__"})
    run = api.fit("builtin:tiny", model=cell, N_samples=24, N_importance=0, N_rand=256, lrate=0.3, N_iters=80)
    assert "100%|" in capsys.readouterr().err
    assert run.evaluate("val")["psnr"] > 18 and run.metrics[-1]["step"] == 80
    video = cv2.VideoCapture(str(run.video("a.mp4", frames=3, size=16)))
    assert [video.get(each) for each in (cv2.CAP_PROP_FRAME_COUNT, cv2.CAP_PROP_FRAME_WIDTH)] == [3, 16]
    assert run.export("a.ply", resolution=16, views=6).read_bytes().startswith(b"ply")
    assert api.load_run(run.export("a.safetensors"), model=cell).evaluate("val")["psnr"] > 18


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda run: run.evaluate("eval"), "no split"),
        (lambda run: run.export("a.stl"), "ends in .glb"),
        (lambda run: run.export("a.glb", resolution=2), "resolution must be"),
        (lambda run: run.export("a.glb", colour=True), "no option 'colour'"),
        (lambda run: run.video("a.avi"), ".mp4"),
        (lambda run: run.video("a.mp4", frames=0), "frames must be"),
        (lambda run: run.video("a.mp4", layers="heat"), "layers must be"),
    ],
)
def test_bad_calls(run, call, words):
    with pytest.raises(api.InputError, match=words):
        call(run)
