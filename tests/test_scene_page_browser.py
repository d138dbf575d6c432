"""The scene's page in Chromium."""

import io
from dataclasses import replace
from pathlib import Path

import imageio.v3 as iio
import numpy as np
import pytest

from nerfkit.outputs.scene_page import Below
from nerfkit.outputs.scene_page.views import Framing, PageView
from nerfkit.outputs.scores import psnr
from nerfkit.outputs.splat_files.from_run import chosen_splats
from nerfkit.outputs.splat_files.refitting import with_splats
from nerfkit.runs.checkpoint import save_checkpoint
from tests.browser import new_browser, page_in
from tests.helpers import until
from tests.page_scenes import ROOM, WrittenPage, rooms, statue

pytestmark = [pytest.mark.slow, pytest.mark.extra("playwright"), pytest.mark.program("chromium")]

SIZE = 320, 240
NO_CONTROLS = "#scene h1, #scene .foot { visibility: hidden }"
COUNT_DRAWS = """
    const draw = WebGL2RenderingContext.prototype.drawElementsInstanced;
    window.draws = 0;
    WebGL2RenderingContext.prototype.drawElementsInstanced = function (...given) {
        window.draws++;
        draw.apply(this, given);
    };
"""


@pytest.fixture(scope="module")
def browser():
    with new_browser() as browser:
        yield browser


@pytest.fixture
def visit(browser):
    """Opens a file, by default without easing. An error fails the test, as does anything that the policy forbids."""
    pages, errors = [], []

    def visit(path, fragment="", size=SIZE, before="", reduced_motion="reduce", **options):
        pages.append(page := page_in(browser, *size, reduced_motion=reduced_motion, **options))
        page.on("pageerror", errors.append)
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.add_init_script(before)
        page.goto(Path(path).absolute().as_uri() + fragment)
        return page

    yield visit
    for page in pages:
        page.close()
    assert not errors


@pytest.fixture(scope="module")
def ball(tmp_path_factory):
    return WrittenPage(tmp_path_factory.mktemp("page") / "statue.html", statue())


def resting_view(page):
    """Wait until the view has come to rest and been drawn, and return it."""
    stage = page.wait_for_selector("#scene[data-state=resting]")
    numbers = [float(each) for each in stage.get_attribute("data-view").removeprefix("#view=").split(",")]
    return PageView(np.array(numbers[:3]), *numbers[3:])


def view_after(page, action):
    """Return where an action leaves the view, which it must change."""
    before = resting_view(page).numbers()
    action()
    until(lambda: resting_view(page).numbers() != before, 90)
    return resting_view(page)


def screen(page):
    return iio.imread(io.BytesIO(page.screenshot(style=NO_CONTROLS)))[..., :3]


def link_to(written, camera):
    """Return the fragment that shows a run's camera in a window of that camera's size."""
    zoom = camera.fy / Framing(**written.data["framing"]).focal_length(camera.width, camera.height)
    view = PageView.of(camera.transformed(np.linalg.inv(written.to_run)), 0.0, zoom)
    return "#view=" + ",".join(map(str, view.numbers()))


def own_image(written, view, size=SIZE):
    focal = Framing(**written.data["framing"]).focal_length(*size)
    return written.renderer.render(view.camera(focal, *size).transformed(written.to_run)).rgb


def drag(page, start, end, button="left"):
    page.mouse.move(*start)
    page.mouse.down(button=button)
    page.mouse.move(*end, steps=2)
    page.mouse.up(button=button)


def swipe(page, *fingers):
    """Move each finger from its first point to its second."""
    session = page.context.new_cdp_session(page)
    for step, kind in enumerate(["touchStart"] + ["touchMove"] * 6):
        places = [np.add(start, np.subtract(end, start) * step / 6) for start, end in fingers]
        points = [{"x": x, "y": y, "id": index} for index, (x, y) in enumerate(places)]
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})


