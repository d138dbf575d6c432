"""The PTX that Triton compiles for each kind of GPU, run in an emulator, and the machine code made from it."""

import pytest
import torch

from tests.cuda.test_kernels import NAMES

pytestmark = [pytest.mark.ptx, pytest.mark.extra("triton")]

DTYPES = {75: torch.float16, 86: torch.bfloat16, 90: torch.bfloat16}  # as `--precision auto` chooses


@pytest.fixture
def emulated(in_emulator):
    """Calls a function of `emulation` on an emulated GPU, and fails on a race or on unsound machine code."""
    from tests.cuda import emulation

    def call(capability, name, *arguments):
        result, faults = in_emulator(capability, emulation.faults, getattr(emulation, name), *arguments)
        assert not faults
        return result

    return call


@pytest.mark.parametrize(
    ("capability", "model", "name"),
    [
        pytest.param(capability, model, name, id=f"sm_{capability}-{model}-{name}")
        for capability in DTYPES
        for model, name in NAMES
        if (capability, name) != (75, "the small network")  # which is cuBLAS there
    ],
)
def test_each_kernel_agrees_with_its_twin(emulated, capability, model, name):
    emulated(capability, "check", model, name, DTYPES[capability])


def test_the_products_of_sm_90_in_float16(emulated):
    for name in ("the small network", "choosing samples", "the estimator"):
        emulated(90, "check", "hash", name, torch.float16)


def test_a_users_own_kernel_keeps_the_instructions_of_sm_90(emulated):
    ptx, environment_changed = emulated(90, "users_kernel")
    assert "wgmma" in ptx and not environment_changed


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("precision", "tolerances"),
    [("bf16", (1e-3, 0.1, 0.5)), ("fp32", (1e-5, 1e-3, 0.02))],
    ids=["bf16", "fp32"],
)
@pytest.mark.parametrize(
    "flags", [{"N_rand": 64}, {"model": "hash", "hash_bits": 14, "batch_samples": 1024}], ids=["nerf", "hash"]
)
def test_steps_on_easyship_agree_with_the_reference_on_sm_90(
    emulated, real_data, flags, precision, tolerances, record_property
):
    flags = flags | {"datadir": str(real_data / "Easyship"), "precision": precision}
    errors = emulated(90, "steps_beside_the_reference", flags, 3)
    if (flags.get("model"), precision) == ("hash", "fp32"):
        # RMSprop gives an entry a whole step however small its gradient, so a few entries decide this error.
        tolerances = *tolerances[:2], 0.05
    figures = "loss {:.1e}, gradients {:.1e}, update {:.1e}".format(*errors)
    record_property(
        "summary", f"{flags.get('model', 'nerf')} in {precision} on Easyship, relative errors: {figures}"
    )
    assert all(error < most for error, most in zip(errors, tolerances, strict=True)), figures
