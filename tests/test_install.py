"""nerfkit installed outside its checkout, on other platforms, and without its video encoder."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.helpers import SMALL, contents

ROOT = Path(__file__).parents[1]


def call(*command, **environment):
    done = subprocess.run(
        list(map(str, command)), env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.extra("hatchling")
@pytest.mark.program("git")
def test_it_trains_a_shipped_config_and_runs_doctor_and_report(tmp_path):
    # A repository of what is in the checkout now, committed or not.
    for name in call("git", "-C", ROOT, "ls-files", "-co", "--exclude-standard").splitlines():
        if (ROOT / name).is_file():
            Path("copy", name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, Path("copy", name))
    for words in ("init -q", "add .", "-c user.name=test -c user.email=test@example.com commit -qm copy"):
        call("git", "-C", "copy", *words.split())
    pip = (sys.executable, "-m", "pip")
    alone = ("--no-deps", "--no-build-isolation", "--no-index")
    call(*pip, "wheel", *alone, "./copy")
    for target, origin in {
        "site": next(Path().glob("*.whl")),
        "from_git": f"git+{(tmp_path / 'copy').as_uri()}",
    }.items():
        call(*pip, "install", *alone, "--no-compile", "--target", target, origin)
    assert contents("from_git/nerfkit") == contents("site/nerfkit") and Path("from_git/bin/nerfkit").exists()
    shutil.rmtree("copy")

    def nerfkit(*arguments):
        return call(sys.executable, "site/bin/nerfkit", *arguments, PYTHONPATH=str(tmp_path / "site"))

    assert str(tmp_path) in call(
        sys.executable, "-c", "import nerfkit; print(nerfkit.__file__)", PYTHONPATH=str(tmp_path / "site")
    )
    assert "Finished at step 4" in nerfkit(
        "train", "--config", "configs/easyship.txt", *SMALL, "--backend", "reference"
    )
    assert json.loads(nerfkit("doctor", "logs/run", "--json"))["findings"] == []
    # A machine may have a real fault, such as a GPU that its torch cannot use, and only then is the status 1.
    doctor = subprocess.run(
        [sys.executable, "site/bin/nerfkit", "doctor", "--json"],
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        capture_output=True,
        text=True,
    )
    faults = [found for found in json.loads(doctor.stdout)["findings"] if found["severity"] != "info"]
    assert (doctor.returncode, doctor.stderr) == (int(bool(faults)), "")
    assert Path(nerfkit("report", "logs/run").strip()).exists()
    files = {path.name for path in Path("site/nerfkit").rglob("*")}
    assert files >= {"py.typed", "explorer.js", *(path.name for path in (ROOT / "configs").iterdir())}


@pytest.mark.slow
def test_only_a_video_needs_the_encoder(nerfkit, monkeypatch):
    program = (
        "import sys; sys.modules['imageio_ffmpeg'] = None; from nerfkit.cli import main; sys.exit(main())"
    )
    command = [sys.executable, "-c", program, "train", *SMALL, "--i_video", "3", "--render_factor", "6"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "Finished at step 4" in done.stdout, done.stderr
    assert (
        "pip install imageio-ffmpeg" in done.stderr
        and len(list(Path("logs/run/video_000003").iterdir())) == 40
    )

    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    assert "pip install imageio-ffmpeg" in nerfkit("render", "logs/run", "--out", "orbit.mp4", status=2).err
    nerfkit("render", "logs/run", "--out", "frames", "--frames", 1)


@pytest.mark.parametrize(("platform", "allowed"), [("darwin", False), ("linux", True), ("win32", True)])
def test_macos_14_is_not_offered_an_opencv_that_it_would_compile(platform, allowed):
    listed = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    limits = [
        each.specifier
        for each in listed
        if each.name.startswith("opencv")
        and (not each.marker or each.marker.evaluate({"sys_platform": platform}))
    ]
    assert all("5.0.0.93" in each for each in limits)  # the last with a wheel for macOS 14
    assert all("5.1.0.95" in each for each in limits) == allowed
