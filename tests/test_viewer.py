"""The viewer: its images without a browser, and the whole of it in Chromium."""

import contextlib
import functools
import json
import re
import shutil
import signal
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import cv2
import imageio.v3 as iio
import numpy as np
import psutil
import pytest
import torch

from nerfkit.cameras.box import Box
from nerfkit.cameras.paths import orbit
from nerfkit.cameras.poses import from_quaternion
from nerfkit.config.settings import ComputeSettings
from nerfkit.outputs.camera_path import read_keyframes
from nerfkit.outputs.renderer import Renderer, renderer_of
from nerfkit.outputs.scores import psnr
from nerfkit.outputs.viewer import Viewer, progressive, server
from nerfkit.outputs.viewer.box_handles import with_face_at
from nerfkit.outputs.viewer.first_view import first_view
from nerfkit.runs import following
from nerfkit.runs.folder import RunFolder
from nerfkit.runs.following import SnapshotWriter
from nerfkit.runs.history import open_run
from nerfkit.watch.findings import WARNING, finding
from tests.browser import needs_browser, new_page
from tests.helpers import SMALL, checkpoint_of, tiny, until


@pytest.mark.parametrize("pixels_per_s", [2e4, 1e6])
def test_moving_frames_fit_the_speed_and_a_still_one_gets_sharp(trained, monkeypatch, pixels_per_s):
    renderer, clock = renderer_of(open_run(trained("hash")), ComputeSettings()), [0.0]

    def render(camera, depth):
        clock[0] += camera.pixels / pixels_per_s
        return renderer.render(camera, depth)

    monkeypatch.setattr(
        progressive, "time", SimpleNamespace(monotonic=lambda: clock[0], perf_counter=lambda: clock[0])
    )
    timed = type("Timed", (Renderer,), {"render": staticmethod(render)})(renderer.model)
    made, shown = progressive.ProgressiveView(timed), []
    for camera in orbit(tiny().cameras("train"), 8):
        made.request, start = progressive.ViewRequest(camera.resized(400, 300)), clock[0]
        shown.append(made.advance())
    assert 0.04 < clock[0] - start < 0.06 and not made.can_refine
    clock[0] += 1
    while made.can_refine:
        start = clock[0]
        shown.append(made.advance())
        assert clock[0] - start < 0.1
    assert np.array_equal(shown[-1], renderer.render(made.request.camera).rgb)


