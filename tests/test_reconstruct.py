"""One command from a capture to a video, a model and a page."""

import json
import math
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import cv2
import imageio.v3 as iio
import imageio_ffmpeg
import numpy as np
import pytest
import torch

from nerfkit.cameras.box import Box
from nerfkit.data.prepare import PrepareOptions
from nerfkit.data.scene import Frame, Scene
from nerfkit.errors import InputError
from nerfkit.outputs.views import ViewScores
from nerfkit.reconstruct import plan, stages
from nerfkit.reconstruct.advice import advice_on
from nerfkit.reconstruct.capture import read_capture
from nerfkit.reconstruct.folder import opened
from nerfkit.runs.crop import Crop
from tests.browser import needs_browser, new_page
from tests.captures import photo, ring, sharp_capture, write_transforms
from tests.promises.observing import RELEASED
from tests.test_crop import Z_UP
from tests.test_photo_files import SECRET, files_with, save_private
from tests.test_prepare import crash_colmap, private_photos

EXTRAS = [pytest.mark.extra(name) for name in ("skimage", "trimesh", "xatlas", "fast_simplification")]


def with_extras(test):
    for mark in EXTRAS:
        test = mark(test)
    return test


@pytest.fixture
def quickly(monkeypatch):
    """Keep the work of each stage small, and that of training the same on any machine."""
    usual = stages.resolve
    short = {"N_iters": 250, "hash_bits": 14, "batch_samples": 4096}
    monkeypatch.setattr(stages, "resolve", lambda config, flags: usual(config, flags | short))
    for name, value in {"_FRAMES": 6, "_MAX_RESOLUTION": 32, "_SCORED_VIEWS": 2}.items():
        monkeypatch.setattr(stages, name, value)
    monkeypatch.setattr("nerfkit.outputs.surface.subject._USUAL", (16, 64, 64))


def stamps():
    return [Path("out", name).stat().st_mtime_ns for name in ("model.glb", "video.mp4", "index.html")]


@with_extras
@needs_browser
@pytest.mark.extra("pycolmap")
@pytest.mark.slow
def test_photos_become_a_page_that_works_offline_and_ctrl_c_loses_nothing(nerfkit, quickly, monkeypatch):
    photos, written = private_photos(Path(SECRET, SECRET)), []

    def write_png(path, image, usual=stages.write_png):
        written.append(path.name)
        if len(written) == 3:
            raise KeyboardInterrupt
        usual(path, image)

    monkeypatch.setattr(stages, "write_png", write_png)
    said = nerfkit("reconstruct", photos, "--out", "first", "--device", "cpu", status=130).out
    assert "The same command resumes" in said and files_with(SECRET, Path("first")) == []
    Path("first").rename("<b>mine")
    said = nerfkit("reconstruct", photos.rename(f"{SECRET}/moved"), "--out", "<b>mine", "--device", "cpu").out
    assert files_with(SECRET, Path("<b>mine").rename("out")) == []
    assert all(words in said for words in ("found already", "already finished", "model.glb is up to date"))
    assert len(written) == 7 and imageio_ffmpeg.count_frames_and_secs("out/video.mp4")[0] == 6
    assert {path.name for path in Path("out").glob("[!.]*")} == {
        *("index.html", "model.glb", "video.mp4", "scene", "run", "reconstruct.json")
    }
    assert not list(Path("out").glob(".frames*"))
    shutil.copytree("out/scene", "moved", ignore=shutil.ignore_patterns("sparse"))
    assert json.loads(nerfkit("check", "moved", "--json", "--calibrate", "off").out)["frames"]["train"] == 12

    shutil.copy("out/index.html", "alone.html")
    with new_page(390, 700) as page:
        asked, faults = [], []
        page.on("request", lambda request: asked.append(request.url))
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.emulate_media(reduced_motion="reduce")
        page.goto(Path("alone.html").resolve().as_uri())
        page.get_by_text("Drag to turn it").wait_for()
        before = iio.imread(page.locator("canvas").screenshot())[..., :3]
        page.mouse.move(150, 250), page.mouse.down(), page.mouse.move(300, 250), page.mouse.up()
        after = iio.imread(page.locator("canvas").screenshot())[..., :3]
        assert (before.min(axis=2) < 150).mean() > 0.1 and np.abs(before.astype(int) - after).mean() > 3
        assert page.evaluate("document.querySelector('video').videoWidth") == 180
        assert page.locator("h1").inner_text() == "<b>mine" and page.locator("img").count() == 4
        assert (
            page.get_by_text("round the subject").count() == 1 and page.get_by_text("held-out").count() == 1
        )
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        assert [url for url in asked if not url.startswith(("data:", "blob:"))] == [page.url] and not faults


