"""A camera path from nerfstudio's viewer is in the coordinates of its dataparser."""

import json
import math
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import imageio.v3 as iio
import numpy as np
import pytest

from nerfkit.cameras.poses import from_quaternion, look_at
from nerfkit.data.load import load_scene
from nerfkit.data.scene import SPLITS
from nerfkit.errors import InputError
from nerfkit.outputs.camera_path import camera_path_text, read_keyframes
from nerfkit.outputs.render_cameras import choose_cameras
from nerfkit.runs.checkpoint import Checkpoint
from tests.captures import ring, write_colmap, write_llff, write_transforms
from tests.helpers import small_settings, tiny
from tests.mock_browser import Tab

TILT = from_quaternion(np.array([0.3, -0.5, 0.7, 0.4]))
CAMERAS = [replace(camera, pose=TILT @ camera.pose).moved(np.array([3.0, -7, 2])) for camera in ring(12)]
APPLIED = {"applied_transform": [[0, 0, 1, 0.5], [1, 0, 0, 2], [0, 1, 0, 0]], "applied_scale": 2.5}


def move(scale, *rows):
    return {"transform": rows, "scale": scale}


# What nerfstudio's dataparsers write for CAMERAS, with their default settings.
USUAL = move(
    0.235929,
    [0.999903, 0.012016, 0.007051, -2.875563],
    [0.012016, -0.487646, -0.872959, -1.730406],
    [-0.007051, 0.872959, -0.487743, 5.058584],
)
WITH_APPLIED = move(
    0.5898226,
    [0.012016, 0.007051, 0.999903, -2.351579],
    [-0.487646, -0.872959, 0.012016, -2.699688],
    [0.872959, -0.487743, -0.007051, 6.800976],
)
BESIDE_COLMAP = move(
    0.235929,
    [0.012016, 0.999903, -0.007051, -2.875563],
    [-0.487646, 0.012016, 0.872959, -1.730406],
    [0.872959, -0.007051, 0.487743, 5.058584],
)
UNORIENTED = move(0.2484024, [1, 0, 0, -2.931746], [0, 1, 0, 5.225208], [0, 0, 1, -0.97699])
COLMAP = move(
    0.2368781,
    [0.999609, -0.007051, -0.027071, -2.940994],
    [-0.027071, -0.487742, -0.872568, -1.6167],
    [-0.007051, 0.872959, -0.487742, 5.058585],
)
INSTANT_NGP = move(0.3333, *np.eye(4)[:3].tolist())
OTHER = move(0.1, *np.column_stack([TILT, [1, 2, 3]]).tolist())  # as other settings might give


def write_json(path, document):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(document))


def write_path(path, made_with, cameras=CAMERAS, **keys):
    """Write the path through `cameras` that nerfstudio's viewer would, after that move."""
    matrices = [np.array(made_with["transform"]) @ np.vstack([each.pose, [0, 0, 0, 1]]) for each in cameras]
    matrices = [[*(each * [1, 1, 1, made_with["scale"]]).ravel(), 0, 0, 0, 1] for each in matrices]
    entries = {
        "camera_path": [{"camera_to_world": each, "fov": 40} for each in matrices],
        "keyframes": [{"matrix": each, "fov": 40} for each in matrices[:2]],
    }
    write_json(path, {"render_width": 32, "render_height": 32, "seconds": 2} | entries | keys)


def run_of(folder, **changes):
    settings = small_settings(datadir=str(Path(folder).resolve()), calibrate="off", **changes)
    scene, data = load_scene(settings.data)
    cameras = {split: scene.cameras(split) for split in SPLITS}
    return Checkpoint(settings.changed(**asdict(data)), None, cameras, normalisation=scene.normalisation)


def assert_follows(run, path="path.json", choice="auto"):
    """The path's camera 0 is the run's first test camera, and the next seven are its first training cameras."""
    found = choose_cameras(run, path, None, dataparser_transforms=choice).cameras
    expected = [run.cameras["test"][0], *run.cameras["train"][:7]]
    np.testing.assert_allclose([each.pose for each in found[:8]], [each.pose for each in expected], atol=1e-4)


def beside_colmap(folder):
    (write_transforms(folder, CAMERAS) / "colmap/sparse/0").mkdir(parents=True)


def instant_ngp(folder):
    path = write_transforms(folder, CAMERAS, camera_angle_x=1.0, **APPLIED) / "transforms.json"
    path.write_text(path.read_text().replace('"fl_', '"unused_'))


