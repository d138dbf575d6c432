"""The crop: its file, what it does to a render, and the turntable that goes round it."""

import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import imageio.v3 as iio
import numpy as np
import pytest
import torch

from nerfkit.cameras.box import Box
from nerfkit.cameras.poses import from_quaternion
from nerfkit.cameras.rays import Rays, camera_rays
from nerfkit.cameras.ring import azimuths_of, covered_arc
from nerfkit.cameras.turntable import turntable
from nerfkit.config.settings import ComputeSettings
from nerfkit.outputs.camera_path import camera_path_text, read_camera_path
from nerfkit.outputs.renderer import renderer_of
from nerfkit.outputs.scores import psnr
from nerfkit.runs.crop import Crop, crop_path, read_crop, write_crop
from nerfkit.runs.history import open_run
from tests.captures import ring
from tests.helpers import checkpoint_of, tiny
from tests.promises.observing import RELEASED

STORED = RELEASED / "run1-checkpoint1-baselines1"
Z_UP = np.array([[0.0, 0, 1], [1, 0, 0], [0, 1, 0]])


def random_box(random):
    return Box(random.normal(size=3), random.uniform(0.5, 2, 3), from_quaternion(random.normal(size=4)))


@pytest.mark.parametrize("seed", range(3))
def test_a_ray_is_in_the_box_just_between_its_two_depths(seed):
    random = np.random.default_rng(seed)
    box, rays = random_box(random), Rays(*torch.from_numpy(random.normal(size=(2, 300, 3))))
    (enter, leave), depths = box.depths(rays), torch.from_numpy(random.normal(size=(300, 40)))
    is_inside = (np.abs(box.to_local(rays.at(depths).numpy())) < box.size / 2).all(axis=2)
    assert is_inside.any() and np.array_equal(
        is_inside, (enter[:, None] < depths) & (depths < leave[:, None])
    )


@pytest.mark.parametrize("name", ["hash", "hash-contracted", "nerf", "nerf-centred", "nerf-ndc-shifted"])
def test_a_crop_keeps_what_is_within_it_and_nothing_else(name):
    checkpoint = open_run(STORED / name)
    renderer = renderer_of(checkpoint, ComputeSettings(precision="fp32"))
    camera = checkpoint.training_cameras[0].resized(32, 24)
    whole, rays = renderer.render(camera, depth=True), camera_rays(camera)
    middle = float(np.median(whole.depth[whole.depth > 0]))

    def between(near, far, width=1e3):
        centre = camera.position + camera.forward * (near + far) / 2
        box = Box(centre, np.array([width * middle, 1e3 * middle, far - near]), camera.pose[:, :3])
        return replace(renderer, crop=box).render(camera, depth=True), box

    if not checkpoint.model.space.is_ndc:
        everything = between(checkpoint.model.near, checkpoint.model.far, 1e5)[0]
        assert psnr(everything.rgba, whole.rgba) > 35
    front, back = between(0.5 * middle, middle)[0], between(middle, 3 * middle)[0]
    assert 0 < front.depth.max() < 1.02 * middle and back.depth[back.depth > 0].min() > 0.98 * middle
    assert (front.depth > 0).sum() < 0.9 * (whole.depth > 0).sum()
    narrow, box = between(0.5 * middle, 2 * middle, 0.1)
    misses = torch.ge(*box.depths(rays)).view(24, 32).numpy()
    assert whole.rgba[misses, 3].any() and not narrow.rgba[misses, 3].any() and narrow.rgba[..., 3].any()


def test_the_file_is_in_the_datas_coordinates_and_reads_back():
    checkpoint, box = open_run(STORED / "nerf"), random_box(np.random.default_rng(0))
    checkpoint.normalisation = 10, 20, 30, 0.5
    write_crop(Path("crop.json"), Crop(box, True), checkpoint)
    written, back = json.loads(Path("crop.json").read_text()), read_crop(Path("crop.json"), checkpoint)
    assert written["centre"] == pytest.approx(2 * box.centre + (10, 20, 30))
    assert back.subject_only and np.allclose(back.box.corners, box.corners)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"size": [1, 0, 1]}, "above 0"),
        ({"centre": None}, "centre is missing"),
        ({"center": [0, 0, 0]}, "`center` is not one of"),
        ({"up": [0, 0, 2]}, "two different directions"),
        ({"subject_only": "no"}, "true or false"),
        ({"version": 2}, "newer nerfkit"),
    ],
)
def test_a_wrong_crop_is_refused_by_name(nerfkit, changes, words):
    shutil.copy(checkpoint_of(STORED / "nerf"), "a.safetensors")
    Path("a.crop.json").write_text(json.dumps({"centre": [0, 0, 0], "size": [1, 1, 1]} | changes))
    said = nerfkit("render", "a.safetensors", "--out", "a.png", status=2).err
    assert "a.crop.json" in said and words in said