@with_extras
@pytest.mark.slow
def test_a_scene_keeps_its_cameras_and_only_a_changed_crop_remakes_the_results(nerfkit, quickly):
    import trimesh

    command = "reconstruct", "builtin:tiny", "--out", "out"
    assert "has its own" in nerfkit(*command).out
    first, height = stamps(), trimesh.load_scene("out/model.glb").extents[1]
    nerfkit(*command)
    assert stamps() == first
    assert "already" in nerfkit("crop", "out/run").out
    crop = json.loads(Path("out/run/crop.json").read_text())
    Path("out/run/crop.json").write_text(
        json.dumps(crop | {"size": np.multiply(crop["size"], (1, 0.5, 1)).tolist()})
    )
    nerfkit(*command)
    assert all(np.greater(stamps(), first)) and trimesh.load_scene("out/model.glb").extents[1] < 0.7 * height
    nerfkit("export", "out/run", "--out", "a.glb", "--resolution", 24, "--views", 12)
    assert trimesh.load_scene("a.glb").extents[1] < 0.7 * height
    Path("out/run/crop.json").rename("kept.json")
    nerfkit(
        "export", "out/run", "--out", "a.glb", "--resolution", 24, "--views", 12, "--crop", "--texture", 64
    )
    low, high = trimesh.load_scene("a.glb").bounds
    assert (low[1], high[1]) == pytest.approx((0, height), abs=0.15) and not Path(
        "out/run/crop.json"
    ).exists()
    Path("kept.json").rename("out/run/crop.json")
    nerfkit("crop", "out/run", "--replace")
    assert json.loads(Path("out/run/crop.json").read_text()) == crop
    assert (
        json.loads(nerfkit("check", "out/scene", "--json", "--calibrate", "off").out)["format"]
        == "transforms"
    )
    assert "Choose another --out" in nerfkit("reconstruct", "builtin:room", "--out", "out", status=2).err


@with_extras
def test_wrong_input_is_named_and_a_users_folder_is_left_alone(nerfkit):
    Path("mine").mkdir()
    Path("mine/index.html").write_text("mine")
    assert "leaves it alone" in nerfkit("reconstruct", "builtin:tiny", "--out", "mine", status=2).err
    assert [path.name for path in Path("mine").iterdir()] == ["index.html"]
    assert "no such video" in nerfkit("reconstruct", "a.mp4", "--out", "out", status=2).err
    assert "no cameras here" in nerfkit("reconstruct", "mine", "--out", "out", status=2).err
    nerfkit("reconstruct", "builtin:nothing", "--out", "out", status=2)
    assert not list(Path("out").iterdir())


def go_on(source, **options):
    """Open the folder `out` for this input as if to train in it, and return its record."""
    capture = read_capture(source if str(source).startswith("builtin:") else str(Path(source).absolute()))
    with opened(Path("out"), capture, PrepareOptions(**options)) as folder:
        folder.run.mkdir(exist_ok=True)
        return folder.record


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def assert_refused(source, **options):
    before = contents(Path("out"))
    with pytest.raises(InputError, match="Choose another --out"):
        go_on(source, **options)
    assert contents(Path("out")) == before


def swap(first, second):
    content = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(content)


