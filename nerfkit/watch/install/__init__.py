"""Check that torch, the driver and the GPUs fit each other, without importing torch."""

import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from nerfkit.text import quoted
from nerfkit.watch.findings import CRITICAL, INFO, WARNING, Finding, finding
from nerfkit.watch.install.architectures import Capability, official_build_runs
from nerfkit.watch.sensors import Guard, Sensors
from nerfkit.watch.sensors.nvml import Driver

_GET_TORCH = "https://pytorch.org/get-started/locally/"
_OLDEST_FOR_CUDA_13 = 7, 5
_ADVISED_BUILDS = "13.0", "12.6", "13.2"  # by their version of CUDA. The first that fits is advised.
_TIMEOUT_S = 5.0


class TorchBuild(NamedTuple):
    version: str
    cuda: str | None

    def lacks_kernels(self, gpu: Capability) -> bool:
        """Return whether this build surely cannot run on a GPU. Only official builds, like 2.13.0+cu126, are known."""
        if self.cuda is None:
            return False
        if re.search(r"\+cu\d+$", self.version):
            return not official_build_runs(self.cuda, gpu)
        return _major(self.cuda) >= 13 and gpu < _OLDEST_FOR_CUDA_13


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
    guard = Guard[list[Capability | None]](lambda: [gpu.capability() for gpu in driver.gpus], lambda _: [])
    guard.ask()
    capabilities = {index: gpu for index, gpu in enumerate(guard.answer(_TIMEOUT_S)) if gpu}
    # No build has kernels for both the oldest GPUs and the newest, so the advice is for the newest that is here.
    newest = max(capabilities.values(), default=None)
    advice = torch_advice(driver.cuda_major, newest)
    if build.cuda is None:
        text = f"torch {build.version} is built without CUDA, so training cannot use the GPU."
        yield finding("install", WARNING, None, text, advice)
        return
    if driver.cuda_major and _major(build.cuda) > driver.cuda_major:
        text = f"torch is built for CUDA {build.cuda}, and driver {driver.version} runs only CUDA {driver.cuda_major}."
        yield finding("install", WARNING, None, text, advice)
    for index, gpu in capabilities.items():
        if not build.lacks_kernels(gpu):
            continue
        text = no_kernels_text(build.version, build.cuda, f"GPU {index}", gpu)
        if gpu == newest:
            yield finding("install", WARNING, index, text, advice)
        else:
            other = f"This matters only if you want it, and not the newer GPU. {torch_advice(driver.cuda_major, gpu)}"
            yield finding("install", INFO, index, text, other)
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1"):
        text = "CUDA_VISIBLE_DEVICES hides every GPU from torch."
        yield finding("install", INFO, None, text, "Unset it to train on one.")


def no_kernels_text(version: str, cuda: str, name: str, gpu: Capability) -> str:
    return f"torch {version}, built for CUDA {cuda}, has no kernels for {name} (compute capability {gpu[0]}.{gpu[1]})."


def torch_advice(driver_cuda: int | None, gpu: Capability | None) -> str:
    """Say how to get a torch for this driver and GPU. It names an index, as PyPI's torch has no CUDA on Windows."""
    fitting = [cuda for cuda in _ADVISED_BUILDS if gpu is None or official_build_runs(cuda, gpu)]
    if not fitting:
        return f"None of PyTorch's own builds of torch 2.11 to 2.16 runs on that GPU. For others, see {_GET_TORCH}"
    runnable = [cuda for cuda in fitting if driver_cuda is None or _major(cuda) <= driver_cuda]
    cuda = (runnable or fitting)[0]
    index = f"https://download.pytorch.org/whl/cu{cuda.replace('.', '')}"
    command = pip_command(f"--force-reinstall torch --index-url {index}")
    first = "Install" if runnable else "Update the driver, and install"
    return f"{first} a torch built for CUDA {_major(cuda)} with `{command}`."


def _major(cuda: str) -> int:
    return int(cuda.partition(".")[0])
