"""The viewer's controls, in mock tabs. Tabs share nothing but the files, so two of them are also two viewers."""

import json
import random
import shutil
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from nerfkit.cameras.poses import look_at
from nerfkit.config.settings import ComputeSettings
from nerfkit.outputs.camera_path import camera_path_text, read_camera_path, read_keyframes
from nerfkit.outputs.renderer import renderer_of
from nerfkit.outputs.splat_files.opening import open_run_or_file
from nerfkit.outputs.viewer import crop_controls, path_controls
from nerfkit.outputs.viewer.first_view import first_view
from nerfkit.runs.crop import Crop, read_crop
from nerfkit.runs.history import open_run
from tests.helpers import checkpoint_of, contents, names, tiny
from tests.mock_browser import FIRST_BOX, UP, Tab

CROP, KEYS = Path("model.crop.json"), Path("model.keyframes.json")
BY_HAND = {"centre": [0.1, 0, 0], "size": [1, 2, 3], "up": [0, 0, 2], "front": [1, 0, 0]}
TOP = 1, 1


@pytest.fixture(scope="module")
def checkpoint(trained):
    return open_run(trained("hash"))


@pytest.fixture
def new_tab(checkpoint):
    return lambda crop=None: Tab("model.safetensors", replace(checkpoint, crop=crop))


def edit(path, **fields):
    path.write_text(json.dumps((read(path) if path.exists() else {}) | fields))


def read(path):
    return json.loads(Path(path).read_text())


def angles(path=KEYS):
    """Return where `Tab.add_keyframes` put a file's keyframes."""
    return [round(np.arctan2(*key.position[1::-1]), 3) for key in read_keyframes(Path(path)).cameras]


def test_looking_writes_nothing(new_tab):
    for has_files in False, True:
        if has_files:
            edit(CROP, **BY_HAND)
            KEYS.write_text(json.dumps(json.loads(camera_path_text(tiny().cameras("val"), 0.1, 24))))
        before = contents(".")
        tab = new_tab()
        tab.set("Cameras", True), tab.set("Show", "depth"), tab.move_to([1, 2, 3]), tab.press("Preview")
        tab.drag(TOP, 0), tab.drag(None, 0)
        tab.panel.follow_files()
        assert contents(".") == before


def test_a_file_of_splats_opens_at_its_own_view_and_has_its_own_crop(nerfkit):
    rng = np.random.default_rng(0)
    fields = "x y z f_dc_0 f_dc_1 f_dc_2 opacity scale_0 scale_1 scale_2 rot_0 rot_1 rot_2 rot_3"
    rows = np.column_stack([rng.normal(size=(200, 7)), np.tile([-2, -2, -2, 1, 0, 0, 0], (200, 1))])
    header = "".join(f"property float {name}\n" for name in fields.split())
    header = f"ply\nformat binary_little_endian 1.0\nelement vertex 200\n{header}end_header\n"
    (path := Path("model.ply")).write_bytes(header.encode() + rows.astype("<f4").tobytes())
    edit(CROP, **BY_HAND)  # of model.safetensors
    before = contents(".")
    splats = open_run_or_file(path, None, "z")
    first = first_view(renderer_of(splats, ComputeSettings()), splats, path, is_training=False)
    np.testing.assert_allclose(first.camera.pose, splats.training_cameras[0].pose, atol=1e-6)
    tab = Tab(path, splats)
    assert first.up == pytest.approx(UP) and tab.crop is None and not tab.controls["Cameras"].visible
    assert contents(".") == before
    tab.set("Apply", True)
    assert "crop in model.ply.crop.json" in "".join(nerfkit("render", path, "--out", "a.png", "--size", 32))


