"""The hash model on Easyship: the default path against the reference backend, and against one thread."""

import logging
import time
from dataclasses import dataclass
from typing import Any

import torch

from nerfkit.cameras.camera import Camera
from nerfkit.config.settings import Settings
from nerfkit.data.extent import Subject
from nerfkit.data.pixels import PixelStore
from nerfkit.models.hashgrid.model import HashModel
from nerfkit.models.hashgrid.settings import HASH_RATE
from nerfkit.outputs.renderer import Renderer
from nerfkit.training.meter import Meter
from nerfkit.training.trainer import Trainer, timed_step

log = logging.getLogger(__name__)

_RENDERS = 3
_GPU_WARM_UP = 20


@dataclass(frozen=True)
class TimingPlan:
    after: int  # steps on the default path before the timing begins
    turns: int  # for each case. They alternate, so that drift in the machine's speed affects them alike.
    seconds: float  # of a turn


QUICK, FULL = TimingPlan(1000, 2, 1.0), TimingPlan(8000, 5, 3.0)


def time_hash(settings: Settings, store: PixelStore, subject: Subject, plan: TimingPlan) -> dict[str, Any]:
    """Time the hash model, given the classic workload's settings. The cases take turns at training one model."""
    log.info("Timing the hash model.")
    settings = settings.changed(model="hash", lrate=HASH_RATE, N_iters=10**9)
    all_threads = torch.get_num_threads()
    model = HashModel(settings)
    model.subject = subject
    default = model.prepare(settings.compute, training=True, fused=True)
    trainer = Trainer(model, store, {})
    for step in range(plan.after):
        trainer.step(step, 0)
    step = plan.after

    cases = {"reference": ("reference", all_threads), "default": ("auto", all_threads)}
    if default.device.type == "cpu" and all_threads > 1:
        cases["one_thread"] = "auto", 1
    meters = {name: Meter() for name in cases}
    runs = {}
    try:
        for name, (backend, threads) in list(cases.items()) * plan.turns:
            torch.set_num_threads(threads)
            state = trainer.state()
            model.prepare(settings.changed(backend=backend).compute, training=True, fused=True)
            trainer = Trainer(model, store, state)
            for _ in range(1 if default.device.type == "cpu" else _GPU_WARM_UP):  # fills the caches
                trainer.step(step, 0)
                step += 1
            end = time.perf_counter() + plan.seconds
            while not meters[name].steps or time.perf_counter() < end:
                meters[name].add(*timed_step(trainer, step, 0))
                step += 1
            runs[name] = {"backend": trainer.backend.description, "threads": threads}
    finally:
        torch.set_num_threads(all_threads)
    figures = {name: meter.take() for name, meter in meters.items()}
    for name, rates in figures.items():
        speedup = rates["samples_per_s"] / figures["reference"]["samples_per_s"]
        runs[name] |= {"first_step": plan.after + 1, "last_step": step, "step_s": 1 / rates["iters_per_s"]}
        runs[name] |= {**rates, "speedup": speedup}
    model.use_backend(default)
    return {"runs": runs, "render": _time_render(Renderer(model), store.cameras[0])}


def _time_render(renderer: Renderer, camera: Camera) -> dict[str, float]:
    renderer.render(camera)
    start = time.perf_counter()
    for _ in range(_RENDERS):
        renderer.render(camera)
    seconds = (time.perf_counter() - start) / _RENDERS
    return {"width": camera.width, "height": camera.height, "seconds": seconds}
