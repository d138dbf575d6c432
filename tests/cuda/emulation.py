"""What runs in a process whose Triton kernels are compiled for a GPU, and then run by the PTX emulator.

That takes a process of its own, since the other tests have Triton interpret its kernels.
"""

import os
from unittest import mock

import torch
import triton
import triton.language as tl

from nerfkit.compute import devices
from nerfkit.compute.self_test import verdict as self_test
from nerfkit.data.pixels import PixelStore
from nerfkit.models.registry import new_model
from nerfkit.runs.resolve import resolve
from nerfkit.training.start import starting_point
from nerfkit.training.trainer import Trainer
from tests.cuda import ptx
from tests.cuda.models import checks_of
from tests.helpers import flat_weights, mean_gradient, relative_error


def install(capability):
    from nerfkit.compute import triton_language as language

    ptx.install(capability)
    torch.use_deterministic_algorithms(True)  # torch.empty then holds NaNs, so an unwritten output shows
    language.has_tensor_cores = lambda device: capability >= 80


def faults(function, *arguments):
    """Calls it. Returns its result, and the races and the unwritten registers of the kernels that it launched."""
    ptx.NOTES.clear()
    ptx.COMPILED.clear()
    result = function(*arguments)
    assert ptx.COMPILED, "no kernel was launched"
    return result, [note for note in ptx.NOTES if note.endswith("race")] + ptx.unwritten_registers()


def check(model, name, dtype):
    from nerfkit.compute.self_test.checks import CheckSetup
    from nerfkit.compute.self_test.runner import run_check

    run_check(checks_of(model)[name], CheckSetup(torch.device("cpu"), dtype, 0, (64, 128)))


@triton.jit
def _square(matrix, out):
    places = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    tl.store(out + places, tl.dot(tl.load(matrix + places), tl.load(matrix + places)))


def users_kernel():
    """The PTX of a kernel that is not nerfkit's, compiled after nerfkit's, and whether the environment has changed."""
    before = dict(os.environ)
    check("hash", "the small network", torch.bfloat16)
    compiled = _square[(1,)](torch.ones(64, 64).bfloat16(), torch.zeros(64, 64))
    return compiled.asm["ptx"], dict(os.environ) != before


def steps_beside_the_reference(flags, count):
    """Take steps of the Easyship config on the Triton kernels, and each again in float32 on the reference backend.

    Returns the relative errors of the first step's loss, of the mean gradients and of the weights' movement.
    """
    start, scene = starting_point(resolve("easyship", flags | {"device": "cpu"}), None)
    store = PixelStore(scene.splits["train"], white=True)

    def started(occupancy=None, **changes):
        model = new_model(settings := start.settings.changed(**changes))
        model.subject, model.occupancy = start.model.subject, occupancy
        model.prepare(settings.compute, True)
        return Trainer(model, store, {})

    with (
        mock.patch.object(devices, "runs_triton", lambda device: True),
        mock.patch.object(self_test, "_examine", lambda device, config: (None, False)),
    ):
        ours = started()
    is_hash = start.settings.model == "hash"
    theirs = started(None if is_hash else ours.model.occupancy, backend="reference", precision="fp32")
    assert ours.backend.uses_triton and theirs.backend.is_reference

    losses, movements = ([], []), ([], [])
    for step in range(count):
        # Adam's first steps follow each gradient's sign, so a rounding error would otherwise grow from step to step.
        for target, source in zip(theirs.model.parameters(), ours.model.parameters(), strict=True):
            target.detach().copy_(source.detach())
        for trainer, loss, movement in zip((ours, theirs), losses, movements, strict=True):
            if is_hash:
                trainer.schedule.samples_per_ray = 4.0  # a GPU's late counts would give it other batches
            before = flat_weights(trainer.model)
            loss.append(trainer.step(step, 0).mse)
            movement.append(flat_weights(trainer.model) - before)
    # A GPU reports its losses late, so only the first is compared.
    pairs = [loss[0] for loss in losses], map(mean_gradient, (ours, theirs)), map(sum, movements)
    return [relative_error(*pair) for pair in pairs]
