import json
import sys
from pathlib import Path

import cv2
import imageio.v3 as iio
import numpy as np
import pytest

from nerfkit.cameras.poses import similarity
from nerfkit.config.settings import DataSettings
from nerfkit.data.load import load_scene
from nerfkit.data.prepare import sharpest_frames
from nerfkit.outputs.video import write_video
from tests.captures import sharp_capture, write_photos


def film(frames):
    write_photos(Path("frames"), frames, frames)
    assert write_video(Path("-a clip.mp4").resolve(), sorted(Path("frames").resolve().iterdir()))
    return Path("./-a clip.mp4")


def test_the_sharpest_frame_of_each_stretch_is_taken():
    sharp = sharp_capture()[1][:3]
    frames = [
        frame if n == keep else cv2.blur(frame, (7, 7))
        for frame, keep in zip(sharp, (0, 3, 1), strict=True)
        for n in range(4)
    ]
    chosen = list(sharpest_frames(film(frames), 3))
    assert [np.abs(np.array(frames, int) - frame).mean(axis=(1, 2, 3)).argmin() for frame in chosen] == [
        0,
        7,
        9,
    ]


@pytest.mark.extra("pycolmap")
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["photos", "video"])
def test_images_become_a_scene_with_the_true_cameras(nerfkit, kind):
    cameras, photos = sharp_capture()
    video = film(photos)
    assert (
        "Placed 14 of 14"
        in nerfkit("data", "prepare", video.resolve() if kind == "video" else "frames", "--out", "made").out
    )
    assert json.loads(nerfkit("check", "made", "--json").out)["format"] == "colmap"
    found = load_scene(DataSettings("made", llffhold=0))[0].cameras("train")
    ours, true = (np.array([camera.position for camera in each]) for each in (found, cameras))
    scale, rotation, shift = similarity(ours, true)
    assert np.abs(scale * ours @ rotation.T + shift - true).max() < 0.1
    assert found[0].fov_x == pytest.approx(55, abs=2)
    assert "exists already" in nerfkit("data", "prepare", "frames", "--out", "made", status=2).err


@pytest.mark.extra("pycolmap")
@pytest.mark.slow
def test_a_failure_says_why_and_leaves_nothing(nerfkit):
    Path("notes.mp4").write_text("not a video")
    assert "cannot be read as a video" in nerfkit("data", "prepare", "notes.mp4", status=2).err
    Path("plain").mkdir()
    for index in range(3):
        assert "needs at least 3" in nerfkit("data", "prepare", "plain", status=2).err
        iio.imwrite(f"plain/{index}.png", np.full((64, 64, 3), 40 * index, np.uint8))
    assert "no cameras could be found" in nerfkit("data", "prepare", "plain", status=1).err
    assert list(Path("data").iterdir()) == []


def test_without_pycolmap_it_says_how_to_get_it(nerfkit, monkeypatch):
    monkeypatch.setitem(sys.modules, "pycolmap", None)
    assert "pip install pycolmap" in nerfkit("data", "prepare", ".", status=2).err