def test_the_page_crops_exactly_when_render_does(new_tab, checkpoint, monkeypatch):
    monkeypatch.setattr(crop_controls, "required_subject", lambda *_: SimpleNamespace(crop=Crop(FIRST_BOX)))
    rng = random.Random(0)
    for own in None, BY_HAND:
        CROP.unlink(missing_ok=True)
        tabs, seen = [new_tab(own), new_tab(own)], set()
        for _ in range(60):
            tab, choice = rng.choice(tabs), rng.randrange(8)
            label = ("Apply", "Subject only", "Find the subject", "Remove the crop", "Crop/Undo")[choice % 5]
            if choice == 5:
                tab.drag(rng.choice([TOP, None]), rng.uniform(-0.2, 0.2))
            elif choice == 6:
                edit(CROP, **BY_HAND)
            elif choice == 7:
                CROP.unlink(missing_ok=True)
            elif not tab.controls[label].disabled:
                tab.set(label, not tab.controls[label].value)
            rendered = read_crop(CROP, replace(checkpoint, crop=own))
            seen.add(bool(rendered))
            for tab in rng.sample(tabs, rng.randrange(3)):
                tab.panel.follow_files()
                assert bool(tab.crop) == tab.controls["Apply"].value == bool(rendered)
                if rendered:
                    np.testing.assert_array_equal(tab.crop.corners, rendered.box.corners)
                    assert tab.controls["Subject only"].value == rendered.subject_only
        assert seen == {False, True}


def test_apply_is_saved_and_switching_it_off_keeps_the_box(new_tab, checkpoint):
    tab = new_tab()
    assert tab.controls["Subject only"].disabled and tab.crop is None
    tab.set("Apply", True)
    np.testing.assert_allclose(read_crop(CROP, checkpoint).box.corners, FIRST_BOX.corners)
    CROP.write_text(json.dumps(BY_HAND))
    tab.set("Apply", False)
    assert read(CROP) == BY_HAND | {"apply": False} and read_crop(CROP, checkpoint) is None
    tab = new_tab()
    tab.drag(TOP, 1)
    assert tab.crop is None and read_crop(CROP, checkpoint) is None
    tab.set("Apply", True)
    assert read_crop(CROP, checkpoint).box.size == pytest.approx([1, 3, 3]) and "apply" not in read(CROP)


def test_the_crop_command_keeps_a_box_that_is_switched_off(trained, nerfkit):
    shutil.copy(checkpoint_of(trained("hash")), "model.safetensors")
    edit(CROP, **BY_HAND, apply=False)
    assert "switched off" in nerfkit("crop", "model.safetensors").out
    assert read(CROP) == BY_HAND | {"apply": False}
    edit(CROP, apply="false")
    assert "apply must be true or false" in nerfkit("crop", "model.safetensors", status=2).err


@pytest.mark.parametrize("own", [None, BY_HAND])
def test_a_crop_can_be_removed_and_a_copy_stays(new_tab, checkpoint, own):
    edit(CROP, **BY_HAND | {"size": [4, 4, 4]})
    written = CROP.read_bytes()
    tab = new_tab(own)
    tab.press("Remove the crop")
    assert tab.crop is None and read_crop(CROP, replace(checkpoint, crop=own)) is None
    assert Path("model.crop_earlier.json").read_bytes() == written and "model.crop_earlier.json" in tab.text
    tab.press("Crop/Undo")
    assert CROP.read_bytes() == written and tab.crop


def test_finding_the_subject_keeps_a_copy_of_an_edit_that_was_made_meanwhile(new_tab, monkeypatch):
    def find(*_):
        edit(CROP, **BY_HAND)
        return SimpleNamespace(crop=Crop(FIRST_BOX, True))

    monkeypatch.setattr(crop_controls, "required_subject", find)
    new_tab().press("Find the subject")
    assert read("model.crop_earlier.json") == BY_HAND and read(CROP)["size"] == [2, 2, 2]


