"""When a run and its refined poses are saved, and what happens if they cannot be."""

import logging
from dataclasses import replace

from nerfkit.data.formats.writing import TransformsWriter
from nerfkit.data.scene import Scene
from nerfkit.errors import InputError, RunError
from nerfkit.runs.checkpoint import Checkpoint
from nerfkit.runs.folder import RunFolder
from nerfkit.runs.history import add_checkpoint
from nerfkit.training.images import due
from nerfkit.training.losses import terms_seen
from nerfkit.training.trainer import Trainer

log = logging.getLogger(__name__)


class Saver:
    def __init__(self, state: Checkpoint, trainer: Trainer, scene: Scene, folder: RunFolder) -> None:
        self._state = state
        self._trainer = trainer
        self._folder = folder
        self._poses = TransformsWriter(folder.refined_poses, scene, state.origin)
        self._saved_step: int | None = None
        self._tried_s = state.elapsed_s
        self._is_pending = False

    def is_due(self, is_finite: bool) -> bool:
        """Call after every step. A save waits for a finite one, so that a diverged model never replaces a good one."""
        state, run = self._state, self._state.settings.run
        is_late = 0 < run.save_every <= state.elapsed_s - self._tried_s
        self._is_pending |= is_late or due(state.step, run.i_weights)
        return self._is_pending and is_finite

    def save(self, is_last: bool = False) -> None:
        """Save the run. Every rank must call it. A failure is an error only if there will be no other chance."""
        state, trainer = self._state, self._trainer
        world = trainer.backend.world
        fault = None
        if self._saved_step == state.step:
            return
        if not all(parameter.sum().isfinite() for parameter in state.model.parameters()):
            raise RunError(f"at step {state.step} the weights are not finite. Earlier checkpoints are intact")
        self._tried_s = state.elapsed_s
        self._is_pending = False
        state.training = trainer.state()
        terms = terms_seen(state.provenance.loss_terms, trainer.loss_terms)
        state.provenance = replace(state.provenance, loss_terms=terms)
        if trainer.corrections.poses:
            state.cameras["refined"] = trainer.corrections.poses.cameras()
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
            if world.is_main and trainer.corrections.poses:
                self._poses.write(state.cameras["refined"])
        except (OSError, InputError) as error:
            log.warning("%s. The checkpoint has the poses.", error)
