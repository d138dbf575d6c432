"""Faults in the installation, found without importing torch."""

import importlib.util
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from nerfkit.watch.findings import CRITICAL, INFO, WARNING, Finding, finding
from nerfkit.watch.nvml import Driver

_GET_TORCH = "https://pytorch.org/get-started/locally/"
_OLDEST_FOR_CUDA_13 = (7, 5)


class TorchBuild(NamedTuple):
    version: str
    cuda: str | None


def torch_build() -> TorchBuild | None:
    """From the text of `torch/version.py`. None if torch is not installed."""
    spec = importlib.util.find_spec("torch")
    if (
        spec is None
        or spec.origin is None
        or not (path := Path(spec.origin).with_name("version.py")).is_file()
    ):
        return None
    values = dict(re.findall(r"(?m)^(__version__|cuda)\b[^=\n]*= *['\"]([^'\"]+)", path.read_text()))
    return TorchBuild(values.get("__version__", "unknown"), values.get("cuda"))


def install_findings(
    driver: Driver, build: TorchBuild | None, capabilities: Sequence[tuple[int, int] | None]
) -> Iterator[Finding]:
    if driver.broken:
        advice = "After a driver update, reboot. In a container, start it again with access to the GPU."
        yield finding("install", WARNING, None, f"{driver.problem}.", advice)
    if build is None:
        yield finding("install", CRITICAL, None, "torch is not installed.", f"Install it: {_GET_TORCH}")
    if build is None or not driver.cards:
        return
    if build.cuda is None:
        text = f"torch {build.version} is built without CUDA, so training cannot use the GPU."
        yield finding("install", WARNING, None, text, f"Install a CUDA build of torch: {_GET_TORCH}")
        return
    major = int(build.cuda.partition(".")[0])
    if driver.cuda_major and major > driver.cuda_major:
        text = f"torch is built for CUDA {build.cuda}, and driver {driver.version} runs only CUDA {driver.cuda_major}."
        yield finding(
            "install",
            WARNING,
            None,
            text,
            f"Update the driver, or install a torch built for CUDA {driver.cuda_major}.",
        )
    for index, capability in enumerate(capabilities):
        if major >= 13 and capability and capability < _OLDEST_FOR_CUDA_13:
            text = f"CUDA 13 has dropped GPU {index}'s compute capability {capability[0]}.{capability[1]}."
            yield finding("install", WARNING, index, text, "Install a torch built for CUDA 12.6.")
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1"):
        yield finding(
            "install",
            INFO,
            None,
            "CUDA_VISIBLE_DEVICES hides every GPU from torch.",
            "Unset it to train on one.",
        )
