"""What the scene's page holds, and where it lets its camera go. test_scene_page_browser.py opens it."""

import math
import re
from dataclasses import replace

import numpy as np
import pytest

from nerfkit.cameras.box import Box
from nerfkit.cameras.poses import look_at
from nerfkit.outputs import scene_page
from nerfkit.outputs.renderer import renderer_of
from nerfkit.outputs.scene_page import Below
from nerfkit.outputs.scene_page.views import PageView, angles_of, direction_at
from nerfkit.outputs.scores import psnr
from nerfkit.outputs.splat_files import refitting
from nerfkit.outputs.splat_files.from_run import chosen_splats
from nerfkit.outputs.splat_files.spz import decode_spz
from tests.page_scenes import ROOM, UP, WrittenPage, rooms, statue

TITLE = '</title><script>alert("$spz")</script>'


@pytest.fixture(scope="module")
def half_round(tmp_path_factory):
    return WrittenPage(tmp_path_factory.mktemp("page") / "a.html", statue(turn=math.pi), TITLE)


def test_a_view_gives_back_the_level_camera_that_it_was_made_from():
    random = np.random.default_rng(0)
    for _ in range(50):
        yaw, pitch = random.uniform([-3.1, -1.4], [3.1, 1.4])
        assert np.allclose(angles_of(direction_at(yaw, pitch)), (yaw, pitch))
        camera = PageView(random.normal(size=3), yaw, pitch, 2.0).camera(50, 40, 30)
        assert np.allclose(PageView.of(camera, random.uniform(0, 5)).camera(50, 40, 30).row(), camera.row())
        assert camera.pose[1, 1] < 0 and abs(camera.pose[1, 0]) < 1e-12


def test_it_holds_the_scene_alone(half_round):
    text = re.sub(r"[A-Za-z0-9+/]{200,}", "", half_round.text)
    assert len(decode_spz(half_round.spz)) == 600
    assert text.count("data:image") == 1
    assert not re.search("private|https?:|PSNR| dB", text)
    assert "<script>alert" not in text and "&lt;script&gt;alert(&quot;$spz&quot;)" in text
    assert re.search(r"default-src 'none';.* script-src 'sha256-[^ ]*';", text)


def test_an_orbit_stays_on_the_side_and_at_the_heights_that_were_filmed(half_round):
    orbit = half_round.data["orbit"]
    assert np.allclose(half_round.in_run(orbit["centre"]), 0, atol=0.01)
    for yaw, column in zip(np.linspace(*orbit["yaws"], len(orbit["columns"])), orbit["columns"], strict=True):
        directions = direction_at(yaw, np.linspace(*column["pitches"], len(column["distances"])))
        eyes = half_round.in_run(-np.array(column["distances"])[..., None] * directions[:, None])
        distances = np.linalg.norm(eyes, axis=2)
        assert (distances[:, 0] > 1.3).all() and (distances[:, 0] < 3).all() and (distances[:, 1] > 4).all()
        _, y, z = np.moveaxis(eyes / distances[..., None], 2, 0)
        assert y.min() > -0.1 and z.min() > 0.15 and z.max() < 0.7


def test_a_walk_reaches_every_camera_and_no_wall(tmp_path):
    page = WrittenPage(tmp_path / "rooms.html", rooms())
    balls = np.array(page.data["walk"]["balls"])
    centres, radii = page.in_run(balls[:, :3]), balls[:, 3]
    assert (np.abs(centres) + radii[:, None] < ROOM).all()
    assert (np.hypot(centres[:, 0], (centres[:, 1] - 1).clip(0)) > radii).all()  # the partition
    overlap = np.linalg.norm(centres[:, None] - centres, axis=2) < radii[:, None] + radii
    is_reached = np.linalg.norm(centres - page.in_run(page.data["opening"][:3]), axis=1) < radii
    for _ in balls:
        is_reached = overlap[is_reached].any(axis=0)
    for camera in page.checkpoint.training_cameras:
        assert (np.linalg.norm(centres - camera.position, axis=1) < radii)[is_reached].any()
    assert not page.data["tour"]["isLoop"]


@pytest.mark.slow
def test_cameras_that_all_face_one_way_get_a_small_orbit_round_what_they_see(tmp_path):
    checkpoint = statue()
    places = [np.array([4.0, y, z]) for y in (-0.4, 0, 0.4) for z in (-0.3, 0.3)]
    poses = [look_at(place, place - (1, 0, 0), UP) for place in places]
    checkpoint.cameras["train"] = [replace(checkpoint.training_cameras[0], pose=pose) for pose in poses]
    page = WrittenPage(tmp_path / "front.html", checkpoint)
    assert np.linalg.norm(page.in_run(page.data["orbit"]["centre"])) < 1.1
    assert 0.2 < np.ptp(page.data["orbit"]["yaws"]) < 0.6


@pytest.mark.slow
def test_a_crop_applies(tmp_path):
    box = Box(np.array([0, 0, 0.6]), np.array([3, 1.2, 3]), np.eye(3)[:, [1, 2, 0]])
    page = WrittenPage(tmp_path / "top.html", statue(), crop=box)
    heights = page.in_run(decode_spz(page.spz).means)[:, 2]
    assert 250 < len(heights) < 350 and heights.min() > -0.01


@pytest.mark.slow
def test_a_large_scene_is_cut_to_the_size_unless_a_count_is_given(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(scene_page, "MAX_BYTES", 400_000)
    monkeypatch.setattr(refitting, "_STEPS", 10)
    checkpoint = statue(20_000, size=0.02)
    page = WrittenPage(tmp_path / "cut.html", checkpoint, below=Below("<p>" + "é" * 10_000))
    assert 370_000 < page.path.stat().st_size < 400_000
    assert f"room for {len(decode_spz(page.spz)):,} of the 20,000" in caplog.text
    assert len(decode_spz(WrittenPage(tmp_path / "all.html", checkpoint, max_splats=20_000).spz)) == 20_000


def test_refitting_closes_the_gaps_that_pruning_leaves(monkeypatch):
    monkeypatch.setattr(refitting, "_STEPS", 60)
    checkpoint = statue(degree=0)
    renderer = renderer_of(checkpoint, checkpoint.settings.compute)
    held_out, *cameras = checkpoint.training_cameras
    whole = renderer.render(held_out).rgb
    kept = chosen_splats(checkpoint, renderer, None, 200)
    before, after = (
        psnr(refitting.with_splats(renderer, splats).render(held_out).rgb, whole)
        for splats in (kept, refitting.refitted(kept, renderer, cameras))
    )
    assert after > before + 2
    assert (renderer.render(held_out).rgb == whole).all()
