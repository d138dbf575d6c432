"""A run's checkpoints: opening the newest intact one, and keeping only the last few."""

import contextlib
import logging
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nerfkit.errors import InputError
from nerfkit.host.process_group import ProcessGroup
from nerfkit.models.custom import Custom, custom_model
from nerfkit.models.registry import MODELS
from nerfkit.runs.checkpoint import Checkpoint, Damaged, is_safetensors, load_checkpoint, save_checkpoint
from nerfkit.runs.folder import SPLAT_SUFFIXES, RunFolder

log = logging.getLogger(__name__)

_PICKLES = ".tar", ".pt", ".pth", ".ckpt"
Opened = tuple[Checkpoint, Path]  # and the file that it came from


def open_checkpoint(path: Path, custom: Custom | None = None, set_aside: bool = False) -> Opened:
    """Open a checkpoint file, or the newest intact checkpoint in a run folder.

    `set_aside` renames the damaged ones that were skipped, so that they no longer count as the newest.
    """
    if path.is_file() and path.suffix in _PICKLES and not is_safetensors(path):
        advice = "make a run of it: nerfkit train --datadir SCENE --ft_path FILE --N_iters 0"
        raise InputError(f"{path}: not a nerfkit checkpoint. nerf-pytorch's has no cameras, so {advice}")
    if path.is_file() and path.suffix.lower() in SPLAT_SUFFIXES:
        raise InputError(
            f"{path}: not a run. Only `view`, `render`, `crop` and `export` take a file of splats"
        )
    if path.is_file():
        return load_checkpoint(path, custom), path
    if not path.exists():
        raise InputError(f"{path}: no such run folder or checkpoint")
    if not RunFolder(path).is_run():
        raise InputError(f"{path}: not a nerfkit run folder")
    errors: dict[Path, Damaged] = {}
    for file in reversed(RunFolder(path).checkpoints()):
        try:
            checkpoint = load_checkpoint(file, custom)
        except Damaged as error:
            errors[file] = error
            continue
        for damaged, cause in errors.items():
            log.warning("%s. Falling back to %s.", cause, file.name)
            if set_aside:
                damaged.rename(damaged.with_name(f"{damaged.name}.damaged"))
        return checkpoint, file
    if errors:
        raise InputError(f"{next(iter(errors.values()))}, and the run has no intact one before it")
    raise InputError(f"{path}: the run has no checkpoint yet")


def from_first_rank(world: ProcessGroup, own: Opened | None, custom: Custom | None) -> Opened | None:
    """Broadcast the checkpoint that rank 0 opened, since other hosts may not share its disk."""
    if world.size == 1 or (name := world.all_gather_json(own and str(own[1]))[0]) is None:
        return own
    gathered = world.gather([torch.from_numpy(np.fromfile(name, np.uint8) if own else np.zeros(0, np.uint8))])
    if own:
        return own
    with tempfile.TemporaryDirectory(prefix="nerfkit-") as scratch:
        gathered[0][0].numpy().tofile(copy := Path(scratch, Path(name).name))
        return load_checkpoint(copy, custom), Path(name)


def add_checkpoint(folder: RunFolder, checkpoint: Checkpoint) -> Path:
    """Write a checkpoint. The oldest are deleted only once the new one is safely on the disk."""
    path = folder.checkpoint_path(checkpoint.step)
    keep = checkpoint.settings.run.keep_checkpoints
    save_checkpoint(checkpoint, path)
    for old in folder.checkpoints()[:-keep] if keep else ():
        with contextlib.suppress(OSError):  # on Windows, while another program reads it
            old.unlink()
    return path


def open_run(run: Path, model: Any = None, for_training: bool = False) -> Checkpoint:
    """Open a run folder or one checkpoint, by default without the training state. `model` is a user's own."""
    custom = custom_model(model)
    checkpoint = open_checkpoint(run, custom)[0]
    name = checkpoint.settings.model
    if not for_training:
        checkpoint.training = {}
    if name in MODELS and model not in (None, name):
        raise InputError(f"{run}: it holds the built-in {name} model, and takes no other")
    if custom and custom.code and checkpoint.provenance.model_code not in (None, "", custom.code):
        advice = "If it now computes something else, these weights do not suit it: train it again."
        log.warning("The code of %s has changed since %s was trained. %s", custom.name, run, advice)
    return checkpoint
