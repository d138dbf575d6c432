"""Saving edited weights over their checkpoint. The earlier model and its scores are archived."""

import contextlib
import itertools
import logging
from dataclasses import replace
from pathlib import Path

from nerfkit.errors import InputError
from nerfkit.files import copy_file
from nerfkit.models.custom import Custom
from nerfkit.runs.checkpoint import Checkpoint, save_checkpoint
from nerfkit.runs.folder import RunFolder, RunLock
from nerfkit.runs.history import open_checkpoint

log = logging.getLogger(__name__)


def save_edited(edited: Checkpoint, run: Path, custom: Custom | None, keep_earlier: bool) -> Path:
    """Replace the checkpoint that was opened from `run`, count the edit in `edited`, and return the file.

    The earlier model is kept if `keep_earlier` is set, or if it has been scored.
    """
    folder = RunFolder.holding(run)
    with RunLock(folder) if folder else contextlib.nullcontext():
        stored, file = open_checkpoint(run, custom)
        if (stored.step, stored.provenance) != (edited.step, edited.provenance):
            raise InputError(f"{run}: it was saved or trained since it was opened. Give `save` a new path")
        if folder and file.name == folder.checkpoint_path(stored.step).name:
            results = folder.results_of(stored.step)
            if keep_earlier or results:
                log.warning("The earlier model and its scores are now in %s.", folder.archive(file, results))
        elif keep_earlier:
            copies = (file.with_stem(f"{file.stem}.earlier_{number}") for number in itertools.count(1))
            copy = next(path for path in copies if not path.exists())
            copy_file(file, copy)
            log.warning("The earlier model is now in %s.", copy)
        provenance = replace(edited.provenance, edits=edited.provenance.edits + 1)
        save_checkpoint(replace(edited, training=stored.training, provenance=provenance), file)
        edited.provenance = provenance
    return file
