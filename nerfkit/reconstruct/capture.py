"""The input of `reconstruct`, which is identified by a digest of its content, so that it may be moved."""

import hashlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nerfkit.config.files import BUILTIN_PREFIX
from nerfkit.config.settings import DataSettings
from nerfkit.data.formats import formats_in, read_scene, why_no_scene
from nerfkit.data.prepare import digest_of, files_of
from nerfkit.data.scene import SPLITS, Frame, Scene
from nerfkit.errors import InputError


class Capture(NamedTuple):
    source: str  # an absolute path or a built-in scene
    is_scene: bool  # or else it is a video or photos, without cameras
    files: list[Path]  # the video or the photos
    identity: str  # a digest of the content, or the name of a built-in scene


def read_capture(source: str) -> Capture:
    if source.startswith(BUILTIN_PREFIX):
        return Capture(source, is_scene=True, files=[], identity=source)
    path = Path(source)
    if formats_in(path):
        scene = read_scene(DataSettings(source))
        photos = photos_of(scene)
        return Capture(source, is_scene=True, files=photos, identity=_scene_digest(scene, photos))
    if not path.exists():
        raise InputError(f"{path}: no such video or folder")
    files = files_of(path)
    if not files or path.suffix.lower() == ".json":
        raise InputError(why_no_scene(path))
    return Capture(source, is_scene=False, files=files, identity=digest_of(files))


def photos_of(scene: Scene) -> list[Path]:
    return [frame.source for frame in _frames(scene) if frame.source]


def _frames(scene: Scene) -> list[Frame]:
    return [frame for split in SPLITS for frame in scene.splits[split]]


def _scene_digest(scene: Scene, photos: list[Path]) -> str:
    """Return a digest of the photos, the cameras, the splits, and any masks and alpha that have files of their own."""
    digest = hashlib.sha256(digest_of(photos).encode())
    digest.update(str([len(scene.splits[split]) for split in SPLITS]).encode())
    # Rounding to float32 hides the last bits, which differ between machines. Measuring from the first camera keeps
    # it from hiding real changes in a scene that is far from its origin.
    origin = scene.splits["train"][0].camera.position
    for frame in _frames(scene):
        digest.update(frame.camera.moved(-origin).row().astype("<f4").tobytes())
        if frame.usable:
            digest.update(np.packbits(frame.usable()).tobytes())
        if frame.read and not frame.is_as_stored:
            digest.update(frame.read(frame.camera.width, frame.camera.height)[..., 3].tobytes())
    return f"sha256:{digest.hexdigest()}"
