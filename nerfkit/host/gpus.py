"""Which of this machine's CUDA GPUs torch can use, and so what `--device auto` means."""

import functools
import logging
import warnings

import torch

from nerfkit.watch.install import no_kernels_text, torch_advice, unused_gpu_findings
from nerfkit.watch.install.architectures import Capability, has_kernels
from nerfkit.watch.sensors import Sensors

log = logging.getLogger(__name__)


def uses_cuda(device: str) -> bool:
    """Tell whether this setting of `--device` leads to a CUDA GPU on this machine."""
    return device.startswith(("auto", "cuda")) and bool(usable_gpus())


def usable_gpus() -> list[int]:
    """Return the indices of the GPUs that torch both sees and has kernels for. No CUDA context is made."""
    capabilities = _capabilities()
    if torch.version.cuda is None:  # ROCm's GPUs are `cuda` too, and their architectures follow other rules
        return list(range(len(capabilities)))
    architectures = torch.cuda.get_arch_list()
    cuda = torch.version.cuda
    return [index for index, gpu in enumerate(capabilities) if has_kernels(architectures, cuda, gpu)]


def why_no_gpu() -> str:
    """Explain briefly why `usable_gpus` is empty."""
    if torch.cuda.is_available():
        return "this build of torch has no kernels for the GPU"
    return "torch sees no CUDA GPU" if torch.version.cuda else "this build of torch has no CUDA"


def gpu_faults(index: int | None = None) -> list[str]:
    """Return what keeps torch from using one GPU, or any, each with its remedy. A machine with no GPU has no faults."""
    if not torch.cuda.is_available():
        return [str(found) for found in unused_gpu_findings()]
    capabilities = _capabilities()
    if index is None:
        index = capabilities.index(max(capabilities))
    name = f"cuda:{index}, {torch.cuda.get_device_name(index)}"
    text = no_kernels_text(torch.__version__, str(torch.version.cuda), name, capabilities[index])
    return [f"{text} {torch_advice(Sensors().wait_for_driver().cuda_major, capabilities[index])}"]


@functools.cache
def warn_of_unused_gpu() -> None:
    """Say why a GPU is left idle, and what to do about it, once in a process."""
    for fault in gpu_faults():
        log.warning("%s", fault)


def _capabilities() -> list[Capability]:
    if not torch.cuda.is_available():
        return []
    with warnings.catch_warnings():
        # torch warns here of a GPU that it has no machine code for, at length, and even if its PTX will do.
        warnings.filterwarnings("ignore", category=UserWarning, module=r"torch\.cuda")
        return [torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count())]