@pytest.mark.extra("viser")
def test_with_no_browser_it_never_renders_and_listens_only_on_loopback(train, monkeypatch):
    heard = []

    def look(self, usual=Viewer.wants_to_render):
        heard.extend(each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN")
        return usual(self)

    monkeypatch.setattr(Viewer, "wants_to_render", look)
    monkeypatch.setattr(Viewer, "render_pending", lambda *arguments: pytest.fail("it rendered"))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        shown = int(re.search(r"http://127.0.0.1:(\d+)", train("--viewer", "--viewer_port", port))[1])
    assert (
        shown > port and ("127.0.0.1", shown) in heard and {address.ip for address in heard} == {"127.0.0.1"}
    )


@pytest.mark.extra("viser")
def test_findings_are_shown_as_text(trained):
    checkpoint = open_run(trained("hash"))
    renderer = renderer_of(checkpoint, ComputeSettings())
    viewer = Viewer(renderer, checkpoint, trained("hash"), ("127.0.0.1", 18_400), tiny().splits["train"])
    with contextlib.closing(viewer):
        viewer.render_pending("<img src=x>", [finding("thermal", WARNING, 0, "GPU <0> is hot.")])
        assert "&lt;img src=x&gt;" in viewer._status.content
        assert "GPU &lt;0&gt; is hot. Check" in viewer._status.content


@pytest.mark.extra("viser")
def test_after_training_it_serves_through_a_reload_and_ends_once_the_page_is_closed(train, monkeypatch):
    clock = [0.0]  # the page is reloading as the run ends, is back after 20 s, and is closed after 100

    def serve(self, keep_going):
        for second in range(1000):
            clock[0] = second
            if second == 20:
                self._browsers[0] = mock.MagicMock()
            if second == 100:
                self._on_disconnect(SimpleNamespace(client_id=0))
            if not keep_going():
                return

    monkeypatch.setattr(server, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(isatty=lambda: True))
    monkeypatch.setattr(Viewer, "wants_to_render", lambda self: self._on_disconnect(mock.Mock()))
    monkeypatch.setattr(Viewer, "serve", serve)
    train("--viewer", "--viewer_port", 18_450)
    assert clock[0] == 100 + server.RELOAD_S


def test_turning_the_crop_does_not_tilt_the_first_view(trained):
    checkpoint = open_run(trained("hash"))
    renderer = renderer_of(checkpoint, ComputeSettings())
    for up, front in [*np.random.default_rng(0).normal(size=(4, 2, 3)).tolist(), ([1, 0, 0], [0, 0, 1])]:
        crop = {"centre": [0, 0, 0], "size": [2, 2, 2], "up": up, "front": front}
        Path("model.crop.json").write_text(json.dumps(crop))
        first = first_view(renderer, checkpoint, Path("model.safetensors"), is_training=False)
        assert first.up == pytest.approx([0, 0, 1], abs=1e-6)
        assert first.camera.pose[2, 0] == pytest.approx(0, abs=1e-6) and first.camera.pose[2, 1] > 0.5


@pytest.mark.parametrize("layer", ["normals", "opacity"])
def test_a_resting_view_of_a_layer_is_what_render_gives(trained, nerfkit, layer):
    nerfkit("render", trained("hash"), "--out", "a.png", "--path", "train", "--layers", layer, "--size", 160)
    made = progressive.ProgressiveView(renderer_of(open_run(trained("hash")), ComputeSettings()))
    made.request, shown = progressive.ViewRequest(tiny().cameras("train")[0].resized(160, 160), layer), None
    while made.sharp_since is None:
        shown = made.advance()
    assert psnr(shown, np.atleast_3d(iio.imread("a.png")) * np.ones(3, np.uint8)) > 35


def test_a_face_of_the_crop_moves_alone_and_cannot_pass_its_opposite():
    box = Box(np.ones(3), np.array([1.0, 2, 3]), from_quaternion(np.array([1.0, 2, 3, 4])))
    for place, expected in ((-4, (-4, 1)), (7, (0.9, 1))):
        moved = box.to_local(with_face_at(box, 1, -1, box.to_world(np.array([5.0, place, 6])), 0.1).corners)
        assert (*moved.min(axis=0), *moved.max(axis=0)) == pytest.approx(
            (-0.5, expected[0], -1.5, 0.5, expected[1], 1.5)
        )


def test_a_run_writes_snapshots_only_while_it_is_followed(train, monkeypatch):
    folder, steps = RunFolder(Path("logs/run")), []

    def is_due(self, usual=SnapshotWriter.is_due):
        if len(steps) >= 2 and (path := follower.news(wants_snapshots=True)):
            steps.append(open_run(path).step)
        elif len(steps) < 2:
            steps.append(folder.snapshot.exists())
        return usual(self)

    monkeypatch.setattr(following, "_POLL_S", 0)
    monkeypatch.setattr(SnapshotWriter, "is_due", is_due)
    follower = following.Follower(folder)
    train("--N_iters", 6)
    assert steps == [False, False, 3] and not follower.is_training
    assert follower.news(True) == checkpoint_of() and follower.news(True) is None
    assert not folder.snapshot.exists() and not folder.snapshot_request.exists()


@contextlib.contextmanager
def served(*arguments):
    command = [sys.executable, "-m", "nerfkit", *map(str, arguments)]
    process = subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        text=True,
    )
    try:
        yield process, next(line.split()[1] for line in process.stdout if line.startswith("Viewer: "))
    finally:
        process.kill()
        process.communicate()


def picture(page):
    return uncovered(iio.imread(page.screenshot()))


def uncovered(image):
    """What the controls and viser's notice about software WebGL leave free of 800 x 480, at a tiny size."""
    return cv2.resize(image[176:464, 16:448, :3], (54, 36), interpolation=cv2.INTER_AREA)


eventually = functools.partial(until, seconds=90)  # a busy machine draws WebGL very slowly


def wait_for(page, test):
    eventually(lambda: test(picture(page)))


