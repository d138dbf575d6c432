"""A run's stored crop: an upright box round its subject, in a small file that the user may edit."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nerfkit.cameras.box import Box
from nerfkit.data.formats.frames import checked_numbers
from nerfkit.data.limits import read_json
from nerfkit.errors import InputError
from nerfkit.files import write_file
from nerfkit.runs.checkpoint import Checkpoint
from nerfkit.runs.folder import companion

VERSION = 1
_DEFAULTS: dict[str, Any] = {"up": [0, 1, 0], "front": [0, 0, 1], "subject_only": False, "apply": True}


class Crop(NamedTuple):
    box: Box  # y is up, z points to the front, and the bottom is the ground
    subject_only: bool = False  # whether a mesh leaves out the ground and the walls within the box


class StoredCrop(NamedTuple):
    """What `crop.json` holds."""

    crop: Crop
    is_applied: bool  # otherwise the run has no crop, and the box is only kept for later
    document: dict[str, Any]  # the fields as they were written


def crop_path(run: Path) -> Path:
    return companion(run, "crop.json")


def read_crop(path: Path, checkpoint: Checkpoint, even_if_off: bool = False) -> Crop | None:
    """Return the run's crop, as `read_stored_crop` finds it, unless that is switched off."""
    stored = read_stored_crop(path, checkpoint)
    return stored.crop if stored and (stored.is_applied or even_if_off) else None


def read_stored_crop(path: Path, checkpoint: Checkpoint) -> StoredCrop | None:
    """Return the crop in the file at `path`, or else the checkpoint's own, in the run's coordinates."""
    if path.exists():
        return _parsed(read_json(path), str(path), checkpoint)
    return None if checkpoint.crop is None else _parsed(checkpoint.crop, "the checkpoint's crop", checkpoint)


def crop_source(run: Path) -> Path:
    """Return the file that `read_crop` took a run's crop from."""
    return path if (path := crop_path(run)).exists() else run


def _parsed(document: Any, source: str, checkpoint: Checkpoint) -> StoredCrop:
    if not isinstance(document, dict):
        raise InputError(f"{source}: not a crop, which has a `centre` and a `size`")
    if checked_numbers(document.get("version", VERSION), [()], f"{source}: version") > VERSION:
        raise InputError(f"{source}: crop format {document['version']} needs a newer nerfkit")
    if unknown := document.keys() - {"version", "centre", "size", "up", "front", "subject_only", "apply"}:
        known = "centre, size, up, front, subject_only and apply"
        raise InputError(f"{source}: `{min(unknown)}` is not one of {known}")
    given = _DEFAULTS | document
    keys = "centre", "size", "up", "front"
    centre, size, up, front = (checked_numbers(given.get(key), [(3,)], f"{source}: {key}") for key in keys)
    right = np.cross(up, front)
    if size.min() <= 0:
        raise InputError(f"{source}: each number of size must be above 0")
    if np.linalg.norm(right) <= 1e-6 * np.linalg.norm(up) * np.linalg.norm(front):
        raise InputError(f"{source}: up and front must be two different directions")
    for key in "subject_only", "apply":
        if not isinstance(given[key], bool):
            raise InputError(f"{source}: {key} must be true or false")
    rotation = np.column_stack([right, up, np.cross(right, up)])
    box = Box(centre, size, rotation / np.linalg.norm(rotation, axis=0))
    return StoredCrop(Crop(box_in_run(box, checkpoint), given["subject_only"]), given["apply"], document)


def write_crop(path: Path, crop: Crop, checkpoint: Checkpoint) -> None:
    write_file(path, crop_text(crop_document(crop, checkpoint)))


def crop_text(document: dict[str, Any]) -> str:
    lines = [f' "{key}": {json.dumps(value)}' for key, value in document.items()]
    return "{\n" + ",\n".join(lines) + "\n}\n"


def crop_document(crop: Crop, checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the fields of `crop.json`."""
    box = box_in_data(crop.box, checkpoint)
    return {
        "version": VERSION,
        "centre": box.centre.tolist(),
        "size": box.size.tolist(),
        "up": box.rotation[:, 1].tolist(),
        "front": box.rotation[:, 2].tolist(),
        "subject_only": crop.subject_only,
    }


def box_in_run(box: Box, checkpoint: Checkpoint) -> Box:
    """Convert a box from the coordinates of the data's files, which `do_pose_normalization` changes."""
    *centre, scale = checkpoint.normalisation
    return box.transformed(scale, -scale * np.array(centre))


def box_in_data(box: Box, checkpoint: Checkpoint) -> Box:
    *centre, scale = checkpoint.normalisation
    return box.transformed(1 / scale, np.array(centre))
