"""Scoring a finished or running run on a split of its scene."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from nerfkit.config.settings import ComputeSettings
from nerfkit.data.load import load_scene
from nerfkit.data.scene import Scene
from nerfkit.errors import InputError
from nerfkit.host.process_group import ProcessGroup
from nerfkit.outputs.views import Rendered, render_frames
from nerfkit.runs.checkpoint import Checkpoint
from nerfkit.runs.history import open_run, renderer_of
from nerfkit.runs.matching import camera_difference


class EvalOptions(NamedTuple):
    run: Path
    split: str | None = None
    out: Path | None = None
    datadir: str | None = None  # if the scene has moved
    sheets: bool = False
    model: str | None = None  # FILE.py:CLASS, if the run has a model of the user's


def scene_of(checkpoint: Checkpoint, datadir: str | None = None) -> Scene:
    """Load the checkpoint's scene, with the cameras that it was trained with."""
    data = checkpoint.settings.data
    try:
        scene, data = load_scene(replace(data, datadir=datadir or data.datadir, calibrate="off"))
    except InputError as error:
        raise InputError(f"{error}\nIf the run's scene has moved, pass --datadir.") from None
    if difference := camera_difference(checkpoint, scene):
        raise InputError(f"{data.datadir}: not the scene of this run, which was trained with {difference}")
    scene = scene.with_cameras(lambda camera: camera.shifted(checkpoint.pixel_shift))
    pairs = zip(scene.splits["train"], checkpoint.cameras.get("refined", ()), strict=False)
    refined = [replace(frame, camera=camera) for frame, camera in pairs]
    return replace(scene, splits={**scene.splits, "train": refined or scene.splits["train"]})


def evaluate(
    request: EvalOptions, compute: ComputeSettings, world: ProcessGroup | None = None
) -> tuple[Rendered, dict[str, str | int]]:
    """Render every view of the split at the training size. Return the scores, and the split, step and folder."""
    run, checkpoint = request.run, open_run(request.run, request.model)
    scene = scene_of(checkpoint, request.datadir)
    split = request.split or scene.held_out()[0]
    if not scene.splits[split]:
        others = [name for name, frames in scene.splits.items() if frames]
        raise InputError(f"{run}: its scene has no {split} split, only {' and '.join(others)}")
    out = request.out or (run if run.is_dir() else run.parent) / f"eval_{split}_{checkpoint.step:06d}"
    if out.exists() and not out.is_dir():
        raise InputError(f"{out}: --out must be a folder, and this is a file")
    # Renders take the names of the source images.
    sheets = out / "sheets" if request.sheets else None
    every_frame = (frame for frames in scene.splits.values() for frame in frames)
    sources = {frame.source.parent.resolve() for frame in every_frame if frame.source}
    if {folder.resolve() for folder in (out, sheets) if folder} & sources:
        raise InputError(f"{out}: this holds the scene's own images. Choose another --out")
    rendered = render_frames(renderer_of(checkpoint, compute, world), scene.splits[split], out, sheets)
    return rendered, {"split": split, "step": checkpoint.step, "out": str(out)}