SCENES = {
    "transforms": (lambda folder: write_transforms(folder, CAMERAS), USUAL, USUAL),
    "applied": (lambda folder: write_transforms(folder, CAMERAS, **APPLIED), USUAL, WITH_APPLIED),
    "beside colmap": (beside_colmap, USUAL, BESIDE_COLMAP),
    "override": (
        lambda folder: write_transforms(folder, CAMERAS, orientation_override="none"),
        UNORIENTED,
        UNORIENTED,
    ),
    "colmap": (lambda folder: write_colmap(folder, CAMERAS, binary=True), COLMAP, COLMAP),
    "llff": (lambda folder: write_llff(folder, CAMERAS), COLMAP, COLMAP),
    "instant-ngp": (instant_ngp, INSTANT_NGP, INSTANT_NGP),
}


@pytest.mark.parametrize("name", SCENES)
def test_a_path_is_followed_by_the_dataparsers_file_and_by_its_defaults(name, caplog):
    write_scene, made_with, recorded = SCENES[name]
    write_scene(Path("scene"))
    write_path("path.json", made_with)
    write_json("elsewhere/dataparser_transforms.json", recorded)
    for run in (run_of("scene"), run_of("scene", do_pose_normalization=True, target_radius=3.0)):
        for choice, words in (
            ("auto", "default coordinates"),
            ("elsewhere", "dataparser_transforms.json gives"),
        ):
            caplog.clear()
            assert_follows(run, choice=choice)
            assert words in caplog.text


def test_upside_down_cameras_get_nerfstudios_half_turn():
    places = [np.array([4 * math.cos(index), 4 * math.sin(index), index / 10]) for index in range(12)]
    poses = [look_at(place, place * [0, 0, 1], np.array([0, 0, -1.0])) for place in places]
    write_transforms(Path("scene"), cameras := [replace(CAMERAS[0], pose=pose) for pose in poses])
    made_with = move(0.2416817, [-1, 0, 0, -0.137674], [0, 1, 0, -0.137066], [0, 0, -1, 0.55])
    write_path("path.json", made_with, cameras)
    assert_follows(run_of("scene"))


@pytest.mark.parametrize("name", ["transforms", "colmap"])
def test_frames_that_the_run_left_out_count_too(name):
    SCENES[name][0](Path("scene"))
    write_path("path.json", SCENES[name][1])
    assert_follows(run_of("scene", skip_frames="010/011"))


def test_a_surveyed_scene_is_followed():
    offset = np.array([500_000.0, 4_000_000, 100])
    write_transforms(Path("scene"), [camera.moved(offset) for camera in CAMERAS])
    run = run_of("scene")
    assert run.origin.any()
    write_path("path.json", USUAL)
    assert_follows(run)
    write_json("a.json", move(0.1, *np.column_stack([TILT, [1, 2, 3] - TILT @ offset]).tolist()))
    write_path("path.json", OTHER)
    assert_follows(run, choice="a.json")


@pytest.mark.parametrize(
    ("path", "folder"),
    [
        ("paths/a.json", "paths"),
        ("ns/run/camera_paths/a.json", "ns/run"),
        ("a.json", "outputs/poster/nerfacto/2024-01-01_120000"),
        ("a.json", "work/outputs/poster/splatfacto/2024-01-01_120000"),
        ("copy/other/camera_paths/a.json", "copy/outputs/other/nerfacto/2024-01-01_120000"),
    ],
)
def test_the_file_is_found_where_nerfstudio_and_its_users_put_it(path, folder):
    run = run_of(write_transforms(Path("work/data/nerfstudio/poster"), CAMERAS))
    write_json("outputs/another_scene/nerfacto/2025-01-01_120000/dataparser_transforms.json", UNORIENTED)
    write_json(f"{folder}/dataparser_transforms.json", OTHER)
    write_path(path, OTHER)
    assert_follows(run, path)
    write_path(path, USUAL)
    assert_follows(run, path, "default")


def test_runs_of_nerfstudio_that_disagree_are_not_guessed_between():
    run = run_of(write_transforms(Path("scene"), CAMERAS))
    write_path("path.json", OTHER)
    for stamp in "12":
        write_json(f"outputs/scene/nerfacto/{stamp}/dataparser_transforms.json", OTHER)
    assert_follows(run)
    write_json("outputs/scene/nerfacto/3/dataparser_transforms.json", USUAL)
    with pytest.raises(InputError, match=r"different coordinates: .*nerfacto/1.*nerfacto/3"):
        assert_follows(run)
    assert_follows(run, choice="outputs/scene/nerfacto/1")


