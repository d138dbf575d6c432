import ctypes
import os
import subprocess
from pathlib import Path

import pynvml
import pytest

from nerfkit.watch import monitor

HEALTHY = {
    "name": "NVIDIA GeForce RTX 3090",
    "temperature": 70,
    "threshold3": 93,
    "clock1": 1905,
    "max_clock1": 2100,
    "reasons": 0x4,
    "fan": 60,
    "power_mw": 340_500,
    "limit_mw": 350_000,
    "busy": 98,
    "used": 6000 << 20,
    "processes": 1,
    "major": 8,
}


@pytest.fixture(scope="session")
def libraries(tmp_path_factory):
    built = {}
    for age, flags in {"old": ["-DOLD"], "new": []}.items():
        built[age] = tmp_path_factory.mktemp(age) / "libnvidia-ml.so.1"
        source = Path(__file__).with_name("nvml_stand_in.c")
        subprocess.run(["cc", "-shared", "-fPIC", "-w", *flags, source, "-o", built[age]], check=True)
    return built


class StandIn:
    """Two healthy GPUs behind the real pynvml, in this process and in its children."""

    def __init__(self, folder, libraries, monkeypatch):
        self._folder = folder
        self._libraries = libraries
        self._monkeypatch = monkeypatch
        folder.mkdir()
        monkeypatch.setenv("STAND_IN", str(folder))
        for gpu in (0, 1):
            self.set(gpu, init=0, uuid=f"GPU-{gpu}{gpu}", **HEALTHY)
        self.install("new", "595.71.05")

    def install(self, age, version):
        self.set(0, driver=version, cuda=11060 if age == "old" else 13020)
        self._monkeypatch.setenv("LD_LIBRARY_PATH", str(self._libraries[age].parent), prepend=os.pathsep)
        self._monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(str(self._libraries[age])))
        self._monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})

    def set(self, gpu, **values):
        """None makes a sensor unsupported."""
        for key, value in values.items():
            path = self._folder / f"{gpu}.{key}"
            if value is None:
                path.unlink(missing_ok=True)
            else:
                (self._folder / "next").write_text(str(value))
                (self._folder / "next").replace(path)


@pytest.fixture
def driver(tmp_path, libraries, monkeypatch):
    return StandIn(tmp_path / "driver", libraries, monkeypatch)


@pytest.fixture
def quick_samples(monkeypatch):
    monkeypatch.setattr(monitor, "INTERVAL_S", 0.1)
