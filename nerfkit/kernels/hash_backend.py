"""Which of the hash model's kernels run."""

import dataclasses
import math

import numpy as np
import torch

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.rays import Rays, camera_table
from nerfkit.config.settings import ComputeSettings
from nerfkit.host.team import Team
from nerfkit.kernels.backend import Backend, best_precision, licensed
from nerfkit.kernels.devices import choose_device, has_precision, open_device, synchronize
from nerfkit.kernels.hash_types import (
    FEATURES,
    LEVELS,
    WEIGHTS,
    Deck,
    Draw,
    HashNet,
    Ledger,
    Marching,
    Pictures,
    Rates,
    Source,
)
from nerfkit.kernels.reference.network import shade
from nerfkit.kernels.room import Room
from nerfkit.kernels.trust import Exam
from nerfkit.kernels.types import Work

_RAY_BYTES, _SAMPLE_BYTES = 32_768, 2048  # of plain torch, which needs the most


def choose_hash_backend(compute: ComputeSettings, training: bool, team: Team | None = None) -> Backend:
    """With the kernels for rendering, and for `training` if asked, compiled or loaded."""
    team, is_reference = team or Team(), compute.backend == "reference"
    device, place = choose_device(compute.device, team.local_rank)
    precision, note = (compute.precision, "")
    if precision == "auto":
        precision, note = team.poll(best_precision(device) if device.type == "cuda" else ("fp32", ""))[0]
    elif device.type == "cuda" and not has_precision(device, precision):
        precision, note = "fp16", " with loss scaling (this card has no bfloat16)"
    licence, uses_triton = (None, False) if is_reference else licensed(device, Exam("hash", precision), team)
    name = "Triton kernels"
    if not uses_triton:
        name = (
            "reference backend"
            if is_reference
            else "Numba kernels"
            if device.type == "cpu"
            else "plain torch"
        )
        is_granted = compute.precision in ("auto", "fp32")
        precision = "fp32"
        note = "" if is_granted else f" (here the hash model has no {compute.precision} path)"
    open_device(device, make_current=training)
    room = Room.fitted(compute, device, _RAY_BYTES, _SAMPLE_BYTES)
    description = f"{place}, {name}, {precision}{note}"
    backend = Backend(device, precision, is_reference, description, room, shade, team, licence, uses_triton)
    if not uses_triton:  # whose exam has compiled them
        _warm_up(dataclasses.replace(backend, team=Team()), training, in_stages=team.size > 1)
    return backend


def _warm_up(backend: Backend, training: bool, in_stages: bool) -> None:
    """Run every kernel on a model of one cell, so that no clock counts the compiling."""

    def ones(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.ones(shape, dtype=dtype, device=backend.device)

    hashing = ones(LEVELS, 5, dtype=torch.int32) * 31
    tracer, work = backend.tracer(HashNet(ones(33, FEATURES), ones(WEIGHTS), ones(LEVELS), hashing)), Work()
    tracer.enter(
        ones(1, 1, 1, dtype=torch.bool), Marching((0.0, 0.0, 0.0), 2.0, 0.0, 1.0, 1.0, 1.0, 0.1, 0.1)
    )
    tracer.render(Rays(ones(1, 3), ones(1, 3)), 1.0, work)
    if training:
        tile = torch.zeros(1, 3, dtype=torch.int32)
        camera = camera_table([Camera.with_fov(np.eye(3, 4), 90, 1, 1)]).float()
        pictures = Pictures(
            torch.ones(1, 4).byte(), torch.ones(0).bool(), torch.zeros(1).long(), tile, 1, camera, 1.0
        )
        tracer.logits(ones(1, 3), work)
        source = Source(pictures, Deck(tile[0], torch.ones(1), torch.ones(1), torch.ones(1)))
        ledger = Ledger(
            ones(33, 2, FEATURES),
            ones(2, WEIGHTS),
            ones(1, 1, 1, dtype=torch.uint8),
            torch.zeros(0, 6).double(),
        )
        tracer.learn(
            source, ledger, Draw(0, 1, 1.0, 0.0), Rates(1.0, 1.0, clip=1.0 if in_stages else math.inf), work
        )
    synchronize(backend.device)
