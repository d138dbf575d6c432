"""One command from a capture to a video, a model and a page."""

import json
import re
import shutil
import sys
from pathlib import Path
from unittest.mock import Mock

import imageio.v3 as iio
import imageio_ffmpeg
import numpy as np
import pytest

from nerfkit import load_run
from nerfkit.cli.commands import make_parser
from nerfkit.config.settings import DataSettings
from nerfkit.data.load import load_scene
from nerfkit.data.prepare import PrepareOptions
from nerfkit.errors import InputError
from nerfkit.outputs.splat_files.spz import decode_spz
from nerfkit.reconstruct import plan, results, stages, video
from nerfkit.reconstruct.capture import read_capture
from nerfkit.reconstruct.folder import opened
from nerfkit.runs.resolve import resolve
from tests.browser import needs_browser, new_page
from tests.captures import ring, sharp_capture, write_transforms
from tests.promises.observing import RELEASED
from tests.test_advice import scene_of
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
    short = {"N_iters": 150, "hash_bits": 14, "batch_samples": 4096}
    monkeypatch.setattr(stages, "resolve", lambda config, flags: usual(config, flags | short))
    monkeypatch.setattr("nerfkit.training.splats_for_export.resolve", stages.resolve)
    monkeypatch.setattr(video, "FRAMES", 6)
    monkeypatch.setattr(results, "_MAX_RESOLUTION", 32)
    monkeypatch.setattr("nerfkit.outputs.surface.subject._USUAL", (16, 64, 64))


OUTPUTS = "model.glb", "scene.spz", "video.mp4", "index.html", "report.html"


def stamps():
    return [Path("out", name).stat().st_mtime_ns for name in OUTPUTS]


@with_extras
@needs_browser
@pytest.mark.extra("pycolmap")
@pytest.mark.slow
def test_photos_become_a_page_that_works_offline_and_ctrl_c_loses_nothing(nerfkit, quickly, monkeypatch):
    photos = private_photos(Path(SECRET, SECRET))
    with monkeypatch.context() as patch:
        patch.setattr(video, "render_video", Mock(side_effect=KeyboardInterrupt))
        said = nerfkit("reconstruct", photos, "--out", "first", "--device", "cpu", status=130).out
    assert "The same command resumes" in said and files_with(SECRET, Path("first")) == []
    assert set(re.findall(r"--\w+", said)) == {"--max_time"}
    Path("first").rename("<b>mine")
    said = nerfkit("reconstruct", photos.rename(f"{SECRET}/moved"), "--out", "<b>mine", "--device", "cpu").out
    assert files_with(SECRET, Path("<b>mine").rename("out")) == []
    assert all(words in said for words in ("found already", "already finished", "model.glb is up to date"))
    assert imageio_ffmpeg.count_frames_and_secs("out/video.mp4")[0] == 6
    assert {path.name for path in Path("out").glob("[!.]*")} == {*OUTPUTS, "scene", "run", "reconstruct.json"}
    assert len(decode_spz(Path("out/scene.spz").read_bytes())) == len(load_run("out").field)
    shutil.copytree("out/scene", "moved", ignore=shutil.ignore_patterns("sparse"))
    assert json.loads(nerfkit("check", "moved", "--json", "--calibrate", "off").out)["frames"]["train"] == 12

    shutil.copy("out/index.html", "alone.html")
    with new_page(390, 700) as page:
        asked, faults = [], []
        page.on("request", lambda request: asked.append(request.url))
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.emulate_media(reduced_motion="reduce")
        page.goto(Path("alone.html").resolve().as_uri())
        tops = [page.locator(part).bounding_box()["y"] for part in ("canvas", "video", "nav")]
        assert tops[0] == 0 and tops == sorted(tops)
        page.wait_for_function("() => document.querySelector('video').videoWidth")
        size = page.locator("video").evaluate("video => [video.videoHeight, video.videoWidth, 3]")
        assert tuple(size) == iio.improps(next(Path("out/scene/images").iterdir())).shape
        for name in ("scene.spz", "model.glb"):
            with page.expect_download() as download:
                page.get_by_text(name).click()
            assert Path(download.value.path()).read_bytes()[:4] == Path("out", name).read_bytes()[:4]
        assert page.locator("h1").inner_text() == "<b>mine"
        assert page.locator("img").count() == 1  # the scene's still
        assert not re.search("PSNR|dB|Advice", page.locator("body").inner_text())
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        assert [url for url in asked if not url.startswith(("data:", "blob:"))] == [page.url] and not faults

        page.goto(Path("out/report.html").resolve().as_uri())
        assert page.locator("h1").inner_text() == "<b>mine" and page.locator("img").count() == 2
        assert page.get_by_text("round the subject").count() == page.get_by_text("2 held-out").count() == 1
        assert page.evaluate("document.documentElement.scrollWidth") == 390 and not faults


@with_extras
@pytest.mark.slow
def test_a_scene_keeps_its_cameras_and_only_a_changed_crop_remakes_the_results(nerfkit, quickly):
    import trimesh

    command = "reconstruct", "builtin:tiny", "--out", "out"
    assert "has its own" in nerfkit(*command).out
    first, height = stamps(), trimesh.load_scene("out/model.glb").extents[1]
    nerfkit(*command)
    assert stamps() == first
    assert "already" in nerfkit("crop", "out").out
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


