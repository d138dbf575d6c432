"""Scoring a finished or running run on a split of its scene."""

import logging
from dataclasses import replace
from pathlib import Path

from nerfkit.config.settings import ComputeSettings
from nerfkit.data.load import load_scene
from nerfkit.errors import InputError
from nerfkit.outputs.views import Rendered, render_frames
from nerfkit.render.images import Renderer
from nerfkit.runs.checkpoint import load_checkpoint
from nerfkit.runs.folder import find_checkpoint
from nerfkit.runs.matching import camera_difference

log = logging.getLogger(__name__)


def evaluate(
    run: Path, split: str | None, out: Path | None, compute: ComputeSettings, datadir: str | None
) -> tuple[Rendered, dict[str, str | int]]:
    """Render every view of `split` at the training size. Also returns the split, step and folder used."""
    path = find_checkpoint(run)
    checkpoint = load_checkpoint(path)
    data = checkpoint.settings.data
    try:
        scene, data = load_scene(replace(data, datadir=datadir or data.datadir, calibrate="off"))
    except InputError as error:
        raise InputError(f"{error}\nIf the run's scene has moved, pass --datadir.") from None
    if difference := camera_difference(checkpoint, scene):
        raise InputError(f"{data.datadir}: not the scene of {path}, which was trained with {difference}")
    scene = scene.with_cameras(lambda camera: camera.shifted(checkpoint.pixel_shift))

    split = split or scene.held_out()[0]
    if not scene.splits[split]:
        others = [name for name, frames in scene.splits.items() if frames]
        raise InputError(f"{data.datadir}: there is no {split} split, only {' and '.join(others)}")
    out = out or (run if run.is_dir() else run.parent) / f"eval_{split}_{checkpoint.step:06d}"
    if out.exists() and not out.is_dir():
        raise InputError(f"{out}: --out must be a folder, and this is a file")
    # Renders take the names of the source images.
    sources = {
        frame.source.parent.resolve() for frames in scene.splits.values() for frame in frames if frame.source
    }
    if out.resolve() in sources:
        raise InputError(f"{out}: this holds the scene's own images. Choose another --out")

    frames = list(scene.splits[split])
    if split == "train" and "refined" in checkpoint.cameras:
        frames = [
            replace(frame, camera=camera)
            for frame, camera in zip(frames, checkpoint.cameras["refined"], strict=True)
        ]
    backend = checkpoint.model.prepare(compute)
    log.info(
        "Rendering %d %s views at step %d on %s.",
        len(scene.splits[split]),
        split,
        checkpoint.step,
        backend.description,
    )
    rendered = render_frames(Renderer(checkpoint.model, backend), frames, out)
    return rendered, {"split": split, "step": checkpoint.step, "out": str(out)}
