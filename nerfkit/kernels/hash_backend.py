"""Which of the hash model's kernels run."""

import dataclasses

import numpy as np
import torch

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.rays import Rays, camera_table
from nerfkit.config.settings import ComputeSettings
from nerfkit.kernels.backend import Backend, choose_backend
from nerfkit.kernels.devices import choose_device, synchronize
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
from nerfkit.kernels.types import Work


def choose_hash_backend(compute: ComputeSettings, training: bool) -> Backend:
    """With the kernels for rendering, and for `training` if asked, compiled or loaded."""
    backend = choose_backend(dataclasses.replace(compute, precision="fp32"))
    device, place = choose_device(compute.device)
    name = (
        "reference backend"
        if backend.is_reference
        else "Numba kernels"
        if device.type == "cpu"
        else "plain torch"
    )
    note = (
        "" if compute.precision in ("auto", "fp32") else f" (the hash model has no {compute.precision} path)"
    )
    backend = dataclasses.replace(backend, description=f"{place}, {name}, fp32{note}")
    _warm_up(backend, training)
    return backend


def _warm_up(backend: Backend, training: bool) -> None:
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
        tile, camera = (
            torch.zeros(1, 3, dtype=torch.int32),
            camera_table([Camera.with_fov(np.eye(3, 4), 90, 1, 1)]).float(),
        )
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
        tracer.learn(source, ledger, Draw(0, 1, 1.0, 0.0), Rates(1.0, 1.0), work)
    synchronize(backend.device)
