"""Each kernel against its plain twin, on small and awkward inputs. A card must pass before it is trusted."""

from collections.abc import Callable

import torch

from nerfkit.kernels.cuda.checks import classic, hashgrid, steps
from nerfkit.kernels.cuda.checks.trial import Trial

Check = Callable[[Trial], None]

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
    torch.manual_seed(trial.seed)
    check(trial)
