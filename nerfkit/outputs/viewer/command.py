"""Serving a stored run, and its newer models for as long as it trains."""

import contextlib
import logging
import time
from dataclasses import replace
from pathlib import Path

from nerfkit.config.settings import ComputeSettings
from nerfkit.errors import InputError
from nerfkit.outputs.renderer import renderer_of
from nerfkit.outputs.splat_files.opening import is_splat_file, open_run_or_file
from nerfkit.outputs.viewer.server import Viewer
from nerfkit.runs.folder import RunFolder
from nerfkit.runs.following import Follower
from nerfkit.runs.history import open_run

log = logging.getLogger(__name__)

_WAIT_S = 0.2


def view_run(
    run: Path, model: str | None, compute: ComputeSettings, address: tuple[str, int], up: str | None = None
) -> None:
    """Serve a run folder, a checkpoint or a file of splats, until interrupted. `model` is a user's own."""
    follower = Follower(RunFolder(run)) if RunFolder(run).is_run() else None
    first = None
    if follower and follower.is_training and not RunFolder(run).checkpoints():
        log.info("Waiting for the run's first model.")
        while follower.is_training and not (first := follower.news(wants_snapshots=True)):
            time.sleep(_WAIT_S)
    checkpoint = open_run_or_file(first or run, model, up)
    renderer = renderer_of(checkpoint, compute)
    next_status = 0.0
    ended = ""

    def follow() -> bool:
        nonlocal checkpoint, renderer, next_status, ended
        if follower and (path := follower.news(viewer.has_browsers)):
            try:
                checkpoint = open_run(path, model)
            except InputError as error:
                if path.exists():  # otherwise the run has removed it, and has a newer one
                    log.warning("%s. The earlier model stays in view.", error)
            else:
                checkpoint.model.prepare(compute)
                viewer.show_model(renderer := replace(renderer, model=checkpoint.model), checkpoint)
        if time.monotonic() > next_status:
            next_status = time.monotonic() + _WAIT_S
            if is_training := follower and follower.is_training:
                ended = ". The run has ended."
            state = ", and still training" if is_training else ended
            step = "" if is_splat_file(run) else f", step {checkpoint.step}"
            viewer.show_status(f"{checkpoint.settings.run.expname}{step}{state}")
        return True

    with contextlib.closing(viewer := Viewer(renderer, checkpoint, run, address)):
        log.info("Ctrl-C ends it.")
        viewer.serve(follow)
