"""The last checks on a run that is about to be resumed, which need its scene or its loss."""

import copy
from pathlib import Path
from typing import NamedTuple

from nerfkit.config.settings import Settings
from nerfkit.data.pixels import PixelStore
from nerfkit.errors import InputError
from nerfkit.models.registry import MODELS
from nerfkit.runs.changes import experiment_changes
from nerfkit.runs.checkpoint import Checkpoint
from nerfkit.runs.folder import RunFolder
from nerfkit.runs.header import Header
from nerfkit.training.losses import ExtraLoss
from nerfkit.training.start import AFRESH
from nerfkit.training.trainer import Trainer


class Resumed(NamedTuple):
    """The checkpoint that a command goes on from."""

    file: Path
    header: Header
    may_change: bool  # whether the user has asked for this run, so that an unfinished one takes new settings

    @classmethod
    def of(cls, checkpoint: Checkpoint, file: Path, chosen: Header | None, may_change: bool) -> "Resumed":
        """`chosen` is from `choose_folder`, which knows an older run's terms from its metrics."""
        provenance = (chosen or checkpoint).provenance
        header = Header(checkpoint.settings, checkpoint.step, checkpoint.elapsed_s, provenance)
        return cls(file, header, may_change)


def require_same_settings(resumed: Resumed, settings: Settings) -> None:
    """Refuse settings that looked like the run's, and that the scene has then settled differently."""
    if resumed.may_change and not resumed.header.is_finished:
        return
    before, now = resumed.header.settings.values(), settings.values()
    if keys := experiment_changes(resumed.header.settings, settings):
        differences = "; ".join(f"{key} = {before[key]}, not {now[key]}" for key in keys)
        raise InputError(f"{resumed.file} was trained with {differences}{AFRESH}")


def require_same_terms(
    state: Checkpoint, store: PixelStore, extra_loss: ExtraLoss | None, folder: RunFolder
) -> None:
    """Refuse a user's loss or model whose terms are not the run's. A trial step on a copy of the model finds them."""
    recorded = state.provenance.loss_terms
    has_users_code = extra_loss or state.provenance.has_extra_loss or state.settings.model not in MODELS
    if not (recorded and has_users_code):
        return
    trial = copy.deepcopy(state.model)
    trial.prepare(state.settings.compute, training=True)
    trainer = Trainer(trial, store, copy.deepcopy(state.training), extra_loss)
    trainer.step(state.step, state.elapsed_s)
    state.model.zero_grad()  # the loss may name the user's own module
    terms = trainer.loss_terms
    is_missing = any(always and name not in terms for name, always in recorded.items())
    if is_missing or terms.keys() - recorded.keys():
        raise InputError(
            f"{folder.path} was trained with the loss terms {', '.join(recorded)}, and this has {', '.join(terms)}. "
            "Resume it with the same extra_loss and model, or give it as the ft_path of a new run"
        )
