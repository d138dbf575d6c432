"""Opening any program's `.ply` or `.spz` as if it were a splat run's checkpoint."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nerfkit.cameras.camera import Camera
from nerfkit.errors import InputError
from nerfkit.models.base import GaussianModel
from nerfkit.models.registry import SPLAT_MODEL, new_model, new_settings
from nerfkit.outputs.splat_files.ply import read_ply
from nerfkit.outputs.splat_files.splats import MAX_DEGREE, Splats
from nerfkit.outputs.splat_files.spz import GZIP_HEADER, read_spz
from nerfkit.outputs.splat_files.viewpoints import cameras_round, ground_normal
from nerfkit.runs.checkpoint import Checkpoint
from nerfkit.runs.folder import SPLAT_SUFFIXES
from nerfkit.runs.history import open_run

log = logging.getLogger(__name__)

_MAX_VALUE, _MAX_LOG_SCALE = 1e12, 20.0  # beyond which float32 would overflow in the rasteriser
_MAX_BROKEN = 0.01  # the share of the Gaussians that may be left out. Trainers do write a few such.
_NEAR, _FAR = 0.2, 1000.0  # times the cameras' distance


def is_splat_file(path: Path) -> bool:
    return path.suffix.lower() in SPLAT_SUFFIXES and path.is_file()


def open_run_or_file(path: Path, model: Any, up: str | None, for_training: bool = False) -> Checkpoint:
    """Open a run as `open_run` does, or a file of splats, whose axis `up` may be given as "z" or "-y"."""
    if not is_splat_file(path):
        if up and path.exists():
            raise InputError(f"{path}: --up is for a .ply or a .spz. A run's cameras say which way is up")
        return open_run(path, model, for_training)
    if model:
        raise InputError(f"{path}: a file of splats takes no --model")
    return open_splat_file(path, up)


def open_splat_file(path: Path, up: str | None) -> Checkpoint:
    """Return the file's Gaussians in its own coordinates, with a circle of made-up cameras for its training views."""
    try:
        splats, comments = _read(path)
        splats = _drawable(splats)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    origin = np.zeros(3)
    if splats.means.dtype == np.float64:
        origin = np.median(splats.means, axis=0)
        splats = replace(splats, means=(splats.means - origin).astype(np.float32))
    direction, reason = (_axis(up), "as given") if up else _find_up(path, splats, comments)
    axis = int(np.abs(direction).argmax())
    name = "+-"[int(direction[axis] < 0)] + "XYZ"[axis]
    words = "%s has %s Gaussians and no cameras. %s is up, %s%s."
    log.info(words, path, f"{len(splats):,}", name, reason, "" if up else "; --up changes that")
    cameras, distance = cameras_round(splats, direction)
    return _checkpoint(path, splats, cameras, distance, origin)


def _read(path: Path) -> tuple[Splats, list[str]]:
    with path.open("rb") as file:
        if path.suffix.lower() == ".ply":
            return read_ply(file)
        is_own = file.read(len(GZIP_HEADER)) == GZIP_HEADER
        return read_spz(file), ["nerfkit"] if is_own else []


def _drawable(splats: Splats) -> Splats:
    """Leave out what cannot be drawn. An infinite logit or a size of 0 has a meaning, and is only limited."""
    if splats.degree > MAX_DEGREE:
        log.info("The harmonics above degree %d are left out.", MAX_DEGREE)
    splats = replace(
        splats.up_to_degree(MAX_DEGREE),
        opacity_logits=splats.opacity_logits.clip(-20, 20),
        log_scales=splats.log_scales.clip(min=-30),
    )
    is_sound = np.abs(splats.quaternions).max(axis=1) > 1e-12
    is_sound &= splats.log_scales.max(axis=1) < _MAX_LOG_SCALE
    for array in splats.arrays().values():
        is_sound &= (np.abs(array) < _MAX_VALUE).reshape(len(splats), -1).all(axis=1)
    if not (broken := len(splats) - int(is_sound.sum())):
        return splats
    words = f"{broken:,} of its {len(splats):,} Gaussians have numbers that are not finite, or far too large"
    if broken > _MAX_BROKEN * len(splats):
        raise InputError(f"it is damaged: {words}")
    log.warning("The file is drawn in part: %s.", words)
    return splats.take(is_sound)


def _find_up(path: Path, splats: Splats, comments: Sequence[str]) -> tuple[np.ndarray, str]:
    """Return the up direction, and the reason in words."""
    usual = _axis("-y")
    if "nerfkit" in comments:
        return usual, "as nerfkit writes it by default"
    # nerfstudio's comment names its true up. Brush's says "y" of the usual -Y.
    if any(re.fullmatch("vertical axis: z", comment.lower()) for comment in comments):
        return _axis("z"), "as its header says"
    ground = ground_normal(splats, usual)
    # SPZ specifies +Y, but many programs keep the PLY's axes in it, so its ground may be on either side.
    is_spz = path.suffix.lower() == ".spz"
    if ground is not None and (is_spz or ground @ usual > 0):
        return ground, "going by its ground"
    return (-usual, "as SPZ specifies") if is_spz else (usual, "as is usual in a PLY")


def _axis(name: str) -> np.ndarray:
    return np.eye(3)["xyz".index(name[-1])] * (-1 if name.startswith("-") else 1)


def _checkpoint(
    path: Path, splats: Splats, cameras: list[Camera], distance: float, origin: np.ndarray
) -> Checkpoint:
    values = {
        "model": SPLAT_MODEL,
        "sh_degree": splats.degree,
        "expname": path.name,
        "datadir": str(path.absolute()),
    }
    settings = new_settings(values | {"near": _NEAR * distance, "far": _FAR * distance})
    model = new_model(settings)
    assert isinstance(model, GaussianModel)
    model.is_antialiased = splats.is_antialiased
    model.load_checkpoint_tensors(
        {"model": {name: torch.from_numpy(array) for name, array in splats.arrays().items()}}
    )
    splits = {"train": cameras, "val": [], "test": []}
    return Checkpoint(settings, model, splits, normalisation=(*origin.tolist(), 1.0))