def test_without_the_scene_the_default_is_found_from_the_run_and_a_file_needs_its_transforms():
    run = run_of(write_transforms(Path("scene"), CAMERAS, **APPLIED), do_pose_normalization=True)
    shutil.move("scene", "moved")
    write_path("path.json", USUAL)
    assert_follows(run)
    write_json("dataparser_transforms.json", WITH_APPLIED)
    with pytest.raises(InputError, match=r"needs the scene's transforms\.json"):
        assert_follows(run)
    shutil.copy("moved/transforms.json", ".")
    assert_follows(run)


def test_nerfkits_own_paths_and_those_given_none_are_in_the_runs_coordinates():
    run = run_of(write_transforms(Path("scene"), CAMERAS), do_pose_normalization=True)
    write_json("dataparser_transforms.json", OTHER)
    cameras = [run.cameras["test"][0], *run.cameras["train"]]
    unmoved = move(1, *np.eye(4)[:3])
    write_path("path.json", unmoved, cameras)
    assert_follows(run, choice="none")
    write_path("path.json", unmoved, cameras, nerfkit_version=1)
    assert_follows(run)
    assert_follows(run, choice="default")


def test_the_crop_moves_with_the_cameras():
    run = run_of(write_transforms(Path("scene"), CAMERAS))
    write_json("dataparser_transforms.json", OTHER)
    crop = {"crop_center": [0.1, 0.2, 0.3], "crop_scale": [0.1, 0.2, 0.4], "crop_rot": [0, 0, math.pi / 2]}
    write_path("path.json", OTHER, crop=crop)
    corners = choose_cameras(run, "path.json", None).crop.corners
    in_nerfstudio = 0.1 * (corners @ TILT.T + [1, 2, 3])
    np.testing.assert_allclose(in_nerfstudio[[0, -1]], [[0.2, 0.15, 0.1], [0, 0.25, 0.5]], atol=1e-9)


def test_the_viewer_converts_the_keyframes_that_it_loads_once():
    run = run_of(write_transforms(Path("scene"), CAMERAS))
    write_path("path.json", USUAL)
    (tab := Tab("model.safetensors", run)).upload("path.json")
    assert "default coordinates" in tab.text
    Tab("model.safetensors", run).set("Seconds", 2.0)  # a second browser reads them, and stores them again
    keys = read_keyframes(Path("model.keyframes.json")).cameras
    np.testing.assert_allclose([key.pose for key in keys], [each.pose for each in CAMERAS[:2]], atol=1e-4)


def test_a_bad_file_is_refused_by_name():
    run = run_of(write_transforms(Path("scene"), CAMERAS))
    write_path("path.json", USUAL)
    mirror, flat = np.diag([1, 1, -1, 1]).tolist(), np.zeros((3, 4)).tolist()
    values = None, "x", -1, 0, 1e-320, 1e308, 10**400, math.nan, [], {}, [[1]], mirror, flat
    for document in (*values, *(USUAL | {key: value} for key in USUAL for value in values)):
        write_json("bad.json", document)
        with pytest.raises(InputError, match=r"bad\.json"):
            assert_follows(run, choice="bad.json")
    with pytest.raises(InputError, match=r"missing\.json: No such file"):
        assert_follows(run, choice="missing.json")
    with pytest.raises(InputError, match="--path is orbit"):
        assert_follows(run, "orbit", "none")


def test_render_shows_the_views_that_nerfstudio_did(trained, nerfkit):
    cameras = tiny().cameras("test")
    write_path("theirs.json", OTHER, cameras)
    write_json("recorded.json", OTHER)
    Path("ours.json").write_text(camera_path_text(cameras[:1], 1, 1))
    nerfkit("render", trained("hash"), "--path", "ours.json", "--out", "ours.png")
    flag = "--dataparser_transforms", "recorded.json"
    printed = nerfkit("render", trained("hash"), "--path", "theirs.json", *flag, "--out", "theirs.png")
    assert "which recorded.json gives" in printed.out
    ours = iio.imread("ours.png").astype(int)
    assert np.abs(iio.imread("theirs.png") - ours).max() <= 1 < ours.std()