def test_it_agrees_with_nerfkit_render_and_would_not_with_any_harmonic_wrong(ball, visit, nerfkit):
    save_checkpoint(ball.checkpoint, Path("run.safetensors"))
    nerfkit("export", "run.safetensors", "--out", "scene.html")
    nerfkit("render", "run.safetensors", "--path", "train", "--size", "240", "--out", "frames")
    renders = [iio.imread(path) for path in sorted(Path("frames").rglob("*.png"))[::9]]
    cameras = [camera.resized(240, 240) for camera in ball.checkpoint.training_cameras[::9]]
    screens = []
    for camera in cameras:
        resting_view(page := visit("scene.html", link_to(ball, camera), (240, 240)))
        screens.append(screen(page))
    assert len(renders) == 3 and min(map(psnr, screens, renders)) > 40

    splats = chosen_splats(ball.checkpoint, ball.renderer, None, None)
    splats = splats.transformed(np.linalg.inv(ball.to_run))
    cameras = [camera.transformed(np.linalg.inv(ball.to_run)) for camera in cameras]
    for index in range(15):
        flipped, swapped = splats.sh_rest.copy(), splats.sh_rest.copy()
        flipped[:, index] *= -1
        swapped[:, [index, index - 1]] = swapped[:, [index - 1, index]]
        for wrong in (flipped, swapped):
            renderer = with_splats(ball.renderer, replace(splats, sh_rest=wrong))
            assert min(map(psnr, screens, [renderer.render(camera).rgb for camera in cameras])) < 35


@pytest.mark.parametrize("degree", [0, 2])
def test_lower_degrees_and_antialiased_gaussians_on_white_agree_too(degree, visit, tmp_path):
    checkpoint = statue(
        9000, degree, size=0.012
    )  # which take several rows of a texture, and several instances
    checkpoint.model.is_antialiased = degree == 2
    checkpoint.model.background = 1.0
    written = WrittenPage(tmp_path / "scene.html", checkpoint)
    view = resting_view(page := visit(written.path))
    assert psnr(screen(page), own_image(written, view)) > 40


def test_it_agrees_without_a_floating_point_image(ball, visit):
    page = visit(ball.path, before="WebGL2RenderingContext.prototype.getExtension = () => null")
    view = resting_view(page)
    assert psnr(screen(page), own_image(ball, view)) > 30


