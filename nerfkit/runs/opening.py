"""Opening a trained run, to render from it."""

import logging
from pathlib import Path

from nerfkit.config.settings import ComputeSettings
from nerfkit.host.team import Team
from nerfkit.render.images import Renderer
from nerfkit.render.reach import Reach
from nerfkit.runs.checkpoint import Checkpoint
from nerfkit.runs.history import open_checkpoint

log = logging.getLogger(__name__)


def open_run(run: Path) -> Checkpoint:
    """A run folder or one checkpoint, without what only training needs."""
    checkpoint = open_checkpoint(run)[0]
    checkpoint.training = {}
    return checkpoint


def renderer_of(checkpoint: Checkpoint, compute: ComputeSettings, team: Team | None = None) -> Renderer:
    backend = checkpoint.model.prepare(compute, False, team)
    log.info("Rendering step %d on %s.", checkpoint.step, backend.description)
    return Renderer(checkpoint.model, backend, reach=Reach.of(checkpoint.model, checkpoint.cameras))
