"""Writing a small checkpoint, to send or to keep."""

from dataclasses import replace
from pathlib import Path

from nerfkit.runs.checkpoint import Checkpoint, save_checkpoint

# The large parts of the training state, all of which training can do without. The rest is a few kilobytes.
_LEFT_OUT = "adam.", "muon.", "rmsprop.", "focus", "life"


def export_compact(checkpoint: Checkpoint, path: Path) -> int:
    """Write a checkpoint without its optimisers' state and with its tables in 8 bits. Returns its bytes."""
    kept = {key: part for key, part in checkpoint.training.items() if not key.startswith(_LEFT_OUT)}
    save_checkpoint(replace(checkpoint, training=kept), path, compact=True)
    return path.stat().st_size
