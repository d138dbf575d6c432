import importlib.util
import multiprocessing
import os
import subprocess
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import pytest

from nerfkit.compute import devices
from nerfkit.compute.self_test import verdict as self_test
from nerfkit.data.pixels import PixelStore
from tests.cuda.spies import hasten_interpreter, run_self_test_here
from tests.helpers import tiny


@pytest.fixture(autouse=True)
def _own_verdicts(monkeypatch, tmp_path):
    monkeypatch.setattr(self_test, "cache_dir", lambda: tmp_path)
    monkeypatch.setattr("nerfkit.cli.doctor.cache_dir", lambda: tmp_path)


@pytest.fixture(autouse=True)
def _quick_interpreter(monkeypatch):
    if importlib.util.find_spec("triton"):
        hasten_interpreter(monkeypatch)


@pytest.fixture
def interpreter(monkeypatch):
    """Make the CPU stand in for a GPU."""
    if not os.environ.get("TRITON_INTERPRET"):
        pytest.skip("needs Triton's interpreter, which is not used where there is a GPU")
    monkeypatch.setattr(devices, "runs_triton", lambda device: True)


@pytest.fixture
def tested_gpu(interpreter, monkeypatch):
    """Make the CPU stand in for a GPU that has passed its self-test."""
    monkeypatch.setattr(self_test, "_examine", lambda device, config: (None, True))


@pytest.fixture
def self_tests(interpreter, monkeypatch, capsys):
    """Run the self-tests in this process, where a test can break a kernel. Returns the list of their commands."""
    commands = []

    def run(command, **options):
        commands.append(command)
        return run_self_test_here(command, capsys)

    fake = SimpleNamespace(run=run, TimeoutExpired=subprocess.TimeoutExpired)
    monkeypatch.setattr(self_test, "subprocess", fake)
    return commands


@pytest.fixture(scope="session")
def store():
    return PixelStore(tiny().splits["train"], white=True)


@pytest.fixture(scope="module")
def in_emulator():
    """Calls a function in a process whose kernels compile for a compute capability, and run in the PTX emulator."""
    from tests.cuda import emulation

    processes = {}

    def call(capability, function, *arguments):
        if capability not in processes:
            spawn = multiprocessing.get_context("spawn")
            processes[capability] = ProcessPoolExecutor(1, spawn, emulation.install, (capability,))
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("TRITON_INTERPRET", raising=False)
            future = processes[capability].submit(function, *arguments)
        return future.result()

    yield call
    for process in processes.values():
        process.shutdown()
