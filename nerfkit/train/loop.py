"""The training loop."""

import contextlib
import logging
import time

from nerfkit.data.pixels import PixelStore
from nerfkit.data.scene import Scene
from nerfkit.errors import InputError
from nerfkit.host.signals import StopRequest
from nerfkit.kernels import Backend
from nerfkit.outputs.board import Board
from nerfkit.outputs.poses import write_transforms
from nerfkit.render.images import Renderer
from nerfkit.runs.checkpoint import Checkpoint, save_checkpoint
from nerfkit.runs.folder import RunFolder
from nerfkit.train.meter import Meter, log_line
from nerfkit.train.pictures import Pictures, due
from nerfkit.train.progress import Progress, quicker_ways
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
        self._state, self._scene, self._folder = state, scene, folder
        self._stepper = new_stepper(state.model, backend, store, state.settings)
        self._schedule, self._meter = Schedule(state.settings.train), Meter()
        self._saved_step: int | None = None

    def run(self) -> None:
        state, backend, folder = self._state, self._stepper.backend, self._folder
        with contextlib.ExitStack() as stack:
            self._stop = stack.enter_context(StopRequest())
            self._board = Board(
                folder.path / "tensorboard" if state.settings.run.tensorboard else None, state.step
            )
            stack.callback(self._board.close)
            self._zero = time.perf_counter() - state.elapsed_s  # of the run's clock
            self._stepper.start(state.training)
            state.training = {}  # the stepper has its own copy

            skipping = state.model.occupancy is not None
            self._monitor = start_monitor(
                state.settings, backend, skipping, state.step, self._clock(), folder.telemetry
            )
            stack.callback(self._monitor.close)
            self._stepper.phase = self._monitor.tally.phase
            renderer = Renderer(state.model, backend, self._stop.check)
            self._pictures = Pictures(renderer, self._scene, folder, state.settings, self._board)
            with contextlib.closing(
                Progress(self._schedule, state.step, quicker_ways(state.settings, backend, skipping))
            ) as progress:
                self._train(progress)
            self._finish()

    def _train(self, progress: Progress) -> None:
        state, run, schedule = self._state, self._state.settings.run, self._schedule
        thermostat = Thermostat(self._monitor, state.settings.compute.pause_above)
        # The clock is first read after a step, so that even a tiny `max_time` leaves a model.
        while not self._stop.requested and not schedule.finished(state.step, state.elapsed_s):
            errors, seconds, work = timed_step(self._stepper, state.step, state.elapsed_s)
            state.step, state.elapsed_s = state.step + 1, self._clock()
            self._monitor.tally.step(work.samples, work.flops)
            self._meter.add(errors, seconds, work)
            progress.update(state.step, state.elapsed_s, seconds, errors.final)
            if due(state.step, run.i_print):
                self._log()
            if due(state.step, run.i_weights):
                self._save()
            if self._pictures.any_due(state.step):
                self._draw()
            if thermostat.too_hot():
                self._save()
                thermostat.wait(lambda: self._stop.requested or schedule.finished(state.step, self._clock()))

    def _finish(self) -> None:
        state = self._state
        self._save()
        if self._meter.steps:
            self._log()
        path = self._folder.checkpoint_path(state.step)
        if self._stop.requested:
            log.info("Stopped at step %d and saved %s. The same command resumes.", state.step, path)
            raise KeyboardInterrupt
        log.info("Finished at step %d, after %.0f s. Checkpoint: %s", state.step, state.elapsed_s, path)
        if self._stepper.refiner:
            log.info("Refined poses: %s", self._folder.refined_poses)
        with self._monitor.tally.pause("render"):
            score, picture = self._pictures.closing(state.step)
        self._monitor.close()
        for line in self._monitor.summary():
            log.info("%s", line)
        log.info("%s\nPicture, beside the truth: %s", score, picture)

    def _clock(self) -> float:
        return time.perf_counter() - self._zero

    def _draw(self) -> None:
        state = self._state
        try:
            with self._monitor.tally.pause("render"):
                if not self._schedule.finished(state.step, state.elapsed_s):
                    self._pictures.preview_if_due(state.step)
                self._pictures.periodic(state.step)
        except KeyboardInterrupt:
            pass  # the stop request ends the loop, which saves
        except (OSError, InputError) as error:  # a full disk, or a damaged held-out image
            log.warning("A picture could not be made (%s). Training goes on.", error)

    def _log(self) -> None:
        state, figures = self._state, self._meter.take()
        log.info("%s", log_line(state.step, figures))
        self._folder.append_metrics(
            {"step": state.step, "elapsed_s": state.elapsed_s, **figures, "world_size": 1}
        )
        self._board.scalars("train", figures, state.step)
        self._board.sensors(self._monitor.latest, state.step)

    def _save(self) -> None:
        state = self._state
        if self._saved_step != state.step:
            with self._monitor.tally.pause("checkpoint"):
                state.training = self._stepper.state()
                if refiner := self._stepper.refiner:
                    state.cameras["refined"] = refiner.cameras()
                    write_transforms(self._folder.refined_poses, self._scene, state.cameras["refined"])
                save_checkpoint(state, self._folder.checkpoint_path(state.step))
            self._saved_step = state.step
