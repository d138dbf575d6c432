"""The viewer: its images without a browser, and the whole of it in Chromium."""

import contextlib
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import cv2
import imageio.v3 as iio
import numpy as np
import psutil
import pytest

from nerfkit.cameras.paths import orbit
from nerfkit.config.settings import ComputeSettings
from nerfkit.outputs.scores import psnr
from nerfkit.outputs.viewer import Viewer, progressive
from nerfkit.runs.history import open_run, renderer_of
from nerfkit.watch.findings import WARNING, finding
from tests.browser import needs_browser, new_page
from tests.helpers import SMALL, checkpoint_of, tiny


@pytest.mark.parametrize("pixels_per_s", [2e4, 1e6])
def test_moving_frames_fit_the_speed_and_a_still_one_gets_sharp(trained, monkeypatch, pixels_per_s):
    renderer, clock = renderer_of(open_run(trained("hash")), ComputeSettings()), [0.0]

    def part(camera, indices, depth):
        clock[0] += len(indices) / pixels_per_s
        return renderer.part(camera, indices, depth)

    monkeypatch.setattr(
        progressive, "time", SimpleNamespace(monotonic=lambda: clock[0], perf_counter=lambda: clock[0])
    )
    made, shown = progressive.ProgressiveView(SimpleNamespace(part=part)), []
    for camera in orbit(tiny().cameras("train"), 8):
        made.request, start = progressive.ViewRequest(camera.resized(400, 300), False), clock[0]
        shown.append(made.advance())
    assert 0.04 < clock[0] - start < 0.06 and not made.can_refine
    clock[0] += 1
    while made.can_refine:
        start = clock[0]
        shown.append(made.advance())
        assert clock[0] - start < 0.1
    assert np.array_equal(shown[-1], renderer.image(made.request.camera))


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
    with contextlib.closing(
        Viewer(
            renderer_of(checkpoint, ComputeSettings()),
            checkpoint,
            Path(),
            "127.0.0.1",
            18_400,
        )
    ) as viewer:
        viewer.render_pending("<img src=x>", [finding("thermal", WARNING, 0, "GPU <0> is hot.")])
        assert (
            "&lt;img src=x&gt;" in viewer.panel._status.content
            and "GPU &lt;0&gt; is hot. Check" in viewer.panel._status.content
        )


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


def wait_for(page, test):
    deadline = time.monotonic() + 25
    while not test(shown := picture(page)):
        assert time.monotonic() < deadline, "the image never came"
    return shown


@needs_browser
@pytest.mark.extra("viser")
@pytest.mark.slow
def test_orbiting_depth_cameras_and_a_saved_path(trained, nerfkit):
    shutil.copy(checkpoint_of(trained("hash")), "model.safetensors")
    nerfkit("render", "model.safetensors", "--out", "first.png", "--size", "800x480")
    first = uncovered(iio.imread("first.png"))
    with (
        served("view", "model.safetensors", "--port", 18_500) as (process, address),
        new_page(800, 480) as page,
    ):
        page.goto(address)
        wait_for(page, lambda shown: psnr(shown, first) > 32)
        page.get_by_role("button", name="Add keyframe").click()
        page.get_by_text("1 keyframe").wait_for()
        page.mouse.move(100, 300), page.mouse.down(), page.mouse.move(230, 290, steps=4), page.mouse.up()
        wait_for(page, lambda shown: psnr(shown, first) < 22)
        page.get_by_role("button", name="Add keyframe").click()
        page.get_by_text("2 keyframes").wait_for()
        page.get_by_role("button", name="Save path").click()
        page.get_by_text("Saved camera_path.json").wait_for()

        page.locator("input[value=colour]").first.click()
        page.get_by_role("option", name="depth").click()
        dark = wait_for(page, lambda shown: np.median(shown) < 10 and shown.max() > 150)
        page.mouse.move(100, 300)
        while not 0 < (lit := (picture(page).max(axis=2) > 60).sum()) < 0.3 * (dark.max(axis=2) > 60).sum():
            assert lit, "the scene vanished as the camera drew back"
            page.mouse.wheel(0, 300)
        page.get_by_role("checkbox").click()
        wait_for(page, lambda shown: (shown[:, :36, 0] > shown[:, :36, 2].astype(int) + 12).sum() > 3)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 0
    nerfkit(
        "render",
        "model.safetensors",
        "--out",
        "path",
        "--path",
        "camera_path.json",
        "--frames",
        3,
        "--size",
        "800x480",
    )
    assert (
        psnr(iio.imread("path/000.png"), iio.imread("first.png"))
        > 35
        > psnr(iio.imread("path/002.png"), iio.imread("first.png"))
    )


@needs_browser
@pytest.mark.extra("viser")
@pytest.mark.slow
def test_while_training():
    arguments = "train", *SMALL, "--N_iters", 10**6, "--i_print", 0, "--viewer", "--viewer_port", 18_600
    with served(*arguments) as (process, address), new_page(800, 480) as page:
        page.goto(address)
        status = page.get_by_text(re.compile(r"step \d+, .* it/s, .* dB"))
        before = status.inner_text()
        wait_for(page, lambda shown: shown.std() > 25 and status.inner_text() != before)
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 130 and checkpoint_of().exists()
