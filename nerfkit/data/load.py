"""From the data settings to a Scene: find the format, read it, and settle the cameras."""

import logging
import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.poses import from_axes
from nerfkit.config.resolve import BUILTIN_PREFIX
from nerfkit.config.settings import DataSettings
from nerfkit.data.axes import detect_axes
from nerfkit.data.blender import read_blender
from nerfkit.data.builtin import builtin_scene
from nerfkit.data.scene import SPLITS, Scene
from nerfkit.errors import InputError

log = logging.getLogger(__name__)

_LONGEST_SIDE = 1600  # larger images are shrunk unless a size is asked for
_OTHER_FORMATS = {
    "transforms.json": "an instant-ngp or nerfstudio capture",
    "sparse": "a COLMAP model",
    "poses_bounds.npy": "an LLFF capture",
}


def load_scene(data: DataSettings) -> tuple[Scene, DataSettings]:
    """The scene at its training size, and `data` with what was detected filled in."""
    if data.dataset_type not in (None, "blender"):
        planned = data.dataset_type in ("llff", "deepvoxels")
        raise InputError(
            f"dataset_type {data.dataset_type} is not supported{' yet' if planned else ''}. "
            "nerfkit reads Blender-format scenes: dataset_type = blender"
        )
    if data.datadir.startswith(BUILTIN_PREFIX):
        scene = builtin_scene(data.datadir.removeprefix(BUILTIN_PREFIX))
        if data.fov_x or data.do_intrinsic or data.camera_axes.upper() not in ("AUTO", scene.axes):
            log.info(
                "A built-in scene's cameras are exact, so fov_x, camera_axes and do_intrinsic are ignored."
            )
    else:
        scene = _with_axes(read_blender(_scene_folder(data.datadir), data.do_intrinsic, data.fov_x), data)
    if data.do_pose_normalization:
        scene = _normalised(scene, data.target_radius)
    factor = _shrink_factor(scene, data)
    scene = scene.with_cameras(lambda camera: camera.shrunk(factor))
    return scene, replace(data, dataset_type="blender", camera_axes=scene.axes, blender_factor=factor)


def describe(scene: Scene) -> str:
    counts = []
    for split in SPLITS:
        frames = scene.splits[split]
        poses_only = frames and not any(frame.read for frame in frames)
        counts.append(f"{len(frames)} {split}{' (poses only)' if poses_only else ''}")
    first = scene.splits["train"][0].camera
    return f"{scene.format}, {', '.join(counts)}, {first.width}x{first.height}, fov {first.fov_x:.1f} degrees"


def _scene_folder(datadir: str) -> Path:
    folder = Path(datadir)
    if not folder.is_dir():
        hint = " To download it, run `nerfkit data get easyship`." if folder.name == "Easyship" else ""
        raise InputError(f"{folder}: {'not a folder' if folder.exists() else 'no such folder'}.{hint}")
    if (folder / "transforms_train.json").exists():
        return folder
    problem = f"{folder}: there is no transforms_train.json."
    for name, kind in _OTHER_FORMATS.items():
        if (folder / name).exists():
            raise InputError(f"{problem} This looks like {kind}, which nerfkit does not read yet.")
    inner = sorted(folder.glob("*/transforms_train.json"))
    raise InputError(problem + (f" Did you mean {inner[0].parent}?" if inner else ""))


def _with_axes(scene: Scene, data: DataSettings) -> Scene:
    if data.camera_axes != "auto":
        axes = data.camera_axes.upper()
    else:
        if data.do_intrinsic:
            axes, reason = "RDF", "as do_intrinsic implies"
        elif data.calibrate == "off":
            axes, reason = "RUB", "the format's usual axes, since calibrate is off"
        else:
            axes, reason = detect_axes(scene.splits["train"])
        log.info("Camera axes: %s (%s). --camera_axes overrides this.", axes, reason)
    converted = scene.with_cameras(lambda camera: replace(camera, pose=from_axes(camera.pose, axes)))
    return replace(converted, axes=axes)


def _normalised(scene: Scene, radius: float) -> Scene:
    positions = np.array([camera.position for split in SPLITS for camera in scene.cameras(split)])
    centre = positions.mean(axis=0)
    farthest = np.linalg.norm(positions - centre, axis=1).max()
    if farthest < 1e-12:
        raise InputError("do_pose_normalization needs cameras in more than one place")

    def moved(camera: Camera) -> Camera:
        position = (camera.position - centre) * radius / farthest
        return replace(camera, pose=np.column_stack([camera.pose[:, :3], position]))

    return scene.with_cameras(moved)


def _shrink_factor(scene: Scene, data: DataSettings) -> int:
    # jrender saves `blender_factor = 1` beside `half_res = True`, and means half.
    if data.half_res and data.blender_factor in (None, 1):
        return 2
    if data.blender_factor is not None:
        return data.blender_factor
    longest = max(max(camera.width, camera.height) for camera in scene.cameras("train"))
    factor = math.ceil(longest / _LONGEST_SIDE)
    if factor > 1:
        log.info("Shrinking the %d-pixel images by %d. --blender_factor 1 keeps their size.", longest, factor)
    return factor
