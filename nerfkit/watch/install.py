"""Faults in the installation, found without importing torch."""

import importlib.util
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from nerfkit.text import quoted
from nerfkit.watch.findings import CRITICAL, INFO, WARNING, Finding, finding
from nerfkit.watch.nvml import Driver
from nerfkit.watch.sensors import Guard, Sensors

_GET_TORCH = "https://pytorch.org/get-started/locally/"
_OLDEST_FOR_CUDA_13, _NEWEST_FOR_CUDA_12_6 = (7, 5), (9, 0)
_TIMEOUT_S = 5.0


class TorchBuild(NamedTuple):
    version: str
    cuda: str | None


def torch_build() -> TorchBuild | None:
    """Return torch's version and its CUDA version from the text of `torch/version.py`, or None without torch."""
    spec = importlib.util.find_spec("torch")
    if not (spec and spec.origin and (path := Path(spec.origin).with_name("version.py")).is_file()):
        return None
    values = dict(re.findall(r"(?m)^(__version__|cuda)\b[^=\n]*= *['\"]([^'\"]+)", path.read_text()))
    return TorchBuild(values.get("__version__", "unknown"), values.get("cuda"))


def pip_command(arguments: str) -> str:
    """Return a command that installs into this Python's environment, activated or not."""
    python = quoted(sys.executable)
    if python.startswith('"'):  # PowerShell would take that for a string, and cmd.exe does not know its `&`
        python = f"cmd /c call {python}"
    return f"{python} -m pip install {arguments}"


def unused_gpu_findings() -> list[Finding]:
    """Return the faults that keep torch from using this machine's GPU, for a process whose torch sees none."""
    found = install_findings(Sensors().wait_for_driver(), torch_build())
    return [each for each in found if each.severity != INFO]


def install_findings(driver: Driver, build: TorchBuild | None) -> Iterator[Finding]:
    if driver.broken:
        advice = "After a driver update, reboot. In a container, start it again with access to the GPU."
        yield finding("install", WARNING, None, f"{driver.problem}.", advice)
    if build is None:
        yield finding("install", CRITICAL, None, "torch is not installed.", f"Install it: {_GET_TORCH}")
    if build is None or not driver.gpus:
        return
    guard: Guard[list[tuple[int, int] | None]]
    guard = Guard(lambda: [gpu.capability() for gpu in driver.gpus], lambda _: [])
    guard.ask()
    capabilities = guard.answer(_TIMEOUT_S)
    advice = _torch_advice(driver.cuda_major, [each for each in capabilities if each])
    if build.cuda is None:
        text = f"torch {build.version} is built without CUDA, so training cannot use the GPU."
        yield finding("install", WARNING, None, text, advice)
        return
    major = int(build.cuda.partition(".")[0])
    if driver.cuda_major and major > driver.cuda_major:
        text = f"torch is built for CUDA {build.cuda}, and driver {driver.version} runs only CUDA {driver.cuda_major}."
        yield finding("install", WARNING, None, text, advice)
    for index, capability in enumerate(capabilities):
        if major >= 13 and capability and capability < _OLDEST_FOR_CUDA_13:
            text = f"CUDA 13 has dropped GPU {index}'s compute capability {capability[0]}.{capability[1]}."
            yield finding("install", WARNING, index, text, advice)
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1"):
        text = "CUDA_VISIBLE_DEVICES hides every GPU from torch."
        yield finding("install", INFO, None, text, "Unset it to train on one.")


def _torch_advice(driver_cuda: int | None, capabilities: Sequence[tuple[int, int]]) -> str:
    """Say how to get a torch that runs on this driver and these GPUs. PyPI's has no CUDA on Windows."""
    driver_cuda = driver_cuda or 13
    is_old = any(each < _OLDEST_FOR_CUDA_13 for each in capabilities)
    is_new = any(each > _NEWEST_FOR_CUDA_12_6 for each in capabilities)
    cuda = 12 if is_old or (driver_cuda == 12 and not is_new) else 13
    index = f"https://download.pytorch.org/whl/{'cu126' if cuda == 12 else 'cu130'}"
    command = pip_command(f"--force-reinstall torch --index-url {index}")
    first = "Update the driver, and install" if driver_cuda < cuda else "Install"
    return f"{first} a torch built for CUDA {cuda} with `{command}`."
