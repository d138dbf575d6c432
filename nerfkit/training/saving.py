"""When a run and its refined poses are saved, and what happens if they cannot be."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nerfkit.cameras.camera import Camera
from nerfkit.data.scene import Frame, Scene
from nerfkit.errors import RunError
from nerfkit.host.files import replacing
from nerfkit.runs.checkpoint import Checkpoint
from nerfkit.runs.folder import RunFolder
from nerfkit.runs.history import add_checkpoint
from nerfkit.training.pictures import due
from nerfkit.training.step import Trainer

log = logging.getLogger(__name__)
VERSION = 1


class Saver:
    def __init__(self, state: Checkpoint, trainer: Trainer, scene: Scene, folder: RunFolder) -> None:
        self._state, self._trainer, self._scene, self._folder = state, trainer, scene, folder
        self._saved_step: int | None = None
        self._tried_s, self._is_owed = state.elapsed_s, False

    def is_due(self, is_sound: bool) -> bool:
        """Call after every step. A save waits for a sound one, so that a diverged model never pushes out a good one."""
        state, run = self._state, self._state.settings.run
        self._is_owed |= (
            due(state.step, run.i_weights) or 0 < run.save_every <= state.elapsed_s - self._tried_s
        )
        return self._is_owed and is_sound

    def save(self, is_last: bool = False) -> None:
        """Save the run. Every rank must call it. A failure is an error only if there will be no other chance."""
        state, trainer, world, fault = self._state, self._trainer, self._trainer.backend.world, None
        if self._saved_step == state.step:
            return
        if not all(parameter.sum().isfinite() for parameter in state.model.parameters()):
            raise RunError(f"at step {state.step} the weights are not finite. Earlier checkpoints are intact")
        self._tried_s, self._is_owed, state.training = state.elapsed_s, False, trainer.state()
        if trainer.poses:
            state.cameras["refined"] = trainer.poses.cameras()
        try:
            if world.is_main:
                add_checkpoint(self._folder, state)
        except RunError as error:
            fault = str(error)
        state.training = {}
        if fault := world.all_gather_json(fault)[0]:
            if is_last:
                raise RunError(fault)
            log.warning("%s. Training goes on, and will try again.", fault)
            return
        self._saved_step = state.step
        try:
            if world.is_main and trainer.poses:
                write_transforms(self._folder.refined_poses, self._scene, state.cameras["refined"])
        except OSError as error:
            log.warning(
                "%s cannot be written (%s). The checkpoint has the poses.",
                self._folder.refined_poses,
                error.strerror,
            )


def write_transforms(path: Path, scene: Scene, training: Sequence[Camera]) -> None:
    """Write a `transforms.json` of every frame that has an image, with these cameras for the training frames."""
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
        **{
            "fl_x": float(camera.fx),
            "fl_y": float(camera.fy),
            "cx": float(camera.cx),
            "cy": float(camera.cy),
        },
        **{"w": camera.width, "h": camera.height, "camera_model": "OPENCV_FISHEYE" if fisheye else "OPENCV"},
        **dict(zip(camera.lens._fields, terms, strict=False)),
    }
