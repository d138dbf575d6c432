"""Writing cameras as a `transforms.json`, which nerfkit, nerfstudio and instant-ngp read."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nerfkit.cameras.camera import Camera
from nerfkit.data.scene import Frame, Scene
from nerfkit.host.files import replacing

VERSION = 1


def write_transforms(path: Path, scene: Scene, training: Sequence[Camera]) -> None:
    """Every frame that has an image, with these cameras for the training frames, in their order and first."""
    document: dict[str, Any] = {"nerfkit_version": VERSION, "frames": []}
    for split, frames in scene.splits.items():
        cameras = training if split == "train" else scene.cameras(split)
        entries = [_entry(frame, camera) for frame, camera in zip(frames, cameras, strict=True) if frame.read]
        document["frames"] += entries
        document[f"{split}_filenames"] = [entry["file_path"] for entry in entries]
    with replacing(path) as partial:
        partial.write_text(json.dumps(document, indent=1), "utf-8")


def _entry(frame: Frame, camera: Camera) -> dict[str, Any]:
    *terms, fisheye = camera.lens
    return {
        "file_path": str(frame.source or frame.name),
        "transform_matrix": [*camera.pose.tolist(), [0.0, 0.0, 0.0, 1.0]],
        **dict(zip(("fl_x", "fl_y", "cx", "cy"), camera.row()[12:16].tolist(), strict=True)),
        **{"w": camera.width, "h": camera.height, "camera_model": "OPENCV_FISHEYE" if fisheye else "OPENCV"},
        **dict(zip(camera.lens._fields, terms, strict=False)),
    }
