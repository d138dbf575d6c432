"""nerfstudio's camera-path JSON. Its poses are camera to world with axes RUB.

Its `fov` is a pinhole's vertical field of view. nerfstudio gives a fisheye path that pinhole's focal length, so
the fisheye sees more than `fov` says.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nerfkit.cameras.box import Box
from nerfkit.cameras.camera import Camera
from nerfkit.cameras.lens import Lens
from nerfkit.cameras.paths import interpolate
from nerfkit.cameras.poses import from_quaternion
from nerfkit.cameras.projection import focal_length
from nerfkit.config.settings import MAX_SIDE
from nerfkit.data.formats.frames import checked_numbers
from nerfkit.data.limits import check_frames, read_json
from nerfkit.errors import InputError

VERSION = 1
_KEYFRAMES = 12


class CameraPath(NamedTuple):
    cameras: list[Camera]
    fps: float | None = None
    crop: Box | None = None
    background: tuple[float, ...] | None = None  # behind the crop: red, green and blue from 0 to 1

    def transformed(self, matrix: np.ndarray) -> "CameraPath":
        """Return the cameras and the crop in other coordinates, as `Camera.transformed` does."""
        crop = self.crop
        if crop:
            scale = float(np.cbrt(np.linalg.det(matrix)))
            turn = matrix[:3, :3] / scale
            crop = Box(turn @ crop.centre, crop.size, turn @ crop.rotation).transformed(scale, matrix[:3, 3])
        return self._replace(cameras=[camera.transformed(matrix) for camera in self.cameras], crop=crop)


def read_camera_path(path: Path) -> CameraPath:
    document = read_json(path)
    entries = document.get("camera_path") if isinstance(document, dict) else None
    if not isinstance(entries, list) or not entries:
        raise InputError(f"{path}: not a camera path, which has a list of cameras under `camera_path`")
    check_frames(len(entries), path)
    if _number(document, "nerfkit_version", path, default=VERSION) > VERSION:
        raise InputError(f"{path}: camera path format {document['nerfkit_version']} needs a newer nerfkit")
    if (kind := str(document.get("camera_type", "perspective")).lower()) not in ("perspective", "fisheye"):
        raise InputError(f"{path}: camera_type is {kind!r}, and only perspective and fisheye can be rendered")
    width = math.ceil(_number(document, "render_width", path, MAX_SIDE))
    height = math.ceil(_number(document, "render_height", path, MAX_SIDE))
    lens = Lens(fisheye=float(kind == "fisheye"))
    cameras = []
    for index, entry in enumerate(entries):
        pose, focal = _pose_and_focal(entry, "camera_to_world", f"{path}, camera {index}", height)
        cameras.append(Camera(pose, focal, focal, width / 2, height / 2, width, height, lens))
    crop, background = _crop(document["crop"], f"{path}: crop") if document.get("crop") else (None, None)
    if document.get("seconds"):  # nerfstudio itself uses this, and not `fps`
        return CameraPath(cameras, len(cameras) / _number(document, "seconds", path), crop, background)
    fps = _number(document, "fps", path, 1000) if document.get("fps") else None
    return CameraPath(cameras, fps, crop, background)


def read_keyframes(path: Path) -> tuple[list[Camera], float]:
    """Return a path's keyframes, or else some of its cameras, and its duration in seconds."""
    cameras, fps, *_ = read_camera_path(path)
    entries = read_json(path).get("keyframes")
    keys = []
    # nerfstudio's older viewer stores keyframes as text, in other axes. Those are skipped.
    for index, entry in enumerate(entries if isinstance(entries, list) else ()):
        if isinstance(entry, dict) and isinstance(entry.get("matrix"), list):
            pose, focal = _pose_and_focal(entry, "matrix", f"{path}, keyframe {index}", cameras[0].height)
            keys.append(replace(cameras[0], pose=pose, fx=focal, fy=focal))
    some = np.unique(np.linspace(0, len(cameras) - 1, _KEYFRAMES).round().astype(int))
    return keys or [cameras[index] for index in some], len(cameras) / (fps or 30)


def _crop(entry: Any, where: str) -> tuple[Box, tuple[float, ...] | None]:
    """Read nerfstudio's crop: a centre, the lengths of the sides, and perhaps roll, pitch and yaw in radians."""
    if not isinstance(entry, dict):
        raise InputError(f"{where} must be an object with crop_center and crop_scale")
    given = {"crop_rot": [0, 0, 0]} | entry
    keys = "crop_center", "crop_scale", "crop_rot"
    centre, size, angles = (checked_numbers(given.get(key), [(3,)], f"{where}: {key}") for key in keys)
    if size.min() <= 0:
        raise InputError(f"{where}: each number of crop_scale must be above 0")
    roll, pitch, yaw = from_quaternion(np.column_stack([np.cos(angles / 2), np.diag(np.sin(angles / 2))]))
    if (colour := entry.get("crop_bg_color")) is not None:
        levels = [colour.get(key) for key in "rgb"] if isinstance(colour, dict) else colour
        colour = tuple(checked_numbers(levels, [(3,)], f"{where}: crop_bg_color") / 255)
    return Box(centre, size, yaw @ pitch @ roll), colour


def camera_path_text(keys: Sequence[Camera], seconds: float, fps: int) -> str:
    """Return the JSON of a smooth path through keyframes, which are pinhole cameras."""

    def entry(camera: Camera, name: str) -> dict[str, Any]:
        matrix = [*camera.pose.ravel().tolist(), 0, 0, 0, 1]
        return {name: matrix, "fov": camera.pinhole().fov_y, "aspect": camera.width / camera.height}

    document = {
        "nerfkit_version": VERSION,
        "camera_type": "perspective",
        "render_width": keys[0].width,
        "render_height": keys[0].height,
        "fps": fps,
        "seconds": (frames := max(1, round(seconds * fps))) / fps,
        "keyframes": [entry(key, "matrix") for key in keys],
        "camera_path": [entry(camera, "camera_to_world") for camera in interpolate(keys, frames)],
    }
    return json.dumps(document) + "\n"


def _number(entry: Any, key: str, where: object, limit: float = 1e9, default: float | None = None) -> float:
    value = entry.get(key, default)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= limit:
        raise InputError(f"{where}: `{key}` must be a number above 0 and at most {limit:g}")
    return value


def _pose_and_focal(entry: Any, key: str, where: str, height: int) -> tuple[np.ndarray, float]:
    try:
        pose = np.array(entry[key], float).reshape(-1, 4)
    except (LookupError, TypeError, ValueError, OverflowError):
        pose = np.zeros((0, 4))
    if len(pose) not in (3, 4) or not (np.abs(pose) < 1e30).all():
        raise InputError(f"{where}: `{key}` must be 16 finite numbers, row by row")
    # Blender's exporter leaves the scale of its objects in the matrix.
    rotation = pose[:3, :3] / max(float(np.linalg.norm(pose[:3, 2])), 1e-30)
    if not np.allclose(rotation.T @ rotation, np.eye(3), atol=0.02) or pose[3:, :3].any():
        raise InputError(f"{where}: `{key}` is not a rotation and a translation. Is it column by column?")
    return np.column_stack([rotation, pose[:3, 3]]), focal_length(_number(entry, "fov", where, 179.9), height)
