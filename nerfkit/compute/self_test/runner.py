"""Running a model's checks. Importing this needs Triton."""

import importlib
from collections.abc import Callable

import torch

from nerfkit.compute.devices import DTYPES, synchronize
from nerfkit.compute.self_test.checks import CHECKING, CheckSetup, Disagreement, SelfTestConfig
from nerfkit.compute.self_test.faults import is_kernel_fault


def run_check(check: Callable[[CheckSetup], None], setup: CheckSetup) -> None:
    """Run one check from its seed. It raises Disagreement, or whatever the kernel's compiler or the GPU does."""
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
        torch.default_generator.manual_seed(setup.seed)
        check(setup)


def run_checks(
    device: torch.device, config: SelfTestConfig, announce: Callable[[str], None]
) -> tuple[str | None, bool]:
    """Run a model's checks. Returns the first problem, if any, and whether the result is about the kernels."""
    for name, check in importlib.import_module(config.checks).CHECKS.items():
        if name in config.replaced:
            continue
        announce(f"{CHECKING} {name}")
        try:
            run_check(check, CheckSetup(device, DTYPES[config.precision], 0, config.sizes, config.replaced))
            synchronize(device)
        except Exception as error:
            fault = "disagrees with its plain twin" if isinstance(error, Disagreement) else "failed"
            problem = " ".join(f"{name} {fault} ({type(error).__name__}: {error})".split())
            return problem, is_kernel_fault(error)
    return None, True
