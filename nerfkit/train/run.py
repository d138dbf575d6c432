"""One training command, from its settings to its last picture."""

import logging

from nerfkit.config.settings import Settings
from nerfkit.data.pixels import PixelStore
from nerfkit.errors import InputError
from nerfkit.outputs.board import Board, require_tensorboard
from nerfkit.render.classic import ClassicModel
from nerfkit.render.images import Renderer
from nerfkit.runs.checkpoint import save_checkpoint
from nerfkit.runs.folder import RunFolder
from nerfkit.train.classic.skipping import apply_hull, wants_grid
from nerfkit.train.loop import Loop
from nerfkit.train.pictures import Pictures
from nerfkit.train.schedule import Schedule
from nerfkit.train.start import starting_point

log = logging.getLogger(__name__)


def train(settings: Settings) -> RunFolder:
    """Train, resume or only render, as `settings` say. Nothing is written until all the input has been read."""
    folder, run = RunFolder.of(settings), settings.run
    if run.tensorboard:
        require_tensorboard()
    newest = folder.newest_checkpoint()
    own = None if (run.ft_path if run.render_only else run.no_reload) else newest
    if run.render_only and not (own or run.ft_path):
        raise InputError(f"{folder.path}: there is no checkpoint to render. Train first, or pass --ft_path")
    if own and run.ft_path:
        log.info(
            "The run has a checkpoint of its own, which comes before ft_path unless --no_reload is given."
        )

    state, scene = starting_point(settings, own)
    settings, model = state.settings, state.model
    finished = Schedule(settings.train).finished(state.step, state.elapsed_s)
    if own and finished and not run.render_only:
        limit = "--N_iters" if state.step >= settings.train.N_iters else "--max_time"
        log.info(
            "%s is already finished. Raise %s to go on, or pass --no_reload to start afresh.",
            folder.path,
            limit,
        )
        return folder

    backend = model.prepare(settings.compute, training=not run.render_only)
    log.info("Running on %s.", backend.description)
    if run.render_only:
        if not own and isinstance(model, ClassicModel) and wants_grid(model, backend):
            apply_hull(model, PixelStore(scene.splits["train"], settings.data.white_bkgd), backend)
        folder.create()
        if newest is None:  # keeps imported weights, so that `nerfkit eval` can score them
            folder.write_settings(settings)
            save_checkpoint(state, folder.checkpoint_path(state.step))
        Pictures(Renderer(model, backend), scene, folder, settings, Board()).render_only(state.step)
        return folder

    if finished:
        log.info(
            "N_iters is %d and the model is at step %d, so no step is taken.",
            settings.train.N_iters,
            state.step,
        )
    store = PixelStore(scene.splits["train"], settings.data.white_bkgd)
    _note_idle_keys(settings)
    folder.create()
    if own:
        log.info("Resuming.")
        folder.rewind_metrics(state.step)
    elif earlier := folder.set_aside():
        log.info("Starting afresh. The run's earlier files are now in %s.", earlier)
    folder.write_settings(settings)
    Loop(state, scene, store, backend, folder).run()
    return folder


def _note_idle_keys(settings: Settings) -> None:
    train = settings.train
    if (
        settings.model.model == "nerf"
        and not train.no_batching
        and (train.precrop_iters or train.valid_ratio >= 0)
    ):
        log.info("precrop_iters and valid_ratio have no effect without no_batching.")
