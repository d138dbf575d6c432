"""Choosing a device, and what it can do."""

import torch

from nerfkit.errors import InputError
from nerfkit.host.process import cpu_name
from nerfkit.host.threads import thread_count

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# The names are those of `torch.cpu.get_capabilities`, on x86 and on Arm.
_CPU_FEATURES = {
    "bf16": ("avx512_bf16", "amx_bf16", "bf16"),
    "fp16": ("avx512_fp16", "amx_fp16", "fp16_arith"),
}


def choose_device(name: str, local_rank: int = 0, make_current: bool = False) -> tuple[torch.device, str]:
    """The device, and a description that gives the reason if the choice was ours. A rank has the card of its number."""
    reason = ""
    if name == "auto":
        name, reason = ("cuda", "") if torch.cuda.is_available() else ("cpu", f"; {_why_no_cuda()}")
    try:
        device = torch.device(name)
    except RuntimeError:
        device = torch.device("meta")
    if device.type == "cpu":
        return torch.device("cpu"), f"cpu ({hardware_name(device)}{reason})"
    if device.type == "cuda":
        if not torch.cuda.is_available():
            raise InputError(f"device {name}: {_why_no_cuda()}")
        device = torch.device("cuda", (device.index or 0) + local_rank)
        if device.index >= torch.cuda.device_count():
            raise InputError(f"device {device}: torch sees only {torch.cuda.device_count()} CUDA cards")
        if make_current:  # Triton, graphs and NCCL all use the current card
            torch.cuda.set_device(device)
        return device, f"{device} ({hardware_name(device)})"
    if device.type == "mps" and torch.backends.mps.is_available():
        return device, "mps"
    raise InputError(f"device {name}: not available here. Use auto, cpu, cuda, cuda:N or mps")


def hardware_name(device: torch.device) -> str:
    if device.type == "cpu":
        return f"{cpu_name()}, {thread_count()} threads"
    return torch.cuda.get_device_name(device) if device.type == "cuda" else cpu_name()


def has_precision(device: torch.device, precision: str) -> bool:
    """Whether the hardware multiplies in it natively."""
    if precision == "fp32":
        return True
    if device.type == "cpu":
        features = torch.cpu.get_capabilities()
        return torch.backends.mkldnn.is_available() and any(map(features.get, _CPU_FEATURES[precision]))
    return precision == "fp16" or (device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def _why_no_cuda() -> str:
    return "torch sees no CUDA card" if torch.version.cuda else "this build of torch has no CUDA"
