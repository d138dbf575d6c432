"""Faults of the host are named with their remedy, and never become a lasting verdict on the kernels."""

import json
import logging
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from nerfkit.compute import devices
from nerfkit.compute.backend import choose_backend
from nerfkit.compute.devices import runs_triton
from nerfkit.compute.self_test import verdict as self_test
from nerfkit.compute.self_test.verdict import SelfTest
from nerfkit.config.settings import ComputeSettings
from nerfkit.errors import RunError
from tests.cuda.models import SELF_TESTS, requirements_of, use_checks
from tests.cuda.pretend import pretend_gpu
from tests.cuda.spies import run_self_test_here

pytestmark = pytest.mark.extra("triton")

CPU, CONFIG = torch.device("cpu"), SELF_TESTS["nerf"]
TAKEN = "CUDA error: CUDA-capable device(s) is/are busy or unavailable"
# The real self-test, up to Triton's own attempt to build its launcher for a GPU.
WITH_A_DRIVER = """
import sys, torch
from nerfkit.compute.self_test.__main__ import main
from nerfkit.models.hashgrid.kernels.backend import SELF_TEST
from triton.backends.nvidia.driver import CudaDriver
CudaDriver.is_active = staticmethod(lambda: True)
sys.exit(main(torch.device("cuda", 0), SELF_TEST._replace(precision="bf16")))
"""


def is_cached(monkeypatch):
    monkeypatch.setattr(self_test, "_examine", lambda device, config: ("it was tested again", True))
    return "tested again" not in (SelfTest(CPU, CONFIG).warning or "")


@pytest.mark.slow
@pytest.mark.program("gcc")
@pytest.mark.parametrize("missing", ["headers", "compiler"])
def test_triton_cannot_build_its_launcher(monkeypatch, tmp_path, nerfkit, missing):
    compiler = tmp_path / "cc"
    include = sysconfig.get_path("include")  # which this compiler is never told of
    compiler.write_text(f'#!/bin/bash\nexec {shutil.which("gcc")} "${{@/"-I{include}"/-I.}}"\n')
    compiler.chmod(0o755)
    with monkeypatch.context() as patch:
        patch.setattr(self_test, "_COMMAND", (sys.executable, "-c", WITH_A_DRIVER))
        patch.delenv("TRITON_INTERPRET", raising=False)
        patch.delenv("CC", raising=False)
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
        patch.setenv("TRITON_LIBCUDA_PATH", str(tmp_path))
        patch.setenv(*(("CC", str(compiler)) if missing == "headers" else ("PATH", str(tmp_path))))
        warning = SelfTest(CPU, CONFIG).warning
        advice = json.loads(nerfkit("doctor", "--json", status=1).out)["findings"][-1]["advice"]
        assert not is_cached(patch)
    package = f"python3.{sys.version_info.minor}-dev" if missing == "headers" else "build-essential"
    assert f"Install {package} on Debian" in warning and "-fPIC" not in warning
    assert advice.endswith("The next run tries again.")


@pytest.mark.parametrize(
    ("said", "words"),
    [
        ("main.c:4:10: fatal error: 'Python.h' file not found", "Python.h is missing"),
        ("main.c:5: error: include file 'Python.h' not found", "Python.h is missing"),
        ("main.c(5): fatal error C1083: Cannot open include file: 'Python.h': No", "Python.h is missing"),
        ("In file included from Python.h:23:\nfatal error: stdlib.h: No such file", "such file). Install"),
        ("/usr/bin/ld: cannot find -lcuda\ncollect2: error: ld returned 1", "(cannot find -lcuda)"),
        ("AssertionError: libcuda.so cannot found!", "TRITON_LIBCUDA_PATH"),
    ],
)
def test_each_compilers_words(said, words):
    assert words in self_test.build_problem(f"{said}\nmarching failed (CalledProcessError: Command 'cc')")


def test_a_pass_is_not_trusted_where_the_toolchain_differs(monkeypatch):
    monkeypatch.setattr(self_test, "_examine", lambda device, config: (None, True))
    SelfTest(CPU, CONFIG)
    assert is_cached(monkeypatch)
    compiler, has_headers = self_test.toolchain()
    monkeypatch.setattr(self_test, "toolchain", lambda: (compiler, not has_headers))
    assert not is_cached(monkeypatch)


def test_a_verdict_does_not_hold_for_another_assembler(monkeypatch):
    monkeypatch.setattr(self_test, "_examine", lambda device, config: ("ptxas failed", True))
    SelfTest(CPU, CONFIG)
    assert is_cached(monkeypatch)
    monkeypatch.setenv("TRITON_PTXAS_PATH", "/usr/local/cuda/bin/ptxas")
    assert not is_cached(monkeypatch)


