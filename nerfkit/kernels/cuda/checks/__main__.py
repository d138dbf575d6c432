"""The process that `trust` starts. Its last line says what it was doing, or what went wrong."""

import json
import sys

import torch

from nerfkit.kernels.cuda.checks import CHECKS, run_check
from nerfkit.kernels.cuda.checks.trial import Disagreement, Trial
from nerfkit.kernels.devices import DTYPES, synchronize
from nerfkit.kernels.room import is_out_of_memory
from nerfkit.kernels.trust import BUSY, Exam


def main(device: torch.device, exam: Exam) -> int:
    for name, check in CHECKS[exam.model].items():
        print(f"the check of {name}", flush=True)
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            run_check(check, Trial(device, DTYPES[exam.precision], 0, exam.samples, exam.added))
            synchronize(device)
        except Exception as error:
            fault = "disagrees with its plain twin" if isinstance(error, Disagreement) else "failed"
            print(*f"{name} {fault} ({type(error).__name__}: {error})".split(), flush=True)
            return BUSY if is_out_of_memory(error) else 1
    return 0


if __name__ == "__main__":
    sys.exit(main(torch.device(sys.argv[1]), Exam(*json.loads(sys.argv[2]))))