@pytest.mark.parametrize("change", ["photos", "video", "scene's photos", "pose", "focal length", "mask"])
def test_the_input_is_known_by_its_content_wherever_it_lies(change):
    cameras = ring(4)
    write_transforms(Path(SECRET), cameras)
    Path(SECRET, "a.mp4").write_bytes(b"one")
    part = {"photos": "images", "video": "a.mp4"}.get(change, "")
    record = go_on(Path(SECRET, part))
    assert record["version"] == 2 and files_with(SECRET, Path("out")) == []
    shutil.copytree(SECRET, "copy", copy_function=shutil.copyfile)
    assert go_on(Path("copy", part)) == record
    assert_refused(Path("copy", part), frames=3)

    document = json.loads(Path(SECRET, "transforms.json").read_text())
    if change == "video":
        Path(SECRET, "a.mp4").write_bytes(b"two")
    elif change == "pose":
        document["frames"][1]["transform_matrix"][0][3] += 1e-4
    elif change == "focal length":
        document["frames"][1]["fl_x"] += 0.01
    elif change == "mask":
        iio.imwrite(Path(SECRET, "images/dynamic_mask_001.png"), np.eye(36, 48, dtype=np.uint8))
    else:
        swap(Path(SECRET, "images/001.png"), Path(SECRET, "images/002.png"))
    Path(SECRET, "transforms.json").write_text(json.dumps(document))
    assert_refused(Path(SECRET, part))


@with_extras
@pytest.mark.extra("pycolmap")
@pytest.mark.parametrize("source", ["in", "in/images"])
def test_damaged_photos_are_named_first_and_the_same_folder_takes_the_fixed_ones(
    nerfkit, monkeypatch, source
):
    def stop(*given, **named):
        raise KeyboardInterrupt

    write_transforms(Path("in"), ring(6))
    crash_colmap(monkeypatch)
    monkeypatch.setattr(stages, "examine_scene", stop)
    for name in ("in/images/001.png", "in/images/004.png"):
        Path(name).write_bytes(Path(name).read_bytes()[:-50])
    command = "reconstruct", source, "--out", "out"
    error = nerfkit(*command, status=2).err
    assert "001.png" in error and "004.png" in error and not list(Path("out").iterdir())
    for name in ("in/images/001.png", "in/images/004.png", "in/images/005.png"):
        Path(name).unlink()
        if "001" not in name:  # the second time, the folder holds what the crash left
            nerfkit(*command, status=130 if source == "in" else 1)


def write_version_1(**facts):
    """Make `out` hold the released record, with these facts in place of its own."""
    record = json.loads((RELEASED / "run1-checkpoint2-baselines1/reconstruct.json").read_text()) | facts
    Path("out/run").mkdir(parents=True, exist_ok=True)
    Path("out/reconstruct.json").write_text(json.dumps(record))
    return record


def test_the_released_record_goes_on_with_what_it_chose():
    record = write_version_1()
    assert_refused("builtin:room")
    del record["input_bytes"]
    assert (
        go_on("builtin:tiny")
        == record | {"version": 2}
        == json.loads(Path("out/reconstruct.json").read_text())
    )


def test_version_1_goes_on_for_the_same_photos_only_and_loses_its_path_and_their_metadata():
    photos = [save_private(Path(SECRET, f"{index}.jpg"), sharp_capture()[1][index]) for index in range(3)]
    shutil.copytree(SECRET, "out/scene/images")
    Path("out/scene/sparse").mkdir()
    write_version_1(
        input=str(Path(SECRET).absolute()), input_bytes=sum(each.stat().st_size for each in photos)
    )
    swap(*photos[:2])
    assert_refused(SECRET)
    swap(*photos[:2])
    record = go_on(Path(SECRET).rename("moved"))
    assert (record["version"], record["max_time"]) == (2, 3) and files_with(SECRET, Path("out")) == []
    assert len(list(Path("out/scene/images").iterdir())) == 3 and go_on("moved") == record


@pytest.mark.slow
def test_version_1_of_a_scene_goes_on_only_if_its_run_was_trained_on_that_scene(train):
    scene = write_transforms(Path(SECRET), ring(6)).absolute()
    train("--datadir", scene, "--calibrate", "off", "--N_iters", 1, "--basedir", "out")
    write_version_1(input=str(scene))
    Path("out/scene").mkdir()
    Path("out/scene/transforms.json").write_text(
        json.dumps({"frames": [{"file_path": f"{scene}/images/000.png"}]})
    )
    assert_refused(write_transforms(Path("other"), ring(6, turn=3)))
    swap(scene / "images/001.png", scene / "images/004.png")
    assert_refused(scene)
    swap(scene / "images/001.png", scene / "images/004.png")
    assert go_on(scene)["version"] == 2 and files_with(SECRET, Path("out")) == []