@pytest.mark.parametrize(
    ("error", "lasts"),
    [
        (OSError(28, "No space left on device"), False),
        (PermissionError(13, "Permission denied", "/home/.triton"), False),
        (subprocess.CalledProcessError(1, ["gcc", "launcher.c"]), False),
        (torch.OutOfMemoryError("CUDA out of memory"), False),
        (RuntimeError("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED"), False),
        (RuntimeError("CUDA error: uncorrectable ECC error encountered"), False),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), True),
        (RuntimeError("Triton Error [CUDA]: misaligned address"), True),
        (RuntimeError("Triton Error [CUDA]: device kernel image is invalid"), False),
        (RuntimeError("Triton Error [CUDA]: out of memory"), False),
        (RuntimeError("PassManager::run failed"), True),
    ],
    ids=lambda value: str(value)[:30],
)
def test_only_a_verdict_on_the_kernels_is_cached(self_tests, monkeypatch, error, lasts):
    def check(setup):
        raise error

    use_checks(monkeypatch, "nerf", {"marching": check})
    assert f"marching failed ({type(error).__name__}" in SelfTest(CPU, CONFIG).warning
    assert is_cached(monkeypatch) == lasts


@pytest.mark.parametrize(
    ("platform", "python", "command"),
    [
        ("linux", "/a b/python", "'/a b/python' -m pip install triton`"),
        ("win32", r"C:\nerf\.venv\python.exe", r"`C:\nerf\.venv\python.exe -m pip install triton-windows`"),
        ("win32", r"C:\A (x86)\python.exe", r'`cmd /c call "C:\A (x86)\python.exe" -m pip install triton-w'),
    ],
)
def test_the_command_that_installs_triton(monkeypatch, platform, python, command):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        patch.setattr(sys, "executable", python)
        reason = self_test.triton_is_missing()
    assert command in reason


@pytest.fixture
def exclusive(interpreter, monkeypatch, capsys):
    """Yield a pretend GPU that admits one process. `holder` says which has it, and `checked_by` which tested it."""
    gpu, examine = SimpleNamespace(process="parent", holder=None, checked_by=[]), self_test._examine

    def make_context(device=None):
        if gpu.holder not in (None, gpu.process):
            raise RuntimeError(TAKEN)
        gpu.holder = gpu.process
        return 1 << 30, 1 << 30

    def child(command, **options):
        gpu.process = "child"
        done = run_self_test_here(command, capsys)
        gpu.process, gpu.holder = "parent", None if gpu.holder == "child" else gpu.holder
        return done

    def check(setup):
        gpu.checked_by.append(gpu.process)
        assert torch.is_grad_enabled() and torch.rand(1) < 1

    monkeypatch.setattr(devices, "runs_triton", runs_triton)
    fake = SimpleNamespace(run=child, TimeoutExpired=subprocess.TimeoutExpired)
    monkeypatch.setattr(self_test, "subprocess", fake)
    for model in SELF_TESTS:
        use_checks(monkeypatch, model, {"marching": check})
    with pretend_gpu(monkeypatch, capability=(9, 0)):
        monkeypatch.setattr(self_test, "_examine", examine)
        for name in ("set_device", "mem_get_info", "synchronize", "Stream"):
            monkeypatch.setattr(torch.cuda, name, make_context)
        yield gpu


def choose(kernels="hash"):
    return choose_backend(ComputeSettings(device="cuda"), requirements_of(kernels), training=True)


@pytest.mark.parametrize("kernels", ["nerf", "hash"])
@pytest.mark.parametrize(("holder", "checker"), [(None, "child"), ("parent", "parent")])
def test_a_gpu_in_exclusive_process_mode_gets_the_kernels(exclusive, caplog, kernels, holder, checker):
    exclusive.holder, seed = holder, torch.get_rng_state()
    with torch.no_grad():
        assert choose(kernels).uses_triton
    assert exclusive.checked_by == [checker] and exclusive.holder == "parent"
    assert torch.equal(torch.get_rng_state(), seed) and ("the checks run here" in caplog.text) == bool(holder)
    assert all(record.levelno < logging.WARNING for record in caplog.records)


def test_a_gpu_that_another_program_holds_is_an_error_and_no_verdict(exclusive, tmp_path):
    for is_tested in (False, True):
        exclusive.holder = "another program"
        with pytest.raises(RunError, match="exclusive-process mode"):
            choose()
        assert bool(list(Path(tmp_path, "verdicts").glob("*.json"))) == is_tested
        exclusive.holder = None
        assert choose().uses_triton
