"""What a user sees of stored files. A release records these results, and later code must give the same.

Every function works in the current folder, through the public API and the command line.
"""

import contextlib
import dataclasses
import gzip
import html
import io
import json
import os
import re
import shutil
from pathlib import Path
from unittest import mock

import imageio.v3 as iio
import numpy as np
import safetensors

import nerfkit
from nerfkit.cli import main

RELEASED = Path(__file__).parents[1] / "released"
SPLITS = ("train", "val", "test")
CPU = ("--device", "cpu", "--precision", "fp32")


def command(*arguments, status=0):
    """Run `nerfkit` in this process, and return its stdout."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        returned = main(list(map(str, arguments)))
    assert returned == status, printed.getvalue()
    return printed.getvalue()


def copy_run(stored, name):
    """Copy a stored run here, with the scenes that it may name."""
    shutil.copytree(stored / "scenes", "scenes", dirs_exist_ok=True)
    return shutil.copytree(stored / name, Path(name))


def open_run(path):
    return nerfkit.load_run(path, device="cpu", precision="fp32")


def picture(run, camera):
    """Return [height, width, 5]: colour, opacity, and depth times opacity."""
    colour, opacity, depth = run.render(camera)
    return np.dstack([colour, opacity, depth * opacity])


def camera_rows(cameras):
    """Return a row for each camera, with its pose, its intrinsics and its lens."""
    rows = [
        [*c.pose[:3].flatten().tolist(), c.fx, c.fy, c.cx, c.cy, c.width, c.height, *c.distortion, c.fisheye]
        for c in cameras
    ]
    return np.array(rows, cameras[0].pose.numpy().dtype if cameras else np.float32)


def views(path):
    """Return a run's cameras, its pictures from them and from farther away, and its scores."""
    run = open_run(path)
    seen = {f"cameras {split}": camera_rows(run.cameras(split)) for split in SPLITS}
    held_out = (run.cameras("val") or run.cameras("test"))[0].resized(12, 12)
    pose = held_out.pose.clone()
    pose[:3, 3] += pose[:3, 2] * (pose[:3, 3] - run.origin.to(pose)).norm() / 2
    cameras = {"train": run.cameras()[1].resized(12, 12), "held out": held_out}
    cameras["afar"] = dataclasses.replace(held_out, pose=pose)
    seen |= {f"picture {name}": picture(run, camera) for name, camera in cameras.items()}

    shot = "--path", "train", "--frames", 2, "--size", 12
    command("render", path, *CPU, *shot, *stored_crop(path), "--out", "frames")
    return seen | {"frames": frames("frames"), "psnr": training_psnr(path)}


def stored_crop(path):
    """Return the flag that applies a run's crop if it has one, and none otherwise, whatever the default is."""
    return "--crop", "on" if Path(path, "crop.json").exists() else "off"


def training_psnr(path):
    scores = json.loads(command("eval", path, *CPU, "--split", "train", "--out", "eval", "--json"))
    return np.array([view["psnr"] for view in scores["per_view"]])


def frames(folder):
    return np.array([iio.imread(path) for path in sorted(Path(folder).rglob("*.png"))])


def film(path, camera_path):
    """Return the frames of a run along a stored camera path."""
    command("render", path, *CPU, *stored_crop(path), "--path", camera_path, "--size", 12, "--out", "film")
    return frames("film")


def mesh_extent(path):
    """Return the deciles of a run's exported vertices along each axis, in the coordinates of its data."""
    command("export", path, *CPU, *stored_crop(path), "--out", "mesh.obj", "--resolution", 24, "--views", 6)
    lines = Path("mesh.obj").read_text().splitlines()
    vertices = np.array([line.split()[1:4] for line in lines if line.startswith("v ")], float)
    return np.quantile(vertices, np.linspace(0.1, 0.9, 9), axis=0)


def last_checkpoint(path):
    """Return the header and the tensors of a run's newest checkpoint, read as docs/formats.md describes it."""
    with safetensors.safe_open(max(Path(path, "checkpoints").glob("*.safetensors")), "np") as file:
        names = file.keys()
        return json.loads(file.metadata()["nerfkit"]), {name: file.get_tensor(name) for name in names}


def diagnosis(packed, status):
    """Return what `doctor --json` says of a run folder with this gzipped telemetry."""
    Path("watched").mkdir(exist_ok=True)
    Path("watched/telemetry.jsonl").write_bytes(gzip.decompress(packed.read_bytes()))
    return json.loads(command("doctor", "watched", "--json", status=status))


def explorer(path, state):
    """Return some of the figures behind the report's explorer, given the folder that holds `scaling.json`."""
    with mock.patch.dict(os.environ, NERFKIT_STATE=str(state)):
        command("report", path, "--out", "report.html")
    page = Path("report.html").read_text("utf-8")
    table = json.loads(html.unescape(re.search(r'data-table="([^"]*)"', page)[1]))
    models = {name: model | {"rows": model["rows"][::41]} for name, model in table["models"].items()}
    return {
        "links": [re.sub(r", [\d,]+ µs", "", text) for text in table["models"]["classic"]["links"]],
        "models": models,
    }
