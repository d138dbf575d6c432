"""nerfkit installed outside its checkout, on other platforms, and without some of its packages."""

import importlib.metadata
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

from nerfkit.errors import InputError
from nerfkit.host import extras
from tests.helpers import SMALL, contents

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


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


@pytest.mark.parametrize(("system", "allowed"), [("darwin", False), ("linux", True), ("win32", True)])
def test_macos_14_is_not_offered_an_opencv_that_it_would_compile(system, allowed):
    listed = map(Requirement, PROJECT["dependencies"])
    limits = [
        each.specifier
        for each in listed
        if each.name.startswith("opencv")
        and (not each.marker or each.marker.evaluate({"sys_platform": system}))
    ]
    assert all("5.0.0.93" in each for each in limits)  # the last with a wheel for macOS 14
    assert all("5.1.0.95" in each for each in limits) == allowed


@pytest.mark.parametrize(
    ("processor", "minor", "without_wheels"),
    [
        ("x86_64", 13, set()),
        ("arm64", 11, set()),  # macOS
        ("AMD64", 14, {"xatlas"}),
        ("x86_64", 14, {"xatlas"}),
        ("x86_64", 15, {"pycolmap", "xatlas"}),
        ("aarch64", 11, {"pycolmap", "xatlas"}),
    ],
)
def test_a_package_without_a_wheel_is_left_out_and_named_when_needed(
    monkeypatch, processor, minor, without_wheels
):
    environment = {"platform_machine": processor, "python_version": f"3.{minor}"}
    listed = [
        Requirement(line) for name in ("colmap", "mesh") for line in PROJECT["optional-dependencies"][name]
    ]
    assert {
        each.name for each in listed if each.marker and not each.marker.evaluate(environment)
    } == without_wheels

    monkeypatch.setattr(platform, "machine", lambda: processor)
    monkeypatch.setattr(extras, "sys", SimpleNamespace(version_info=(3, minor, 0)))
    here = "Linux on Arm" if processor == "aarch64" else f"Python 3.{minor}"
    monkeypatch.setitem(sys.modules, "skimage", None)
    for name, way_out in (("pycolmap", "COLMAP itself"), ("xatlas", "a C++ compiler")):
        monkeypatch.setitem(sys.modules, name, None)
        with pytest.raises(InputError) as raised:
            extras.require("this", "json", "skimage", name)
        start = f"this needs scikit-image and {name}: pip install scikit-image"
        if name in without_wheels:
            assert str(raised.value).startswith(f"{start}. {name} has no wheel for {here}")
            assert way_out in str(raised.value)
        else:
            assert str(raised.value) == f"{start} {name}"


def test_is_installed_asks_for_every_module():
    assert extras.is_installed("json", "torch") and not extras.is_installed("json", "no_such_module")


def test_numba_is_capped_since_its_private_parts_are_used():
    (numba,) = (each for each in map(Requirement, PROJECT["dependencies"]) if each.name == "numba")
    assert any(limit.operator == "<" for limit in numba.specifier)
    assert importlib.metadata.version("numba") in numba.specifier


def test_no_private_part_of_an_uncapped_library_is_needed():
    private = re.compile(
        r"\b(?:torch|triton|tl|np|numpy|cv2|pynvml|viser|trimesh|pycolmap)(?:\.\w+)*\._[a-zA-Z]\w*"
    )
    sources = (ROOT / "nerfkit").rglob("*.py")
    assert not [name for path in sources for name in private.findall(path.read_text("utf-8"))]