@pytest.mark.parametrize(
    ("options", "size", "words"),
    [
        ({"java_script_enabled": False}, SIZE, "JavaScript"),
        ({"before": "HTMLCanvasElement.prototype.getContext = () => null"}, (200, 300), "no WebGL 2"),
    ],
)
def test_without_javascript_or_webgl_it_shows_the_first_view_and_says_why(ball, visit, options, size, words):
    page = visit(ball.path, size=size, **options)
    assert words in page.inner_text(".foot") and not page.is_visible(".buttons")
    opening = PageView(np.array(ball.data["opening"][:3]), *ball.data["opening"][3:])
    top = slice(size[1] // 2)  # above the note
    shown = iio.imread(io.BytesIO(page.screenshot()))[..., :3]
    assert psnr(shown[top][60:], own_image(ball, opening, size)[top][60:]) > 27


def test_it_draws_only_on_a_change_and_comes_back_from_a_lost_context(ball, visit):
    page = visit(ball.path, before=COUNT_DRAWS, reduced_motion="no-preference")
    view = view_after(page, lambda: drag(page, (100, 100), (200, 110)))
    assert len(page.workers) == 1
    draws = page.evaluate("draws")
    page.evaluate("async () => { for (let i = 0; i < 10; i++) await new Promise(requestAnimationFrame) }")
    assert page.evaluate("draws") == draws
    page.evaluate(
        "window.loser = document.querySelector('canvas').getContext('webgl2').getExtension('WEBGL_lose_context')"
    )
    for _ in range(2):
        page.evaluate("loser.loseContext()")
        page.wait_for_selector("[data-state=lost]")
        assert psnr(screen(page), own_image(ball, view)) < 20 < screen(page).std()  # the still
        page.evaluate("loser.restoreContext()")
        assert resting_view(page).numbers() == view.numbers()
        assert psnr(screen(page), own_image(ball, view)) > 40


def test_the_mouse_and_the_keys_orbit_within_the_limits(ball, visit):
    page = visit(ball.path)
    opening = resting_view(page)

    def turn(view):
        return np.sin(view.yaw - opening.yaw)

    def eye(view):
        return ball.in_run(view.camera(1, 1, 1).position)

    assert turn(view_after(page, lambda: drag(page, (100, 60), (160, 60)))) > 0.3
    assert page.url.endswith(page.get_attribute("#scene", "data-view"))
    assert view_after(page, lambda: page.keyboard.press("r")).numbers() == opening.numbers()
    assert "#" not in page.url
    assert turn(view_after(page, lambda: page.keyboard.press("ArrowRight"))) < 0
    assert 0.5 < eye(view_after(page, lambda: drag(page, (100, 150), (100, 0))))[2] < 1.2
    assert view_after(page, lambda: [page.mouse.wheel(0, -500) for _ in range(8)]).distance > 1.3
    assert 0 < np.linalg.norm(view_after(page, lambda: drag(page, (0, 90), (300, 90), "right")).pivot) < 0.81
    assert view_after(page, lambda: page.click("[data-key='-']")).distance < 3


def test_the_tour_plays_until_the_user_takes_over(ball, visit):
    page = visit(ball.path, before=COUNT_DRAWS)
    opening = resting_view(page)
    page.click(".tour")
    until(lambda: page.evaluate("draws") > 20, 90)
    assert page.get_attribute(".tour", "aria-pressed") == "true"
    page.keyboard.press("+")
    assert resting_view(page).yaw != opening.yaw and page.get_attribute(".tour", "aria-pressed") == "false"


def test_a_walk_is_stopped_by_a_wall(visit, tmp_path):
    written = WrittenPage(tmp_path / "rooms.html", rooms())
    camera = written.checkpoint.training_cameras[0].resized(*SIZE)  # which faces the partition
    page = visit(written.path, link_to(written, camera), has_touch=True)
    start = resting_view(page)
    assert psnr(screen(page), own_image(written, start)) > 35
    x, y, z = written.in_run(view_after(page, lambda: [page.keyboard.press("w") for _ in range(20)]).pivot)
    assert -1.2 < x < -0.1 and abs(y) < ROOM[1] and abs(z) < 0.1
    turned = view_after(page, lambda: swipe(page, ((20, 60), (300, 60))))
    assert np.sin(turned.yaw - start.yaw) < -0.5  # a finger pulls the scene, so it turns left
    stepped = view_after(page, lambda: page.touchscreen.tap(160, 60))
    assert written.in_run(stepped.pivot)[1] > y + 0.3


@pytest.mark.parametrize("sandbox", ["", 'sandbox="allow-scripts"'])
def test_in_a_frame_it_leaves_scrolling_to_the_host(ball, visit, sandbox):
    Path("scene.html").write_text(ball.text, "utf-8")
    frame = f'<iframe src="scene.html" {sandbox} style="width: 100%; height: 400px; border: 0"></iframe>'
    Path("host.html").write_text(f'<body style="margin: 0; height: 3000px">{frame}')
    page = visit("host.html", size=(320, 400), has_touch=True)
    frame = page.frames[1]
    opening = resting_view(frame)
    page.screenshot()  # input reaches a frame in another process only once that has been composited
    assert view_after(frame, lambda: swipe(page, ((60, 200), (200, 200)))).yaw != opening.yaw
    pinched = view_after(frame, lambda: swipe(page, ((160, 180), (160, 150)), ((160, 220), (160, 250))))
    assert pinched.distance < 0.8 * opening.distance and page.evaluate("scrollY") == 0
    page.mouse.move(160, 200)
    page.mouse.wheel(0, 50)
    scrolled = until(lambda: page.evaluate("scrollY"))
    assert resting_view(frame).numbers() == pinched.numbers()
    swipe(page, ((160, 250), (160, 100)))
    until(lambda: page.evaluate("scrollY") > scrolled + 50)


def test_what_is_below_can_offer_the_embedded_file(visit, tmp_path):
    below = Below('<a data-scene-spz download="scene.spz">Save</a>', "a { display: block; height: 900px }")
    written = WrittenPage(tmp_path / "scene.html", statue(), below=below)
    resting_view(page := visit(written.path, size=(300, 700)))
    assert page.evaluate("document.documentElement.scrollWidth") == 300
    assert page.locator(".buttons").bounding_box()["width"] < 290
    assert page.locator("a").bounding_box()["y"] < 650
    with page.expect_download() as download:
        page.click("a")
    assert Path(download.value.path()).read_bytes() == written.spz