def pixel_of(page, colour, region):
    """Return the x and y of a pixel of about this colour in a region, if something of that colour is there."""
    rows, columns = region
    shown = iio.imread(page.screenshot())[rows, columns, :3].astype(int)
    if len(found := np.argwhere(np.abs(shown - colour).max(axis=2) < 40)) > 5:
        return np.add(found[len(found) // 2][::-1], (columns.start, rows.start)).tolist()


def click_marker(page, camera, point):
    """Click where a browser with this camera shows a point, once the pointer says that something is there."""
    x, y, _ = map(float, camera.project(torch.tensor(point[None])))

    def is_over_it():
        page.mouse.move(x, y)
        return page.evaluate(
            "[...document.querySelectorAll('canvas')].some(c => c.style.cursor == 'pointer')"
        )

    eventually(is_over_it)
    page.mouse.down(), page.mouse.up()


@needs_browser
@pytest.mark.extra("viser")
@pytest.mark.slow
def test_paths_the_crop_the_cameras_and_a_second_browser(trained, nerfkit):
    """What only a real browser shows: that clicks arrive. test_viewer_controls.py has what they do."""
    shutil.copy(checkpoint_of(trained("hash")), "model.safetensors")
    crop = {"centre": [0, 0, 0], "size": [2.6, 1.6, 2.6], "up": [0, 0, 1], "front": [1, 0, 0]}
    (crop_file := Path("model.crop.json")).write_text(json.dumps(crop))
    nerfkit("render", "model.safetensors", "--out", "first.png", "--size", "800x480")
    first = uncovered(iio.imread("first.png"))
    with (
        served("view", "model.safetensors", "--port", 18_500) as (process, address),
        new_page(800, 480) as page,
    ):

        def press(name, answer):
            page.get_by_role("button", name=name).click()
            page.get_by_text(answer).first.wait_for()

        def choose(now, wanted):
            page.locator(f"input[value='{now}']").first.click()
            page.get_by_role("option", name=wanted).click()

        def camera_once(test):
            """Return the browser's camera once it passes a test. A third keyframe tells where it is."""

            def attempt():
                press("Add keyframe", "3 keyframes")
                camera = read_keyframes(Path("model.keyframes.json")).cameras[-1]
                press("Remove the last", "2 keyframes")
                return test(camera) and camera.resized(800, 480)

            return eventually(attempt)

        page.goto(address)
        wait_for(page, lambda shown: psnr(shown, first) > 32)
        assert page.title() == "hash"
        cameras, applied, editing = map(page.get_by_label, ("Cameras", "Apply", "Edit the box"))

        press("Add keyframe", "1 keyframe")  # whose marker must not take the handle's clicks
        editing.click()
        x, y = eventually(lambda: pixel_of(page, (255, 45, 105), np.s_[0:170, 395:405]))  # the top's arrow
        page.mouse.move(x, y), page.mouse.down(), page.mouse.move(x, y + 40, steps=2), page.mouse.up()
        eventually(lambda: json.loads(crop_file.read_text()) != crop)
        saved = json.loads(crop_file.read_text())
        assert saved["size"][1] < 1.4 and saved["centre"][2] - saved["size"][1] / 2 == pytest.approx(-0.8)
        editing.click()
        applied.click()
        page.get_by_text("The crop is off").wait_for()
        crop_file.write_text(json.dumps(crop))
        page.get_by_text("render and export apply it").wait_for()
        page.mouse.move(200, 300)
        wait_for(page, lambda shown: psnr(shown, first) > 32)

        page.mouse.move(100, 300), page.mouse.down(), page.mouse.move(230, 290, steps=2), page.mouse.up()
        wait_for(page, lambda shown: psnr(shown, first) < 22)
        press("Add keyframe", "2 keyframes")
        press("Save path", "Saved camera_path.json")
        press("Remove the last", "1 keyframe")
        choose("(choose)", "camera_path.json")
        page.get_by_text("Loaded camera_path.json").wait_for()
        choose("colour", "opacity")  # which has no orange of its own
        wait_for(page, lambda shown: np.median(shown) < 10 and shown.max() > 150)

        other = page.context.browser.new_page(viewport={"width": 500, "height": 300})
        other.goto(address)
        other.get_by_text("2 keyframes").wait_for()
        assert other.locator("input[value=colour]").count()
        other.close()

        cameras.click()
        page.mouse.move(100, 300), page.mouse.wheel(0, 1500)
        afar = camera_once(lambda camera: np.linalg.norm(camera.position) > 8)
        eventually(lambda: pixel_of(page, (230, 120, 20), np.s_[176:480, 0:448]))  # the cameras are drawn
        free = replace(afar, cy=afar.cy - 200, width=420, height=260)  # of viser's panel and notice
        seen = [camera for camera in tiny().cameras("train") if free.sees(camera.position[None])]
        wanted = min(seen, key=lambda camera: np.linalg.norm(camera.position - afar.position))
        click_marker(page, afar, wanted.position + 0.15 * wanted.forward)  # between the frustum's lines
        camera_once(lambda camera: np.allclose(camera.position, wanted.position, atol=1e-3))

        page.get_by_label("Seconds").fill("60")  # or the preview might end before it is stopped
        eventually(lambda: read_keyframes(Path("model.keyframes.json")).seconds == 60)
        press("Preview", "Stop")
        press("Stop", "Preview")
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 0
    flags = "--path", "camera_path.json", "--frames", 2, "--size", "800x480"
    nerfkit("render", "model.safetensors", "--out", "path", *flags)
    start, end = (psnr(iio.imread(f"path/00{index}.png"), iio.imread("first.png")) for index in range(2))
    assert start > 35 > end


@needs_browser
@pytest.mark.extra("viser")
@pytest.mark.slow
def test_a_run_is_shown_as_it_trains_by_its_own_viewer_and_by_view_and_its_end_loses_nothing():
    arguments = "train", *SMALL, "--N_iters", 10**6, "--i_print", 0, "--viewer", "--viewer_port", 18_600
    with new_page(800, 480) as page, served(*arguments) as (process, address):
        with served("view", "logs/run", "--port", 18_650) as (_, elsewhere):
            page.goto(elsewhere)
            status = page.get_by_text(re.compile(r"run, step \d+, and still training"))
            before = status.inner_text()
            wait_for(page, lambda shown: shown.std() > 25 and status.inner_text() != before)
        page.goto(address)
        status = page.get_by_text(re.compile(r"step \d+, .* it/s, .* dB"))
        before = status.inner_text()
        wait_for(page, lambda shown: shown.std() > 25 and status.inner_text() != before)
        page.get_by_role("button", name="Add keyframe").click()
        page.get_by_text("1 keyframe").wait_for()
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 130 and checkpoint_of().exists()
        assert page.get_by_text("The run has ended").count() == 1
    assert len(read_keyframes(Path("logs/run/keyframes.json")).cameras) == 1
