"""Whether a checkpoint belongs with these settings and this scene."""

import cv2
import numpy as np
import torch
from torch import Tensor

from nerfkit.config.settings import Settings
from nerfkit.data.pixels import PixelStore
from nerfkit.data.scene import Scene
from nerfkit.host.threads import parallel_map
from nerfkit.models.registry import entry, short_name
from nerfkit.runs.checkpoint import Checkpoint

_SAME_PICTURE = 12  # levels of 255, in the mean of a sixteenth of the image


def model_difference(checkpoint: Checkpoint, settings: Settings) -> str | None:
    """Name the settings under which the checkpoint's weights would not fit or would mean something else."""
    before, now = checkpoint.settings.values(), settings.values()
    own, is_same = entry(now["model"]), short_name(before["model"]) == short_name(now["model"])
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
        if abs(old.fov_x - new.fov_x) > 1e-3:
            return f"fov_x = {old.fov_x:.6g}, not {new.fov_x:.6g}"
    return None


def thumbnails_of(store: PixelStore) -> Tensor:
    """Return [images, 4, 4, 3] uint8. A digest would change with the image size, or with the JPEG decoder."""

    def shrunk(index: int) -> np.ndarray:
        return cv2.resize(store.image(index), (4, 4), interpolation=cv2.INTER_AREA)[..., :3]

    return torch.from_numpy(np.array(list(parallel_map(shrunk, range(len(store.cameras))))))


def picture_difference(checkpoint: Checkpoint, scene: Scene, store: PixelStore) -> str | None:
    """Say how the training images differ from the checkpoint's, whose cameras are the same."""
    if checkpoint.thumbnails is None:
        return None
    changes = (checkpoint.thumbnails.int() - thumbnails_of(store).int()).abs().flatten(1).amax(dim=1)
    if not (others := (changes > _SAME_PICTURE).nonzero()[:, 0].tolist()):
        return None
    frame = scene.splits["train"][others[0]]
    return f"other images: {frame.source or frame.name} has changed" + f", and {len(others) - 1} more" * (
        len(others) > 1
    )
