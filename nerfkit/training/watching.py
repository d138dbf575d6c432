"""Starting the watchdog for a training run, and pausing the run while its GPU is too hot."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from nerfkit.config.files import shipped_configs
from nerfkit.config.settings import Settings
from nerfkit.models.base import Representation
from nerfkit.models.registry import new_settings, spec_of
from nerfkit.runs.config_file import read_config
from nerfkit.training.trainer import Trainer
from nerfkit.watch.diagnosis.published import not_comparable
from nerfkit.watch.monitor import Monitor
from nerfkit.watch.records import Session, WatchError
from nerfkit.watch.saved_benchmark import saved_pace
from nerfkit.watch.sensors import Sensors, cuda

log = logging.getLogger(__name__)

_COOL_BY_C = 5  # below the limit, so that the run does not stop again at once
_POLL_S = 0.2


def cost_differences(settings: Settings) -> tuple[str, ...]:
    """Name the settings that make a step's cost differ from the Easyship workload's."""
    ours, theirs = settings.values(), _easyship().values()
    keys = "refine_poses", "accumulate", "N_rand", "N_samples", "N_importance", *spec_of(settings.model).shape
    if ours["model"] != theirs["model"]:
        return (f"model = {ours['model']} (not {theirs['model']})",)
    return tuple(f"{key} = {ours[key]} (not {theirs[key]})" for key in keys if ours[key] != theirs[key])


def is_like_easyship(settings: Settings) -> bool:
    """Tell whether the user may expect the published speeds: the run is of the reference's model, and has its name."""
    is_named = "easyship" in f"{Path(settings.data.datadir).name} {settings.run.expname}".lower()
    return is_named and settings.model == _easyship().model


def _easyship() -> Settings:
    return new_settings(read_config(shipped_configs()["easyship"]))


def baseline_key(model: Representation) -> str:
    """Names a saved benchmark. Stored files depend on this spelling."""
    backend = model.backend
    path = "reference" if backend.is_reference else "default" if model.skips_empty_space else "skipping_off"
    return f"{backend.hardware}, {path}, {backend.precision}"


def start_monitor(trainer: Trainer, step: int, elapsed_s: float, telemetry: Path | None) -> Monitor:
    settings = trainer.model.settings
    backend = trainer.backend
    train = settings.train
    differences = cost_differences(settings)
    if backend.world.size > 1:
        differences += (f"world_size = {backend.world.size} (not 1)",)
    if trainer.extra_loss:
        differences += ("an extra loss",)
    saved = None
    if not differences:
        try:
            saved = saved_pace(baseline_key(trainer.model))
        except WatchError as error:
            log.warning("%s.", error)
    elif is_like_easyship(settings):
        log.info("%s", not_comparable(differences))
    on_gpu = backend.device.type == "cuda"
    if on_gpu:
        sensors = Sensors(cuda.gpu_uuid(torch, backend.device), cuda.allocator_reader(torch, backend.device))
    else:
        sensors = Sensors()
    allowed = train.max_time and train.max_time - elapsed_s
    session = Session(0.0, train.N_iters, allowed, on_gpu, differences, saved, trainer.schedule.grows)
    fallback = backend.self_test.warning if backend.self_test else None
    session = replace(session, device=backend.hardware, fallback=fallback)
    return Monitor(session, sensors, step, telemetry, lambda level, text: log.log(level, "%s", text))


class Thermostat:
    """Carries out `--pause_above`. It only waits, and changes no setting of the GPU."""

    def __init__(self, monitor: Monitor, limit_c: float | None) -> None:
        self._monitor = monitor
        self._limit = limit_c
        self._warned = False

    def too_hot(self) -> bool:
        if self._limit is None:
            return False
        temperature = self._temperature()
        latest = self._monitor.latest
        if temperature is None and latest and self._monitor.sensors.driver and not self._warned:
            self._warned = True
            log.warning("This device's temperature cannot be read, so pause_above does not protect it.")
        return temperature is not None and temperature > self._limit

    def wait(self, give_up: Callable[[], bool]) -> None:
        assert self._limit is not None
        target = self._limit - _COOL_BY_C
        start = time.monotonic()
        log.warning("The GPU is over %g °C. The run is saved, and waits for %g.", self._limit, target)
        while (temperature := self._temperature()) is not None and temperature > target and not give_up():
            time.sleep(_POLL_S)
        reading = "cannot be read" if temperature is None else f"is {temperature:g} °C"
        log.info("The pause ends after %.0f s. The GPU's temperature %s.", time.monotonic() - start, reading)

    def _temperature(self) -> float | None:
        latest = self._monitor.latest
        indices = self._monitor.session.gpu_indices(latest) if latest else []
        return latest.gpus[indices[0]].temperature_c if latest and indices else None
