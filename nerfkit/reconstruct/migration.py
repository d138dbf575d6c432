"""Bringing an older folder up to date.

The record of version 1 knew the input only by its path and its size, so the input is compared with what was made from
it instead. Its `scene/` held the photos' metadata and the paths of a scene's images, and is cleaned of both.
"""

import logging
import shutil
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from nerfkit.config.files import BUILTIN_PREFIX
from nerfkit.config.settings import DataSettings
from nerfkit.data.images import list_images, read_rgba
from nerfkit.data.load import examine_scene
from nerfkit.data.prepare import PrepareOptions, write_images
from nerfkit.errors import InputError
from nerfkit.files import free_name
from nerfkit.outputs.evaluate import require_own_images, scene_of
from nerfkit.reconstruct.capture import Capture, photos_of
from nerfkit.runs.folder import RunFolder
from nerfkit.runs.history import open_run

log = logging.getLogger(__name__)

_MAX_LEVELS = 2  # by which another JPEG encoder could change the mean of an 8 x 8 block


def from_version_1(folder: Path, record: dict[str, Any], capture: Capture) -> dict[str, Any] | None:
    """Return the record as version 2, or None if the folder was not made from `capture`."""
    if not _is_same_input(folder, record, capture):
        return None
    if (folder / "scene" / "sparse").exists():
        if not _renew_images(folder, capture, PrepareOptions(record.get("frames"))):
            return None
    elif capture.files:  # it points at the scene's images, and is written again with copies of them
        (folder / "scene" / "transforms.json").unlink(missing_ok=True)
    shutil.rmtree(folder / ".partial-scene", ignore_errors=True)
    log.info("An earlier nerfkit wrote %s. Its paths and the photos' private metadata are removed.", folder)
    dropped = ["input_bytes", "images"]
    if capture.files:  # the page has the input's name as its title, and so is made again
        dropped.append("index.html")
    kept = {key: value for key, value in record.items() if key not in dropped}
    return kept | {"version": 2, "input": capture.identity}


def set_old_video_aside(folder: Path, record: dict[str, Any]) -> None:
    """Make way for a video of splats. Only the record of a hash model's video, which was shrunk, has its size."""
    if record.pop("video_size", None) and (video := folder / "video.mp4").exists():
        log.info("The earlier video is now %s.", video.rename(free_name(folder / "earlier_video.mp4")))
    for frames in folder.glob(".frames-*"):  # of one that was not finished
        shutil.rmtree(frames)


def _is_same_input(folder: Path, record: dict[str, Any], capture: Capture) -> bool:
    """Compare what can be compared without the folder's own images: a name, a size, or what the run was trained on."""
    if capture.source.startswith(BUILTIN_PREFIX) or str(record.get("input")).startswith(BUILTIN_PREFIX):
        return record.get("input") == capture.source
    size = None if capture.is_scene else sum(file.stat().st_size for file in capture.files)
    if record.get("input_bytes") != size:
        return False
    if (folder / "scene" / "sparse").exists() or not RunFolder(folder / "run").checkpoints():
        return True
    checkpoint = open_run(folder / "run")
    try:
        scene = scene_of(checkpoint, capture.source)
        require_own_images(checkpoint, scene, scene.held_out()[0])
    except InputError:
        return False
    return True


def _renew_images(folder: Path, capture: Capture, options: PrepareOptions) -> bool:
    """Copy the photos again, without metadata. If they match those in `scene/images`, replace those and return True."""
    scratch = folder / ".partial-images"
    is_video = Path(capture.source).is_file()
    files = capture.files
    if capture.is_scene:  # whose poses were folded
        files = photos_of(examine_scene(DataSettings(capture.source)).scene)
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        new = write_images(files, is_video, scratch, options)
        old = [folder / "scene" / "images" / path.name for path in new]
        if set(old) != set(list_images(folder / "scene" / "images")) or not all(map(_is_alike, old, new)):
            return False
        for source, target in zip(new, old, strict=True):
            source.replace(target)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return True


def _is_alike(first: Path, second: Path) -> bool:
    old, new = read_rgba(first), read_rgba(second)
    if old.shape != new.shape:
        return False
    difference = cv2.blur(old.astype(np.float32) - new, (8, 8))
    return bool(np.abs(difference).max() <= _MAX_LEVELS)
