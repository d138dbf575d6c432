"""One training command, from its settings to its last picture."""

import contextlib
import logging
from pathlib import Path

import torch

from nerfkit.config.settings import Settings
from nerfkit.data.pixels import PixelStore
from nerfkit.data.scene import Scene
from nerfkit.errors import InputError
from nerfkit.host.extras import require
from nerfkit.host.team import Team
from nerfkit.outputs.board import Board
from nerfkit.render.classic import ClassicModel
from nerfkit.render.images import Renderer
from nerfkit.runs.checkpoint import Checkpoint
from nerfkit.runs.claim import Claim
from nerfkit.runs.folder import RunFolder
from nerfkit.runs.history import add_checkpoint, from_first_rank, open_checkpoint
from nerfkit.runs.matching import picture_difference, thumbnails_of
from nerfkit.train.classic.skipping import apply_hull, wants_grid
from nerfkit.train.company import require_one_run
from nerfkit.train.loop import Loop
from nerfkit.train.pictures import Pictures
from nerfkit.train.schedule import Schedule
from nerfkit.train.start import AFRESH, starting_point
from nerfkit.watch.install import unused_gpu_findings

log = logging.getLogger(__name__)


def train(settings: Settings, team: Team | None = None) -> RunFolder:
    """Train, resume or only render, as `settings` say. Nothing is written until all the input has been read."""
    team, run = team or Team(), settings.run
    folder = RunFolder.of(settings) if team.leads else RunFolder(Path(run.basedir, run.expname))
    if run.tensorboard:
        require("--tensorboard", "tensorboard")
    if run.viewer:
        require("--viewer", "viser")
    if settings.compute.device == "auto" and not torch.cuda.is_available():
        for found in unused_gpu_findings():
            log.warning("%s", found)
    claim, has_own = Claim(folder), team.leads and bool(folder.checkpoints())
    # Rendering a run changes none of its records, so it may be done while the run goes on.
    with claim if team.leads and not (run.render_only and has_own) else contextlib.nullcontext():
        afresh = bool(run.ft_path) if run.render_only else run.no_reload and not claim.is_restart()
        own = _own_checkpoint(folder, team, afresh, set_aside=not run.render_only)
        if run.render_only and not (own or run.ft_path):
            raise InputError(
                f"{folder.path}: there is no checkpoint to render. Train first, or pass --ft_path"
            )
        if own and run.ft_path:
            log.info(
                "The run has a checkpoint of its own, which comes before ft_path unless --no_reload is given."
            )
        source, (state, scene) = own and own[1], starting_point(settings, own)
        del own  # its copy of the weights
        if run.render_only:
            _render_only(state, scene, folder, team, claim if not has_own else None, is_imported=not source)
        else:
            _train(state, scene, folder, team, claim, source)
    return folder


def _own_checkpoint(
    folder: RunFolder, team: Team, afresh: bool, set_aside: bool
) -> tuple[Checkpoint, Path] | None:
    own = None
    if team.leads and not afresh and folder.checkpoints():
        try:
            own = open_checkpoint(folder.path, set_aside)
        except InputError as error:
            raise InputError(f"{error}{AFRESH}") from None
    return from_first_rank(team, own)


def _render_only(
    state: Checkpoint, scene: Scene, folder: RunFolder, team: Team, claim: Claim | None, is_imported: bool
) -> None:
    """`claim` is for a folder that has no checkpoint, which gets one so that `nerfkit eval` can score the weights."""
    settings, model = state.settings, state.model
    backend = model.prepare(settings.compute, False, team)
    log.info("Running on %s.", backend.description)
    if is_imported and isinstance(model, ClassicModel) and wants_grid(model, backend):
        apply_hull(model, PixelStore(scene.splits["train"], settings.data.white_bkgd), backend)
    if claim is not None and team.leads:
        claim.create()
        folder.write_settings(settings)
        add_checkpoint(folder, state)
    Pictures(Renderer(model, backend), scene, folder, settings, Board()).render_only(state.step)


def _train(
    state: Checkpoint, scene: Scene, folder: RunFolder, team: Team, claim: Claim, own: Path | None
) -> None:
    settings, train = state.settings, state.settings.train
    store = PixelStore(scene.splits["train"], settings.data.white_bkgd)
    if own and (difference := picture_difference(state, scene, store)):
        raise InputError(f"{own} was trained with {difference}{AFRESH}")
    finished = Schedule(train).finished(state.step, state.elapsed_s)
    if own and finished:
        limit = "--N_iters" if state.step >= train.N_iters else "--max_time"
        log.info(
            "%s is already finished. Raise %s to go on, or pass --no_reload to start afresh.",
            folder.path,
            limit,
        )
        return
    state.thumbnails = thumbnails_of(store)
    require_one_run(team, settings, state.thumbnails)
    backend = state.model.prepare(settings.compute, True, team)
    log.info("Running on %s%s.", backend.description, f", as each of {team.size} ranks" * (team.size > 1))
    if finished:
        log.info("N_iters is %d and the model is at step %d, so no step is taken.", train.N_iters, state.step)
    if (
        settings.model.model == "nerf"
        and not train.no_batching
        and (train.precrop_iters or train.valid_ratio >= 0)
    ):
        log.info("precrop_iters and valid_ratio have no effect without no_batching.")
    if team.leads:
        claim.create()
        if own:
            log.info("Resuming.")
            folder.rewind_metrics(state.step)
        elif earlier := folder.set_aside():
            log.info("Starting afresh. The run's earlier files are now in %s.", earlier)
        folder.write_settings(settings)
        claim.note_launch()
    Loop(state, scene, store, backend, folder).run()
