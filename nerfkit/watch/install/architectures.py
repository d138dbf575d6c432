"""Which GPUs a build of torch has kernels for.

An architecture is named as `torch.cuda.get_arch_list` names it: `sm_86` is machine code, and `compute_86` is PTX.
"""

import platform
import re
from collections.abc import Sequence

Capability = tuple[int, int]  # a GPU's compute capability, as (major, minor)

# The architectures in PyTorch's own builds of torch 2.11 to 2.16, by CUDA version. Every 13.x has those of 13.0.
_ON_X86 = {"12.6": "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90"}
_ON_X86 |= dict.fromkeys(("12.8", "12.9", "13.0"), "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120")
_ON_ARM = {
    "12.6": "sm_80 sm_90",
    "12.8": "sm_80 sm_90 sm_100 sm_120",
    "12.9": "sm_80 sm_90 sm_100 sm_120",
    "13.0": "sm_80 sm_90 sm_100 sm_110 sm_120",
}
# Before CUDA 13.2, these Jetsons run only machine code that was compiled for them.
_JETSONS = (5, 3), (6, 2), (7, 2), (8, 7)


def official_build_runs(cuda: str, gpu: Capability) -> bool:
    """Return whether PyTorch's own build for this version of CUDA runs on a GPU."""
    builds = _ON_ARM if platform.machine() == "aarch64" else _ON_X86
    return has_kernels(builds.get("13.0" if cuda.startswith("13.") else cuda, "").split(), cuda, gpu)


def has_kernels(architectures: Sequence[str], cuda: str, gpu: Capability) -> bool:
    """Return whether a build for this version of CUDA runs on a GPU. Unknown architectures count as yes."""
    needs_own_code = gpu in _JETSONS and tuple(map(int, cuda.split("."))) < (13, 2)
    return not architectures or any(_runs_on(name, gpu, needs_own_code) for name in architectures)


def _runs_on(architecture: str, gpu: Capability, needs_own_code: bool) -> bool:
    """Machine code runs on later GPUs of the same major version, and the driver compiles PTX for any later GPU.

    The suffix `a` ties either to one capability, and `f` to one major version.
    """
    if not (match := re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", architecture)):
        return True  # a GPU is not refused over a name that is new to us
    kind, major, minor, suffix = match.groups()
    target = int(major), int(minor)
    if suffix == "a" or (kind == "sm" and needs_own_code):
        return gpu == target
    if suffix == "f" or kind == "sm":
        return gpu >= target and gpu[0] == target[0]
    return gpu >= target