@pytest.mark.parametrize(
    ("count", "size", "threads", "expected"),
    [
        (87, (720, 1280), 2, (1, 150)),
        (87, (1920, 1080), 2, (2, 150)),
        (87, (1920, 1080), 16, (1, 150)),
        (30, (3200, 2400), 2, (3, 150)),
        (30, (800, 600), 8, (1, 40)),
        (3000, (800, 600), 2, (2, 150)),
        (10, (64, 48), 2, (1, 30)),
    ],
)
def test_the_size_and_the_time_follow_the_scene_and_the_machine(monkeypatch, count, size, threads, expected):
    monkeypatch.setattr(plan, "thread_count", lambda: threads)
    assert plan.plan_for(scene_of(ring(1, *size) * count), "cpu") == expected


@pytest.mark.parametrize(
    ("photos", "expected"), [((720, 1280), (720, 1280)), ((101, 75), (100, 74)), ((3840, 2160), (1920, 1080))]
)
def test_the_video_has_the_photos_size_and_shows_all_that_its_path_framed(photos, expected):
    (squeezed,) = ring(1, 64, 48)
    squeezed = squeezed.resized(48, 48)
    camera = video.framed_like(ring(1, *photos)[0], squeezed)
    assert (camera.width, camera.height) == expected and camera.fx == camera.fy
    shown = camera.width / camera.fx * squeezed.fx / 48, camera.height / camera.fy * squeezed.fy / 48
    assert min(shown) == pytest.approx(1)


@with_extras
@pytest.mark.slow
def test_a_scene_needs_neither_pycolmap_nor_xatlas_and_a_damaged_run_gets_advice_that_works(
    nerfkit, quickly, monkeypatch
):
    for name in ("pycolmap", "xatlas"):
        monkeypatch.setitem(sys.modules, name, None)
    command = "reconstruct", "builtin:tiny", "--out", "out"
    assert "a texture needs xatlas" in nerfkit(*command).err
    assert b"COLOR_0" in Path("out/model.glb").read_bytes()
    first = stamps()
    assert "already finished" in nerfkit(*command, "--max_time", 0.01).out
    assert stamps() == first and not Path("out/run-2").exists()
    for path in Path("out/run/checkpoints").glob("step_*"):
        path.write_bytes(path.read_bytes()[:-9])
    assert nerfkit(*command, status=2).err.endswith(f". To train afresh, move {Path('out/run')} away\n")


@with_extras
@pytest.mark.slow
def test_a_released_folder_keeps_its_hash_run_and_gains_splats(nerfkit, quickly, trained):
    shutil.copytree(trained("hash"), "out/run")
    write_version_1(max_time=0.01)
    Path("out/index.html").write_text('<!doctype html><meta name="generator" content="nerfkit">A photo')
    Path("out/video.mp4").write_text("old")
    before = contents(Path("out/run"))
    command = "reconstruct", "builtin:tiny", "--out", "out"
    nerfkit(*command)
    assert before.items() <= contents(Path("out/run")).items()
    assert len(decode_spz(Path("out/scene.spz").read_bytes())) > 100
    assert Path("out/earlier_video.mp4").read_text() == "old"
    assert "A photo" not in Path("out/index.html").read_text("utf-8")
    first = stamps()
    assert "Finished" not in nerfkit(*command).out and stamps() == first


def test_commands_take_the_folder_for_its_run(nerfkit, train):
    train("--N_iters", 2, "--basedir", "out")
    write_version_1()
    Path("out/report.html").write_text("the owner's")
    assert nerfkit("report", "out").out.strip() == str(Path("out/run/report.html"))
    assert Path("out/report.html").read_text() == "the owner's"
    assert "<h1>out</h1>" in Path("out/run/report.html").read_text("utf-8")
    assert load_run("out").step == 2
    assert resolve("out", {"ft_path": "out"}).run.ft_path == str(Path("out/run").absolute())
    for command in ("view", "crop", "eval", "render --out a.png", "export --out a.glb"):
        assert make_parser().parse_args([*command.split(), "out"]).run == Path("out/run")
    assert make_parser().parse_args(["doctor", "out"]).path == Path("out/run")


@pytest.mark.parametrize("has_lists", [False, True])
def test_only_a_few_photos_are_held_out_and_they_are_among_the_usual_ones(has_lists):
    folder = write_transforms(Path("in"), ring(100, 8, 6))
    if has_lists:  # nerfstudio's tools often give val and test the same photos
        document = json.loads((folder / "transforms.json").read_text())
        listed = sorted(frame["file_path"] for frame in document["frames"])[::8]
        document |= {"val_filenames": listed, "test_filenames": listed}
        (folder / "transforms.json").write_text(json.dumps(document))
    scene, _ = load_scene(DataSettings("in", calibrate="off", max_held_out=4))
    held = sorted(int(frame.name) for frame in scene.held_out()[1])
    assert held == [8, 32, 64, 88]
    assert [int(frame.name) for frame in scene.splits["train"]] == sorted({*range(100)} - {*held})
    assert len(load_scene(DataSettings("in", calibrate="off", max_held_out=20))[0].held_out()[1]) == 13