def scene_of(cameras, images=None):
    def frame(index, camera):
        return Frame(f"{index}", camera, lambda *size: cv2.cvtColor(images[index], cv2.COLOR_RGB2RGBA))

    return Scene("colmap", {"train": [frame(*each) for each in enumerate(cameras)], "val": [], "test": []})


@pytest.mark.parametrize(
    ("count", "size", "threads", "expected"),
    [
        (87, (720, 1280), 2, (1, 210)),
        (87, (1920, 1080), 2, (2, 210)),
        (87, (1920, 1080), 16, (1, 210)),
        (30, (3200, 2400), 2, (3, 150)),
        (30, (800, 600), 8, (1, 40)),
        (3000, (800, 600), 2, (2, 210)),
        (10, (64, 48), 2, (1, 30)),
    ],
)
def test_the_size_and_the_time_follow_the_scene_and_the_machine(monkeypatch, count, size, threads, expected):
    monkeypatch.setattr(plan, "thread_count", lambda: threads)
    assert plan.plan_for(scene_of(ring(1, *size) * count), "cpu") == expected


def test_advice_names_each_weakness_of_a_capture_and_none_of_a_good_one():
    def advice(cameras, size=2.0, images=None, blurred=(), gains=(1, 1), worst=29, has_crop=True):
        sharp = photo(cameras[0], grain=3)
        photos = [cv2.blur(sharp, (5, 5)) if index in blurred else sharp for index in range(len(cameras))]
        state = {"exposure.gains": torch.linspace(*gains, len(cameras))[:, None].expand(-1, 3)}
        crop = Crop(Box(np.zeros(3), np.full(3, size), Z_UP)) if has_crop else None
        scores = [ViewScores("a", 30, None), ViewScores("b", 30, None), ViewScores("c", worst, None)]
        checkpoint = SimpleNamespace(training_cameras=cameras, training=state)
        return advice_on(checkpoint, scene_of(cameras, photos), crop, scores, images)

    def at_two_heights(cameras):
        low = np.column_stack([np.zeros((3, 3)), (0, 0, -2)])
        return [replace(each, pose=each.pose + index % 2 * low) for index, each in enumerate(cameras)]

    good = at_two_heights(ring(50))
    assert advice(good) == []
    cases = {
        "Only 50 of 80": advice(good, images=80),
        "only 20 images": advice(at_two_heights(ring(20))),
        "round the subject": advice(at_two_heights(ring(50, turn=math.pi))),
        "another height": advice(ring(50)),
        "Move closer": advice(good, size=0.5),
        "less sharp": advice(good, blurred=range(2, 50, 5)),
        "exposure varies": advice(good, gains=(0.7, 1.4)),
        "view c scores 10 dB less": advice(good, worst=20),
        "no one subject": advice(good, has_crop=False),
    }
    for words, (line,) in cases.items():
        assert words in line


@with_extras
@pytest.mark.slow
@needs_browser
def test_a_scene_needs_neither_pycolmap_nor_xatlas_and_its_page_shows_the_model(
    nerfkit, quickly, monkeypatch
):
    for name in ("pycolmap", "xatlas"):
        monkeypatch.setitem(sys.modules, name, None)
    assert "a texture needs xatlas" in nerfkit("reconstruct", "builtin:tiny", "--out", "out").err
    assert b"COLOR_0" in Path("out/model.glb").read_bytes()
    with new_page(390, 700) as page:
        page.goto(Path("out/index.html").resolve().as_uri())
        page.get_by_text("Drag to turn it").wait_for()
        shown = iio.imread(page.locator("canvas").screenshot())[..., :3].astype(int)
    assert (np.ptp(shown, axis=2) > 60).mean() > 0.03  # coloured, and not black or grey

    first = stamps()
    assert "already finished" in nerfkit("reconstruct", "builtin:tiny", "--out", "out", "--max_time", 0.1).out
    assert stamps() == first and not Path("out/run-2").exists()
