"""Choosing a device, and what it can do."""

import torch

from nerfkit.errors import InputError, RunError
from nerfkit.host.gpus import gpu_faults, usable_gpus, uses_cuda, warn_of_unused_gpu, why_no_gpu
from nerfkit.host.process import cpu_name
from nerfkit.host.threads import thread_count

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# The names are those of `torch.cpu.get_capabilities`, on x86 and on Arm.
_CPU_FEATURES = {
    "bf16": ("avx512_bf16", "amx_bf16", "bf16"),
    "fp16": ("avx512_fp16", "amx_fp16", "fp16_arith"),
}


def choose_device(name: str, local_rank: int = 0) -> tuple[torch.device, str]:
    """Return the device, and a description that gives the reason if the choice was automatic.

    Rank N gets the Nth GPU. No CUDA context is made until `open_device`.
    """
    if name == "auto" and not uses_cuda(name):
        warn_of_unused_gpu()
        device = torch.device("cpu")
        return device, f"cpu ({hardware_name(device)}; {why_no_gpu()})"
    try:
        device = torch.device("cuda" if name == "auto" else name)
    except RuntimeError:
        device = torch.device("meta")
    if device.type == "cpu":
        return torch.device("cpu"), f"cpu ({hardware_name(device)})"
    if device.type == "cuda":
        return _choose_gpu(device, local_rank)
    if device.type == "mps" and torch.backends.mps.is_available():
        return device, "mps"
    raise InputError(f"device {name}: not available here. Use auto, cpu, cuda, cuda:N or mps")


def _choose_gpu(asked: torch.device, local_rank: int) -> tuple[torch.device, str]:
    """`cuda` skips the GPUs that torch has no kernels for, and `cuda:N` means exactly that GPU."""
    usable = usable_gpus()
    if not torch.cuda.is_available() or (asked.index is None and not usable):
        raise InputError(". ".join([f"device {asked}: {why_no_gpu()}", *gpu_faults()]))
    count = torch.cuda.device_count()
    unusable = [index for index in range(count) if index not in usable]
    candidates = usable + unusable if asked.index is None else list(range(asked.index, count))
    if local_rank >= len(candidates):
        raise InputError(f"device cuda:{(asked.index or 0) + local_rank}: torch sees only {count} CUDA GPUs")
    device = torch.device("cuda", candidates[local_rank])
    if device.index in unusable:
        raise InputError(" ".join([f"device {device}:", *gpu_faults(device.index)]))
    skipped = ", ".join(f"cuda:{index}" for index in unusable if asked.index is None)
    reason = f"; this build of torch has no kernels for {skipped}" if skipped else ""
    return device, f"{device} ({hardware_name(device)}{reason})"


def open_device(device: torch.device, make_current: bool) -> None:
    """Make this process's CUDA context on a GPU. Triton, graphs and NCCL all use the current one."""
    if device.type != "cuda":
        return
    try:
        if make_current:
            torch.cuda.set_device(device)
        torch.cuda.mem_get_info(device)
    except RuntimeError as error:
        if not is_taken(error):
            raise
        raise RunError(
            f"device {device} is busy or unavailable. In exclusive-process mode a GPU admits one program at a time: "
            "`nvidia-smi` shows the mode and that program. Wait for it, or choose another --device"
        ) from None


def is_taken(error: BaseException) -> bool:
    """Return whether CUDA has refused this process a context, as it does when another holds a GPU exclusively."""
    return "busy or unavailable" in str(error)


def hardware_name(device: torch.device) -> str:
    if device.type == "cpu":
        return f"{cpu_name()}, {thread_count()} threads"
    return torch.cuda.get_device_name(device) if device.type == "cuda" else cpu_name()


def has_precision(device: torch.device, precision: str) -> bool:
    """Return whether the device multiplies in this precision natively."""
    if precision == "fp32":
        return True
    if device.type == "cpu":
        features = torch.cpu.get_capabilities()
        return torch.backends.mkldnn.is_available() and any(map(features.get, _CPU_FEATURES[precision]))
    return precision == "fp16" or (device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8)


def suits_bf16_tiles() -> bool:
    """Return whether the CPU multiplies bfloat16 in its vectors, and has no matrix unit, which only torch can use."""
    features = torch.cpu.get_capabilities()
    return bool(features.get("avx512_bf16")) and not features.get("amx_bf16")


def runs_triton(device: torch.device) -> bool:
    return device.type == "cuda"


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
