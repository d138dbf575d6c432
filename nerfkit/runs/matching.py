"""Whether a checkpoint belongs with these settings and this scene."""

import dataclasses

import numpy as np

from nerfkit.config.settings import Settings
from nerfkit.data.scene import Scene
from nerfkit.runs.checkpoint import Checkpoint


def model_difference(checkpoint: Checkpoint, settings: Settings) -> str | None:
    """The settings under which the checkpoint's weights would not fit or would mean something else."""
    before, now = checkpoint.settings.values(), settings.values()
    is_classic = before["model"] == now["model"] == "nerf"
    shape = dataclasses.asdict(settings.model) if is_classic else ("model", "hash_bits")
    keys = [key for key in (*shape, "white_bkgd") if before[key] != now[key]]
    if is_classic and bool(before["N_importance"]) != bool(now["N_importance"]):
        keys.append("N_importance")
    return ", ".join(f"{key} = {before[key]}, not {now[key]}" for key in keys) or None


def camera_difference(checkpoint: Checkpoint, scene: Scene) -> str | None:
    """How the scene's training cameras differ from the checkpoint's. The image size is free to."""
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
