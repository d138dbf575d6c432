"""The training loop. Every rank runs it, and only the first writes."""

import contextlib
import logging
import time
from collections.abc import Iterator

import torch

from nerfkit.data.pixels import PixelStore
from nerfkit.data.scene import Scene
from nerfkit.host.signals import Abandoned, StopRequest
from nerfkit.kernels import Backend
from nerfkit.outputs.board import Board
from nerfkit.outputs.viewer import Viewer
from nerfkit.render.images import Renderer
from nerfkit.runs.checkpoint import Checkpoint
from nerfkit.runs.folder import RunFolder
from nerfkit.train.company import Company, Mood, adopt_weights
from nerfkit.train.meter import Meter, log_line
from nerfkit.train.pictures import Pictures, due, surviving
from nerfkit.train.progress import Progress, quicker_ways
from nerfkit.train.saving import Saver
from nerfkit.train.schedule import Schedule
from nerfkit.train.step import timed_step
from nerfkit.train.steppers import new_stepper
from nerfkit.train.watching import Thermostat, start_monitor

log = logging.getLogger(__name__)


class Loop:
    """Moves `state` on until the schedule ends or the user stops it, saving it either way."""

    def __init__(
        self, state: Checkpoint, scene: Scene, store: PixelStore, backend: Backend, folder: RunFolder
    ) -> None:
        self._state, self._scene, self._folder, self._team = state, scene, folder, backend.team
        self._stepper = new_stepper(state.model, backend, store, state.settings)
        self._schedule, self._meter = Schedule(state.settings.train), Meter()
        self._saver, self._is_stopped = Saver(state, self._stepper, scene, folder), False
        self._viewer: Viewer | None = None

    def run(self) -> None:
        state, backend, folder, leads = self._state, self._stepper.backend, self._folder, self._team.leads
        run = state.settings.run
        with contextlib.ExitStack() as stack:
            self._stop = stack.enter_context(StopRequest())
            self._board = Board(
                folder.path / "tensorboard" if run.tensorboard and leads else None, state.step
            )
            stack.callback(self._board.close)
            renderer = Renderer(state.model, backend, self._stop.check)
            if run.viewer and leads:
                self._viewer = Viewer(renderer, state, folder.path, run.viewer_host, run.viewer_port)
                stack.callback(self._viewer.close)
            self._zero = time.perf_counter() - state.elapsed_s  # of the run's clock
            self._stepper.start(state.training)
            state.training = {}  # the stepper has its own copy
            adopt_weights(self._team, state.model)

            skipping, telemetry = state.model.occupancy is not None, folder.telemetry if leads else None
            self._monitor = start_monitor(
                state.settings, backend, skipping, state.step, self._clock(), telemetry
            )
            stack.callback(self._monitor.close)
            self._stepper.phase, self._stepper.between = self._monitor.tally.phase, self._stop.check
            self._pictures = Pictures(renderer, self._scene, folder, state.settings, self._board)
            quicker = quicker_ways(state.settings, backend, skipping)
            with contextlib.closing(Progress(self._schedule, state.step, quicker, leads)) as progress:
                self._train(progress)
            self._finish()

    def _train(self, progress: Progress) -> None:
        state, schedule, team, viewer = self._state, self._schedule, self._team, self._viewer
        thermostat = Thermostat(self._monitor, state.settings.compute.pause_above)
        company = Company(team, self._monitor)
        # The clock is first read after a step, so that even a tiny `max_time` leaves a model.
        while not self._is_stopped and not schedule.finished(state.step, state.elapsed_s):
            waited_s = team.waited_s
            try:
                errors, seconds, work = timed_step(self._stepper, state.step, state.elapsed_s)
            except Abandoned:
                self._is_stopped = True
                return
            company.add_step(work.card_s or seconds - (team.waited_s - waited_s), work)
            wishes = self._stop.requested, thermostat.too_hot(), self._pictures.preview_is_due()
            mood = company.agree(Mood(self._clock(), *wishes, bool(viewer and viewer.wants_a_turn())))
            state.step, state.elapsed_s, self._is_stopped = state.step + 1, mood.elapsed_s, mood.stops
            self._monitor.tally.step(work.samples, work.flops)
            self._meter.add(errors, seconds, work)
            progress.update(state.step, state.elapsed_s, seconds, errors.final)
            if due(state.step, state.settings.run.i_print):
                self._log()
            if self._saver.is_due(not errors.is_skip) or mood.too_hot:
                with self._pause("checkpoint"):
                    self._saver.save()
            if not mood.stops and self._interlude(mood, thermostat, progress):
                self._is_stopped = any(team.poll(self._stop.requested))

    def _interlude(self, mood: Mood, thermostat: Thermostat, progress: Progress) -> bool:
        """Whatever is due between steps. Returns whether anything was."""
        state, schedule = self._state, self._schedule
        if draws := mood.previews or self._pictures.any_due(state.step):
            with self._pause("render"):
                if mood.previews and not schedule.finished(state.step, state.elapsed_s):
                    with surviving():
                        self._pictures.preview(state.step)
                self._pictures.periodic(state.step)
        if mood.is_watched:
            with self._pause("viewer"), surviving():
                if self._viewer:
                    self._viewer.take_a_turn(progress.text, list(self._monitor.diagnosis.findings))
        if mood.too_hot:
            with self._pause("cooling"):
                if thermostat.too_hot():
                    thermostat.wait(
                        lambda: self._stop.requested or schedule.finished(state.step, self._clock())
                    )
        return draws or mood.is_watched or mood.too_hot

    def _finish(self) -> None:
        state = self._state
        with self._pause("checkpoint"):
            self._saver.save(is_last=True)
        self._log()
        path = self._folder.checkpoint_path(state.step)
        if self._is_stopped:
            log.info("Stopped at step %d and saved %s. The same command resumes.", state.step, path)
            raise KeyboardInterrupt
        if not self._team.leads:
            return
        log.info("Finished at step %d, after %.0f s. Checkpoint: %s", state.step, state.elapsed_s, path)
        if self._stepper.refiner:
            log.info("Refined poses: %s", self._folder.refined_poses)
        with self._monitor.tally.pause("render"):
            score, picture = self._pictures.closing(state.step)
        self._monitor.close()
        for line in self._monitor.summary():
            log.info("%s", line)
        log.info("%s\nPicture, beside the truth: %s", score, picture)
        if self._viewer:
            log.info("To go on looking, run `nerfkit view %s`.", self._folder.path)

    def _clock(self) -> float:
        return time.perf_counter() - self._zero

    @contextlib.contextmanager
    def _pause(self, reason: str) -> Iterator[None]:
        """It ends on all the ranks at once, so that waiting for another's pause never counts as a slow step."""
        with self._monitor.tally.pause(reason):
            yield
            self._team.sum_(torch.zeros(1))

    def _log(self) -> None:
        if not self._meter.scored:
            return
        state, figures = self._state, self._meter.take(self._team)
        log.info("%s", log_line(state.step, figures))
        if self._team.leads:
            self._folder.append_metrics({"step": state.step, "elapsed_s": state.elapsed_s, **figures})
            self._board.scalars("train", figures, state.step)
            self._board.sensors(self._monitor.latest, state.step)
