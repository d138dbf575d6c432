"""Whether a checkpoint belongs with these settings and this scene."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
from torch import Tensor

from nerfkit.config.settings import Settings
from nerfkit.data.pixels import PixelStore
from nerfkit.data.scene import Frame, Scene
from nerfkit.host.progress import progress_bar
from nerfkit.host.threads import parallel_map
from nerfkit.models.registry import short_name, spec_of
from nerfkit.runs.checkpoint import Checkpoint

_SAME_PICTURE = 12  # levels of 255, in the mean of a sixteenth of the image


def model_difference(checkpoint: Checkpoint, settings: Settings) -> str | None:
    """Name the settings under which the checkpoint's weights would not fit or would mean something else."""
    before, now = checkpoint.settings.values(), settings.values()
    own, is_same = spec_of(now["model"]), short_name(before["model"]) == short_name(now["model"])
    keys = [key for key in (*own.shape * is_same, "white_bkgd") if before[key] != now[key]]
    keys += [key for key in own.switches if bool(before[key]) != bool(now[key])] if is_same else ["model"]
    return ", ".join(f"{key} = {before[key]}, not {now[key]}" for key in keys) or None


def camera_difference(checkpoint: Checkpoint, scene: Scene) -> str | None:
    """Say how the scene's training cameras differ from the checkpoint's, other than in their image size."""
    before, now = checkpoint.cameras["train"], scene.cameras("train")
    data = checkpoint.settings.data
    if len(before) != len(now):
        return f"{len(before)} training views from {data.datadir}, not {len(now)}"
    if not all(np.allclose(old.pose, new.pose, atol=1e-5) for old, new in zip(before, now, strict=True)):
        return (
            f"other camera poses: those of {data.datadir} with camera_axes = {data.camera_axes} "
            f"and do_pose_normalization = {data.do_pose_normalization}"
        )
    for old, new in zip(before, now, strict=True):
        # Through a lens whose distortion folds back within the frame, many focal lengths have the same fov_x.
        if abs(old.pinhole().fov_x - new.pinhole().fov_x) > 1e-3:
            return f"fov_x = {old.fov_x:.6g}, not {new.fov_x:.6g}"
    return None


def thumbnails_of(frames: Sequence[Frame], white: bool, store: PixelStore | None = None) -> Tensor:
    """Return [frames, 4, 4, 3] uint8, from `store` or else from the files, and 0 for a frame that has no file.

    A digest would change with the image size, or with the JPEG decoder.
    """

    def shrunk(index: int) -> np.ndarray:
        if not (store or frames[index].source):
            return np.zeros((4, 4, 3), np.uint8)
        image = store.image(index) if store else frames[index].pixels(white)
        if not store and frames[index].usable:
            frames[index].usable_pixels()  # which raises if the mask is damaged
        return cv2.resize(image, (4, 4), interpolation=cv2.INTER_AREA)[..., :3]

    images = progress_bar(parallel_map(shrunk, range(len(frames))), "Reading", len(frames))
    return torch.from_numpy(np.array(list(images), np.uint8).reshape(-1, 4, 4, 3))


def picture_difference(checkpoint: Checkpoint, scene: Scene, split: str, thumbnails: Tensor) -> str | None:
    """Say how a split's images differ from those that the checkpoint had for the same cameras."""
    views = zip(
        scene.splits[split],
        thumbnails.int(),
        checkpoint.cameras[split],
        checkpoint.thumbnails.get(split, ()),
        strict=False,
    )
    others = [
        frame
        for frame, now, camera, before in views
        if frame.source
        and (split == "train" or (before.any() and np.allclose(camera.pose, frame.camera.pose, atol=1e-5)))
        and (now - before).abs().max() > _SAME_PICTURE
    ]
    if not others:
        return None
    return f"other images: {others[0].source} has changed" + f", and {len(others) - 1} more" * (
        len(others) > 1
    )
