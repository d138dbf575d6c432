"""Each kernel against its plain twin, on small and awkward inputs. A GPU must pass before it is trusted."""

from collections.abc import Callable

import torch

from nerfkit.kernels import self_test as names
from nerfkit.kernels.cuda.checks import hashgrid, nerf, passes
from nerfkit.kernels.cuda.checks.faults import is_kernel_fault
from nerfkit.kernels.cuda.checks.inputs import CheckSetup, Disagreement
from nerfkit.kernels.devices import DTYPES, synchronize
from nerfkit.kernels.self_test import CHECKING, SelfTestConfig

Check = Callable[[CheckSetup], None]

CHECKS: dict[str, dict[str, Check]] = {
    "hash": {
        names.PIXELS: passes.check_pixels,
        "marching": hashgrid.check_marching,
        "the hash encoding": hashgrid.check_encoding,
        names.NETWORK: hashgrid.check_network,
        "choosing samples": hashgrid.check_choosing,
        "compositing": hashgrid.check_compositing,
        "the estimator": hashgrid.check_estimator,
        names.RMSPROP: passes.check_rmsprop,
        "a whole pass": passes.check_hash_pass,
    },
    "nerf": {
        names.PIXELS: passes.check_pixels,
        names.LOOKUP: nerf.check_lookup,
        "packing samples": nerf.check_packing,
        names.RESAMPLING: nerf.check_resampling,
        names.ENCODING: nerf.check_encoding,
        names.RELU: nerf.check_relu,
        "compositing": nerf.check_compositing,
        "a whole pass": passes.check_nerf_pass,
    },
}


def run_check(check: Check, setup: CheckSetup) -> None:
    """Run one check from its seed. It raises Disagreement, or whatever the kernel's compiler or the GPU does."""
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
        torch.default_generator.manual_seed(setup.seed)
        check(setup)


def self_test(
    device: torch.device, config: SelfTestConfig, announce: Callable[[str], None]
) -> tuple[str | None, bool]:
    """Run a model's checks. Returns the first problem, if any, and whether the result is about the kernels."""
    for name, check in CHECKS[config.model].items():
        if name in config.replaced:
            continue
        announce(f"{CHECKING} {name}")
        try:
            run_check(check, CheckSetup(device, DTYPES[config.precision], 0, *config[2:]))
            synchronize(device)
        except Exception as error:
            fault = "disagrees with its plain twin" if isinstance(error, Disagreement) else "failed"
            problem = " ".join(f"{name} {fault} ({type(error).__name__}: {error})".split())
            return problem, is_kernel_fault(error)
    return None, True