def test_a_stale_tab_keeps_a_hand_edit_of_the_crop(new_tab):
    tab = new_tab()
    tab.set("Apply", True)
    CROP.write_text(json.dumps(BY_HAND))
    tab.set("Subject only", False)
    assert read(CROP) == BY_HAND | {"subject_only": False}

    def edit_and_follow():
        edit(CROP, size=[7, 7, 7])
        tab.panel.follow_files()

    for size, act in (
        (4, lambda: tab.press("Remove the crop")),
        (5, lambda: tab.drag(TOP, 1)),
        (6, lambda: tab.drag(None, 1)),
    ):
        edit(CROP, size=[size] * 3)
        written = CROP.read_bytes()
        act()
        assert CROP.read_bytes() == written and tab.crop.size[0] == size
        assert "changed elsewhere" in tab.refusals.pop()
    tab.drag(TOP, 1, meanwhile=edit_and_follow)
    assert read(CROP)["size"] == [7, 7, 7]
    tab.drag(TOP, 1)
    assert read(CROP)["size"] == pytest.approx([7, 8, 7])
    edit(CROP, size=[9, 9, 9])
    tab.press("Crop/Undo")
    assert read(CROP)["size"] == [9, 9, 9] and tab.controls["Crop/Undo"].disabled


@pytest.mark.parametrize(
    "text", ["", '{"centre": [0, 0,', '{"version": 9, "nerfkit_version": 9, "keyframes": []}', "[]"]
)
def test_a_file_that_cannot_be_read_is_named_and_left_alone(new_tab, text):
    early = new_tab()
    early.set("Apply", True), early.add_keyframes(1, 2), early.press("Save path")
    good = {path: path.read_bytes() for path in (CROP, KEYS)}
    for path in good:
        path.write_text(text)
    for tab in early, new_tab():
        tab.set("Apply", False), tab.drag(TOP, 1), tab.add_keyframes(3), tab.press("Remove the last")
        tab.set("Seconds", 2.0), tab.set("Load", "camera_path.json")
        assert CROP.read_text() == KEYS.read_text() == text
        assert f"{CROP}: " in tab.text and f"{KEYS}: " in tab.text
    for path, content in good.items():
        path.write_bytes(content)
    tab.panel.follow_files()
    assert tab.crop and "2 keyframes" in tab.text and "left as it is" not in tab.text


def test_a_change_that_cannot_be_saved_is_not_shown(new_tab, full_disk):
    tab = new_tab()
    tab.add_keyframes(1)
    with full_disk(10):
        tab.set("Apply", True), tab.add_keyframes(2)
    assert tab.crop is None and not tab.controls["Apply"].value and not CROP.exists()
    assert (
        angles() == [1]
        and len(tab.markers("/keyframes")) == 1
        and "".join(tab.refusals).count("cannot be written") == 2
    )


def test_two_tabs_build_one_path(new_tab):
    first, second, empty = new_tab(), new_tab(), new_tab()
    first.add_keyframes(1), second.add_keyframes(2), first.add_keyframes(3)
    empty.press("Remove the last")
    assert angles() == [1, 2, 3] and "3 keyframes" in empty.text and "changed elsewhere" in empty.refusals[0]
    second.press("Camera path/Undo")
    assert angles() == [1, 2, 3]
    for _ in range(4):
        empty.press("Remove the last")
    first.panel.follow_files()
    assert angles() == [] and not first.markers("/keyframes") and not first.markers("/path")
    for _ in range(3):
        empty.press("Camera path/Undo")
    assert angles() == [1, 2, 3] and names(".") == [KEYS.name]


