"""Each kernel against its plain twin, on small and awkward inputs. A card must pass before it is trusted."""

from collections.abc import Callable

import torch
from triton.compiler.errors import CompilationError
from triton.runtime.errors import InterpreterError, OutOfResources

from nerfkit.kernels.cuda.checks import classic, hashgrid, steps
from nerfkit.kernels.cuda.checks.trial import Disagreement, Trial
from nerfkit.kernels.devices import DTYPES, synchronize
from nerfkit.kernels.trust import CHECKING, Exam

Check = Callable[[Trial], None]

# Errors that only a kernel or a graph can cause. Any other, a failing assembler included, can come from the host: a
# full disk, too little memory, a missing library.
_KERNEL_ERRORS = Disagreement, CompilationError, OutOfResources, InterpreterError
_KERNEL_WORDS = "illegal memory access", "illegal instruction", "misaligned address", "could not be captured"

CHECKS: dict[str, dict[str, Check]] = {
    "hash": {
        "drawing rays": hashgrid.check_drawing,
        "marching": hashgrid.check_marching,
        "the hash encoding": hashgrid.check_encoding,
        "the small network": hashgrid.check_network,
        "choosing samples": hashgrid.check_choosing,
        "compositing": hashgrid.check_compositing,
        "Adam": steps.check_sparse_adam,
        "a whole step": steps.check_hash_step,
    },
    "nerf": {
        "drawing rays": classic.check_drawing,
        "selecting samples": classic.check_selecting,
        "resampling": classic.check_resampling,
        "the positional encoding": classic.check_encoding,
        "compositing": classic.check_compositing,
        "Adam": steps.check_dense_adam,
        "a whole step": steps.check_classic_step,
    },
}


def run_check(check: Check, trial: Trial) -> None:
    """Raises Disagreement, or whatever the kernel's compiler or the card does."""
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
        torch.default_generator.manual_seed(trial.seed)
        check(trial)


def self_test(device: torch.device, exam: Exam, announce: Callable[[str], None]) -> tuple[str | None, bool]:
    """Run a model's checks. Returns the first problem, if any, and whether the result is about the kernels."""
    for name, check in CHECKS[exam.model].items():
        announce(f"{CHECKING} {name}")
        try:
            run_check(check, Trial(device, DTYPES[exam.precision], 0, exam.samples, exam.added))
            synchronize(device)
        except Exception as error:
            fault = "disagrees with its plain twin" if isinstance(error, Disagreement) else "failed"
            problem = " ".join(f"{name} {fault} ({type(error).__name__}: {error})".split())
            return problem, isinstance(error, _KERNEL_ERRORS) or any(map(problem.count, _KERNEL_WORDS))
    return None, True
