"""The hash model on Easyship: the default path against the reference backend, and against one thread."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from nerfkit.config.models import HASH_RATE
from nerfkit.config.settings import Settings
from nerfkit.data.extent import Subject
from nerfkit.data.pixels import PixelStore
from nerfkit.render.hashgrid import HashModel
from nerfkit.render.images import Renderer
from nerfkit.train.hashgrid.step import HashStepper
from nerfkit.train.meter import Meter
from nerfkit.train.step import timed_step

log = logging.getLogger(__name__)

_RENDERS, _CARD_WARM_UP = 3, 20


@dataclass(frozen=True)
class Plan:
    after: int  # steps on the default path before the timing begins
    turns: int  # that each case gets, one after another, so that a machine that drifts treats them alike
    seconds: float  # of a turn


QUICK, FULL = Plan(1000, 2, 1.0), Plan(8000, 5, 3.0)


def time_hash(settings: Settings, store: PixelStore, subject: Subject, plan: Plan) -> dict[str, Any]:
    """`settings` are the classic workload's. The cases take turns at training one model."""
    log.info("Timing the hash model.")
    settings = settings.changed(model="hash", lrate=HASH_RATE, N_iters=10**9)
    model, usual = HashModel(settings), torch.get_num_threads()
    model.subject = subject
    stepper = _stepper(model, settings, store, {})
    for step in range(plan.after):
        stepper.step(step, 0)
    default, step = stepper.backend, plan.after

    cases = {"reference": ("reference", usual), "default": ("auto", usual)}
    if default.device.type == "cpu" and usual > 1:
        cases["one_thread"] = "auto", 1
    meters, runs = {name: Meter() for name in cases}, {}
    for name, (backend, threads) in list(cases.items()) * plan.turns:
        with _threads(threads):
            stepper = _stepper(model, settings.changed(backend=backend), store, stepper.state())
            for _ in range(1 if default.device.type == "cpu" else _CARD_WARM_UP):  # fills the caches
                stepper.step(step, 0)
                step += 1
            end = time.perf_counter() + plan.seconds
            while not meters[name].steps or time.perf_counter() < end:
                meters[name].add(*timed_step(stepper, step, 0))
                step += 1
        runs[name] = {"backend": stepper.backend.description, "threads": threads}
    figures = {name: meter.take() for name, meter in meters.items()}
    timed = {
        name: runs[name]
        | {"first_step": plan.after + 1, "last_step": step, "step_s": 1 / rates["iters_per_s"], **rates}
        | {"speedup": rates["samples_per_s"] / figures["reference"]["samples_per_s"]}
        for name, rates in figures.items()
    }
    camera = store.cameras[0]
    render = {
        "width": camera.width,
        "height": camera.height,
        "seconds": _render_s(Renderer(model, default), store),
    }
    return {"runs": timed, "render": render}


def _stepper(
    model: HashModel, settings: Settings, store: PixelStore, state: dict[str, torch.Tensor]
) -> HashStepper:
    stepper = HashStepper(model, model.prepare(settings.compute, training=True), store, settings)
    stepper.start(state)
    return stepper


def _render_s(renderer: Renderer, store: PixelStore) -> float:
    renderer.image(store.cameras[0])
    start = time.perf_counter()
    for _ in range(_RENDERS):
        renderer.image(store.cameras[0])
    return (time.perf_counter() - start) / _RENDERS


@contextmanager
def _threads(count: int) -> Iterator[None]:
    usual = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(usual)
