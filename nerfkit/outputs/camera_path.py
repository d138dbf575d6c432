"""nerfstudio's camera-path JSON. Its poses are camera to world with axes RUB, and its field of view is vertical."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nerfkit.cameras.camera import Camera, focal_length
from nerfkit.cameras.lens import Lens
from nerfkit.cameras.paths import through
from nerfkit.data.limits import read_json
from nerfkit.errors import InputError

VERSION = 1
_MOST_SIDE = 16_384


def read_camera_path(path: Path) -> tuple[list[Camera], float | None]:
    """Return the file's cameras, and its frames a second if it gives them."""
    document = read_json(path)
    entries = document.get("camera_path") if isinstance(document, dict) else None
    if not isinstance(entries, list) or not entries:
        raise InputError(f"{path}: not a camera path, which has a list of cameras under `camera_path`")
    if _number(document, "nerfkit_version", path, default=VERSION) > VERSION:
        raise InputError(f"{path}: camera path format {document['nerfkit_version']} needs a newer nerfkit")
    if (kind := str(document.get("camera_type", "perspective")).lower()) not in ("perspective", "fisheye"):
        raise InputError(f"{path}: camera_type is {kind!r}, and only perspective and fisheye can be rendered")
    if document.get("crop"):
        advice = "Remove it to render everything"
        raise InputError(f"{path}: it has a `crop`, which nerfkit cannot apply. {advice}")
    width = math.ceil(_number(document, "render_width", path, _MOST_SIDE))
    height = math.ceil(_number(document, "render_height", path, _MOST_SIDE))
    cameras, lens = [], Lens(fisheye=float(kind == "fisheye"))
    for index, entry in enumerate(entries):
        where = f"{path}, camera {index}"
        pose, focal = _pose(entry, where), focal_length(_number(entry, "fov", where, 179.9), height)
        cameras.append(Camera(pose, focal, focal, width / 2, height / 2, width, height, lens))
    if document.get("seconds"):  # which is what nerfstudio itself goes by
        return cameras, len(cameras) / _number(document, "seconds", path)
    return cameras, _number(document, "fps", path, 1000) if document.get("fps") else None


def camera_path_text(keys: Sequence[Camera], seconds: float, fps: int) -> str:
    """Return the JSON of a smooth path through keyframes, which are pinhole cameras."""

    def entry(camera: Camera, name: str) -> dict[str, Any]:
        fov = math.degrees(2 * math.atan(camera.height / 2 / camera.fy))
        matrix = [*camera.pose.ravel().tolist(), 0, 0, 0, 1]
        return {name: matrix, "fov": fov, "aspect": camera.width / camera.height}

    document = {
        "nerfkit_version": VERSION,
        "camera_type": "perspective",
        "render_width": keys[0].width,
        "render_height": keys[0].height,
        "fps": fps,
        "seconds": (frames := max(1, round(seconds * fps))) / fps,
        "keyframes": [entry(key, "matrix") for key in keys],
        "camera_path": [entry(camera, "camera_to_world") for camera in through(keys, frames)],
    }
    return json.dumps(document) + "\n"


def _number(entry: Any, key: str, where: object, most: float = 1e9, default: float | None = None) -> float:
    value = entry.get(key, default)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= most:
        raise InputError(f"{where}: `{key}` must be a number above 0 and at most {most:g}")
    return value


def _pose(entry: Any, where: str) -> np.ndarray:
    try:
        pose = np.array(entry["camera_to_world"], float).reshape(-1, 4)
    except (LookupError, TypeError, ValueError, OverflowError):
        pose = np.zeros((0, 4))
    if len(pose) not in (3, 4) or not (np.abs(pose) < 1e30).all():
        raise InputError(f"{where}: `camera_to_world` must be 16 finite numbers, row by row")
    # Blender's exporter leaves the scale of its objects in the matrix.
    rotation = pose[:3, :3] / max(float(np.linalg.norm(pose[:3, 2])), 1e-30)
    if not np.allclose(rotation.T @ rotation, np.eye(3), atol=0.02) or pose[3:, :3].any():
        hint = "Is it stored column by column?"
        raise InputError(f"{where}: `camera_to_world` is not a rotation and a translation. {hint}")
    return np.column_stack([rotation, pose[:3, 3]])
