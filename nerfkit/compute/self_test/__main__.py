"""The process that `SelfTest` starts. Its last line says what it was doing, or what went wrong."""

import functools
import json
import sys

import torch
import triton

from nerfkit.compute.devices import is_taken
from nerfkit.compute.self_test.checks import SelfTestConfig
from nerfkit.compute.self_test.runner import run_checks
from nerfkit.compute.self_test.verdict import GPU_TAKEN, HOST_FAULT, KERNEL_FAULT

say = functools.partial(print, flush=True)


def main(device: torch.device, config: SelfTestConfig) -> int:
    try:
        if device.type == "cuda":
            if not triton.knobs.runtime.interpret:
                say(doing := "building Triton's launcher")
                triton.runtime.driver.active.get_device_interface()  # the first use of the driver builds it
            say(doing := "opening the GPU")
            torch.cuda.set_device(device)
            torch.cuda.mem_get_info(device)
    except Exception as error:
        say(*f"{doing} failed ({type(error).__name__}: {error})".split())
        return GPU_TAKEN if is_taken(error) else HOST_FAULT
    problem, is_about_kernels = run_checks(device, config, say)
    say(problem or "every check passed")
    return 0 if problem is None else KERNEL_FAULT if is_about_kernels else HOST_FAULT


if __name__ == "__main__":
    sys.exit(main(torch.device(sys.argv[1]), SelfTestConfig(*json.loads(sys.argv[2]))))