def test_keyframes_that_are_added_at_once_are_all_kept(new_tab):
    threads = [threading.Thread(target=new_tab().add_keyframes, args=(n, n + 0.3, n + 0.6)) for n in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(angles()) == [0, 0.3, 0.6, 1, 1.3, 1.6, 2, 2.3, 2.6]


def test_hand_edits_of_the_keyframes_are_shown_and_kept(new_tab):
    tab = new_tab()
    tab.add_keyframes(1, 2, 3)
    crop = {"crop_center": [0, 0, 0], "crop_scale": [1, 1, 1]}
    fields = {"seconds": 2, "fps": 24, "render_width": 320, "render_height": 200, "crop": crop}
    edit(KEYS, keyframes=read(KEYS)["keyframes"][::-2], camera_path=read(KEYS)["camera_path"][:5], **fields)
    written = KEYS.read_bytes()
    tab.add_keyframes(0.5)
    assert angles() == [3, 1, 0.5] and fields.items() <= read(KEYS).items()
    assert tab.controls["Seconds"].value == 2 and Path("camera_path.json").read_bytes() == written
    tab.press("Save path")
    path = read_camera_path(Path("camera_path_2.json"))
    assert (len(path.cameras), path.fps, path.cameras[0].width, path.crop) == (48, 24, 320, None)


def test_seconds_are_saved_if_they_are_within_the_limits(new_tab):
    tab = new_tab()
    tab.set("Seconds", 2.5), tab.add_keyframes(1, 2), tab.set("Seconds", 1e9)
    assert "still takes 2.5" in tab.text and new_tab().controls["Seconds"].value == 2.5
    assert len(read_camera_path(KEYS).cameras) == 75


def test_load_saves_the_keyframes_that_it_replaces_once(new_tab):
    tab, other = new_tab(), new_tab()
    tab.add_keyframes(1, 2), tab.press("Save path"), tab.press("Save path"), other.add_keyframes(3)
    tab.set("Load", "camera_path.json")
    assert (
        angles() == [1, 2] and angles("camera_path_2.json") == [1, 2, 3] and "camera_path_2.json" in tab.text
    )
    other.panel.follow_files()
    assert other.controls["Load"].options[1:] == ("camera_path.json", "camera_path_2.json")
    other.upload("camera_path_2.json")
    assert angles() == [1, 2, 3] and names(".") == ["camera_path.json", "camera_path_2.json", KEYS.name]
    Path("bad.json").write_text("{")
    other.upload("bad.json")
    assert angles() == [1, 2, 3] and other.refusals[0].startswith("bad.json: not valid JSON")


def test_the_preview_rolls_as_the_render_will_and_then_levels_the_camera(new_tab, monkeypatch):
    tilted = np.array([0.0, 1, 1])
    poses = [look_at(np.array([4.0, side, 0]), np.zeros(3), tilted) for side in (0, 1)]
    keys = [replace(tiny().cameras("val")[0], pose=pose) for pose in poses]
    KEYS.write_text(camera_path_text(keys, 0.2, 15))
    tab, flown = new_tab(), []

    def look(_):
        flown.append([*tab.camera.position, *tab.camera.up_direction])
        assert not any(marker.visible for marker in tab.markers("/keyframes") + tab.markers("/path"))

    monkeypatch.setattr(path_controls, "time", SimpleNamespace(sleep=look))
    tab.press("Preview")
    rendered = [[*camera.position, *camera.pose[:, 1]] for camera in read_camera_path(KEYS).cameras]
    np.testing.assert_allclose(flown, rendered, atol=1e-9)
    assert (
        tab.camera.up_direction is UP and tab.controls["Preview"].label == "Preview" and tab.markers("/path")
    )


def test_markers_are_hidden_only_while_the_camera_is_near_them(new_tab):
    tab = new_tab()
    tab.add_keyframes(1, 3)
    assert [marker.visible for marker in tab.markers("/keyframes")] == [True, False]
    tab.set("Cameras", True)
    cameras = tab.markers("/cameras")
    cameras[3].fire(client=tab)
    assert np.array_equal(tab.camera.position, tiny().cameras("train")[3].position)
    tab.move_to(tab.camera.position * 1.1)  # just behind it, where its photo would fill the view
    assert (
        not cameras[3].visible and any(each.visible for each in cameras) and "nearest are hidden" in tab.text
    )
    tab.move_to([0, 12, 1])
    assert all(marker.visible for marker in cameras + tab.markers("/keyframes")) and "hidden" not in tab.text
    tab.set("Cameras", False), tab.move_to([12, 0, 1])
    assert not any(marker.visible for marker in cameras)
