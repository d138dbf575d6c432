"""Programs written against a release keep working, and what a release stored still opens."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from nerfkit.watch.records import Pace
from nerfkit.watch.saved import saved_pace
from tests.helpers import metrics
from tests.release import MODELS, RELEASED, SURFACE, picture, surface

STORED = sorted(path.parent for path in RELEASED.glob("*/baselines.json"))


def test_nothing_public_has_gone_or_is_unrecorded(train):
    train("--i_print", 2)
    now, released = set(surface("logs/run")), set(SURFACE.read_text().splitlines())
    assert not released - now, "programs may rely on these"
    assert not now - released, "if these are meant to be public, run `python -m tests.release`"


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("stored", STORED, ids=lambda path: path.name)
def test_a_stored_run_renders_reports_and_resumes(nerfkit, stored, model):
    run = shutil.copytree(stored / model, Path(model))
    assert np.abs(picture(run) - np.load(stored / f"{model}.npy")).mean() < 2e-3

    assert json.loads(nerfkit("doctor", run, "--json").out)["verdict"]
    nerfkit("report", run)
    nerfkit("render", run, "--path", stored / "camera_path.json", "--size", 8, "--out", "frames")
    assert len(list(Path("frames").rglob("*.png"))) == 3

    before = metrics(run)
    printed = nerfkit("train", "--config", run / "args.txt", "--N_iters", 220).out
    assert "Resuming" in printed and metrics(run)[: len(before)] == before
    assert metrics(run)[-1]["step"] == 220 and metrics(run)[-1]["psnr"] > before[-1]["psnr"] - 1


@pytest.mark.parametrize("stored", STORED, ids=lambda path: path.name)
def test_a_saved_benchmark_is_read(monkeypatch, stored):
    monkeypatch.setenv("NERFKIT_STATE", str(stored))
    monkeypatch.setattr("platform.node", lambda: "host")
    assert saved_pace("cpu (any), default, fp32") == Pace(0.25, 1e9)
