"""The training loop."""

import copy
import logging
import time

from nerfkit.data.pixels import PixelStore
from nerfkit.data.scene import Scene
from nerfkit.host.signals import StopRequest
from nerfkit.kernels import Backend, Work
from nerfkit.render.images import Renderer
from nerfkit.runs.checkpoint import Checkpoint, save_checkpoint
from nerfkit.runs.folder import RunFolder
from nerfkit.train.meter import Meter, log_line
from nerfkit.train.pictures import Pictures, due
from nerfkit.train.progress import Progress, quicker_ways
from nerfkit.train.schedule import Schedule
from nerfkit.train.step import Errors, Stepper

log = logging.getLogger(__name__)


def timed_step(stepper: Stepper, schedule: Schedule, step: int, elapsed: float) -> tuple[Errors, float, Work]:
    """Take a step, and return its errors, its seconds, and the work that the networks did in it."""
    backend = stepper.backend
    before, start = copy.copy(backend.work), time.perf_counter()
    errors = stepper.step(step, schedule.learning_rate(step, elapsed), schedule.cropped(step, elapsed))
    backend.synchronize()
    seconds = time.perf_counter() - start
    return errors, seconds, Work(backend.work.samples - before.samples, backend.work.flops - before.flops)


class Loop:
    """Moves `state` on until the schedule ends or the user stops it, saving it either way."""

    def __init__(
        self, state: Checkpoint, scene: Scene, store: PixelStore, backend: Backend, folder: RunFolder
    ) -> None:
        self._state, self._scene, self._folder = state, scene, folder
        self._stepper = Stepper(state.model, backend, store, state.settings.train)
        self._meter = Meter(state.settings.train.N_rand)
        self._saved_step: int | None = None

    def run(self) -> None:
        state, backend = self._state, self._stepper.backend
        with StopRequest() as stop:
            pictures = Pictures(
                Renderer(state.model, backend, stop.check), self._scene, self._folder, state.settings
            )
            self._zero = time.perf_counter() - state.elapsed_s  # of the run's clock
            self._stepper.start(state.training)
            self._train(pictures, stop)
            self._save()
            path = self._folder.checkpoint_path(state.step)
            if stop.requested:
                log.info("Stopped at step %d and saved %s. The same command resumes.", state.step, path)
                raise KeyboardInterrupt
            log.info("Finished %d steps in %.0f s. Checkpoint: %s", state.step, state.elapsed_s, path)
            pictures.closing()

    def _train(self, pictures: Pictures, stop: StopRequest) -> None:
        state, run, schedule = self._state, self._state.settings.run, Schedule(self._state.settings.train)
        progress = Progress(
            schedule, state.step, quicker_ways(self._stepper.backend, bool(state.model.occupancy))
        )
        try:
            # The clock is first asked after a step, so that even a tiny `max_time` leaves a model.
            while not stop.requested and not schedule.finished(state.step, state.elapsed_s):
                errors, seconds, work = timed_step(self._stepper, schedule, state.step, state.elapsed_s)
                state.step, state.elapsed_s = state.step + 1, time.perf_counter() - self._zero
                self._meter.add(errors, seconds, work)
                progress.update(state.step, state.elapsed_s, seconds, errors.final)
                if due(state.step, run.i_print):
                    self._log()
                if due(state.step, run.i_weights):
                    self._save()
                self._draw(pictures, preview=not schedule.finished(state.step, state.elapsed_s))
        finally:
            progress.close()
        if self._meter.steps:
            self._log()

    def _draw(self, pictures: Pictures, preview: bool) -> None:
        try:
            if preview:
                pictures.preview_if_due()
            pictures.periodic(self._state.step)
        except KeyboardInterrupt:
            pass  # the stop request ends the loop, which saves
        except OSError as error:
            log.warning("A picture could not be written (%s). Training goes on.", error)

    def _log(self) -> None:
        state, figures = self._state, self._meter.take()
        log.info("%s", log_line(state.step, figures))
        self._folder.append_metrics(
            {"step": state.step, "elapsed_s": state.elapsed_s, **figures, "world_size": 1}
        )

    def _save(self) -> None:
        state = self._state
        if self._saved_step != state.step:
            state.training = self._stepper.state()
            save_checkpoint(state, self._folder.checkpoint_path(state.step))
            self._saved_step = state.step