def test_render_applies_the_stored_crop_or_a_paths_own(trained, nerfkit):
    run = shutil.copytree(trained("hash"), Path("run"))

    def shown(*arguments, source=run):
        nerfkit("render", source, "--out", "a.png", "--path", "path.json", *arguments)
        return iio.imread("a.png")

    path = json.loads(camera_path_text(tiny().cameras("train")[:2], 1, 2))
    Path("path.json").write_text(json.dumps(path))
    whole = shown()
    write_crop(
        crop_path(run), Crop(Box(np.array([0.5, 0, 0]), np.array([1.0, 4, 2]), np.eye(3))), open_run(run)
    )
    cropped = shown()
    assert psnr(cropped, whole) < 25 and np.array_equal(shown("--crop", "off"), whole)
    assert np.array_equal(shown(source=checkpoint_of(run)), cropped)

    crop_path(run).unlink()
    # The same box, as one that has been rolled and then yawed by a right angle each.
    crop = {"crop_center": [0.5, 0, 0], "crop_scale": [4, 2, 1], "crop_rot": [math.pi / 2, 0, math.pi / 2]}
    Path("path.json").write_text(json.dumps(path | {"crop": crop}))
    assert psnr(shown(), cropped) > 45
    Path("path.json").write_text(
        json.dumps(path | {"crop": crop | {"crop_bg_color": {"r": 38, "g": 42, "b": 55}}})
    )
    assert shown()[0, 0].tolist() == [38, 42, 55] and np.array_equal(shown("--crop", "off"), whole)
    Path("path.json").write_text(json.dumps(path | {"crop": {"crop_center": [0, 0, 0]}}))
    with pytest.raises(ValueError, match=r"path\.json: crop: crop_scale is missing"):
        read_camera_path(Path("path.json"))


@pytest.mark.parametrize("degrees", [360, 200, 60])
@pytest.mark.parametrize("seed", range(3))
def test_a_turntable_is_a_smooth_loop_among_the_cameras_with_the_box_in_frame(degrees, seed):
    random, cameras = np.random.default_rng(seed), ring(40, turn=math.radians(degrees))
    world, size = from_quaternion(random.normal(size=4)), random.uniform(0.5, 2.5, 3)
    cameras = [replace(camera, pose=world @ camera.pose) for camera in cameras]
    box = Box(world @ random.normal(0, 0.2, 3), size, world @ Z_UP)
    path = turntable(cameras, box, 60)
    for view in path:
        assert view.sees(box.corners).all()
        assert abs(view.pose[:, 0] @ box.rotation[:, 1]) < 1e-9
    positions, known = (np.array([each.position for each in some]) for some in (path, cameras))
    assert np.linalg.norm(positions[:, None] - known, axis=2).min(axis=1).max() < 1
    assert np.linalg.norm(np.diff(np.vstack([positions, positions[:2]]), 2, axis=0), axis=1).max() < 0.2
    first, last = covered_arc(azimuths_of(path, box))
    assert degrees / 3.5 < math.degrees(last - first) <= degrees + 1e-6


def test_a_stray_camera_does_not_stretch_the_arc():
    assert covered_arc(np.radians([170, 180, -170, -160, 20])) == pytest.approx(np.radians([170, 200]))


def test_a_crop_that_is_switched_off_is_kept_for_crop_on(nerfkit):
    shutil.copytree(STORED / "hash", "run")

    def opacity(apply, *flags):
        Path("run/crop.json").write_text(json.dumps({"centre": [0, 0, 0], "size": [0.4] * 3, "apply": apply}))
        nerfkit("render", "run", "--out", "a.png", "--frames", 1, "--path", "cameras", "--alpha", *flags)
        return int(iio.imread("a.png")[..., 3].sum())

    assert 0 < opacity(True) == opacity(False, "--crop", "on") < opacity(False) / 2
