"""`scripts/gpu_check`, with its stages stood in for, and the packing of what it needs offline."""

import json
import re
import runpy
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from nerfkit import load_scene
from tests.helpers import write_scene

ROOT = Path(__file__).parents[2]
RUN = {"backend": "Triton kernels", "iters_per_s": 1, "samples_per_s": 1, "card_memory_mib": 999}


def script(name, monkeypatch, *arguments):
    """Return the globals of a copy of a script in the test's folder, where it then keeps `offline/`."""
    Path("scripts").mkdir(exist_ok=True)
    shutil.copy(ROOT / "pyproject.toml", ".")
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    return runpy.run_path(shutil.copy(ROOT / "scripts" / name, "scripts"))


def write_wheel(folder, name):
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(folder / f"{name}-999-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", "")
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: 999\n"
        wheel.writestr(f"{name}-999.dist-info/METADATA", metadata)
        wheel.writestr(f"{name}-999.dist-info/WHEEL", "Wheel-Version: 1.0\n")


@pytest.fixture
def gpu_check(monkeypatch):
    """Return a function that runs the script with stages that pass, but for what `during` raises."""

    def run(during=lambda command, options: None, speedup=12.0, backend="Triton kernels"):
        timed = {"default": RUN | {"speedup": speedup}}
        replies = {
            "-c": json.dumps(["A GPU", "bf16", "torch 2"]),
            "nerfkit.train": f"Running on cuda:0, {backend}, bf16.\n",
            "eval": json.dumps({"psnr": 36.0}),
            "nerf": json.dumps({"runs": timed, "hash": None, "splat": None}),
            "hash": json.dumps({"runs": {}, "hash": {"runs": timed}, "splat": None}),
            "splat": json.dumps({"runs": {}, "hash": None, "splat": {"runs": timed}}),
        }

        def stage(command, text=False, **options):
            assert options.get("timeout", 0) < 480
            during(command, options)
            reply = next((reply for word, reply in replies.items() if word in command), "fine")
            return subprocess.CompletedProcess(command, 0, reply if text else reply.encode(), b"")

        monkeypatch.setattr(subprocess, "run", stage)
        return script("gpu_check", monkeypatch)["main"]()

    return run


def hang_in_doctor(command, options):
    if "doctor" in command:
        raise subprocess.TimeoutExpired(command, 1)


@pytest.mark.parametrize(
    ("changes", "misses"),
    [({}, 0), ({"speedup": 9.0}, 1), ({"during": hang_in_doctor}, 1), ({"backend": "plain torch"}, 3)],
)
def test_the_report_has_every_stage_and_marks_what_fell_short(gpu_check, changes, misses):
    assert gpu_check(**changes) == bool(misses)
    report = Path("gpu_check.md").read_text()
    assert report.count("**no**") == misses and report.count("\n## ") == 12 and "1.05 GB" in report


def test_a_check_that_is_cut_short_has_reported_what_tells_most(gpu_check):
    def killed(command, options):
        if "bench" in command:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        gpu_check(killed)
    report = Path("gpu_check.md").read_text()
    assert re.findall(r"(?m)^## (.+?) of", report) == [*["Self-test"] * 3, *["20 s"] * 3, "Score"]
    assert "36.00 dB" in report and "| Benchmark of nerf | started, and not finished |" in report


def test_the_packed_scenes_are_used_and_only_the_missing_wheels(gpu_check, tmp_path):
    for name in ("numpy", "not_installed_here"):
        write_wheel(Path("offline/wheels"), name)
    for name in ("Easyship", "lego"):
        Path("offline", name).mkdir()
    words, modules = set(), set()

    def look(command, options):
        words.update(command)
        modules.update(path.name for path in Path(options["env"]["PYTHONPATH"].split(":")[1]).glob("*.py"))

    assert gpu_check(look) == 0
    assert modules == {"not_installed_here.py"} and "lego to 35 dB" in Path("gpu_check.md").read_text()
    assert words >= {str(tmp_path / "offline" / name) for name in ("Easyship", "lego")}


@pytest.mark.extra("pip")
@pytest.mark.slow
def test_packing_keeps_the_pixels_and_takes_the_small_wheels(monkeypatch, tmp_path):
    source, packer = write_scene(Path("data/Easyship")), script("pack_offline.py", monkeypatch, "data")
    for requirement in packer["small_dependencies"]():
        write_wheel(tmp_path / "index", re.split("[<>=]", requirement)[0].replace("-", "_"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "index"))
    packer["main"]()
    wheels = {path.name.partition("-")[0] for path in Path("offline/wheels").iterdir()}
    assert wheels >= {"configargparse", "pytest", "pluggy"} and not wheels & {"torch", "imageio_ffmpeg"}
    before, after = (load_scene(folder, testskip=1) for folder in (source, "offline/Easyship"))
    for split in ("train", "val"):
        assert len(after.cameras(split)) == len(before.cameras(split))
        np.testing.assert_array_equal(after.image(1, split), before.image(1, split))
        np.testing.assert_array_equal(after.cameras(split)[1].pose, before.cameras(split)[1].pose)

    monkeypatch.setitem(packer["main"].__globals__, "MOST_BYTES", 1000)
    with pytest.raises(SystemExit, match="Leave out a scene"):
        packer["main"]()
    assert Path("offline/Easyship/transforms_train.json").exists()
