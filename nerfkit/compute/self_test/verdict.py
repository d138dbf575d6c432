"""The verdict on whether a model's Triton kernels may run on a GPU, and its cache.

The checks run in a process of their own, so that a crash, a hang or a poisoned CUDA context costs only that process.
A GPU in exclusive-process mode admits one process at a time, so that comes before `open_device`.
"""

import contextlib
import hashlib
import importlib.util
import json
import logging
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch

from nerfkit.compute.devices import hardware_name, open_device
from nerfkit.compute.self_test.checks import CHECKING, SelfTestConfig
from nerfkit.compute.sources import package_digest
from nerfkit.files import cache_dir, write_file
from nerfkit.watch.install import pip_command
from nerfkit.watch.install.self_test_cache import FOLDER, Verdict, packages
from nerfkit.watch.sensors.nvml import open_driver

log = logging.getLogger(__name__)

GPU_TAKEN, KERNEL_FAULT, HOST_FAULT = 69, 70, 75
"""The exit statuses of a self-test that does not pass."""
# The last is Windows' access violation. Other signals come from outside, or from a full disk.
_CRASHES = -signal.SIGSEGV, -signal.SIGABRT, -signal.SIGILL, -signal.SIGFPE, 0xC0000005
_ASSEMBLERS = "TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH"  # which replace Triton's own ptxas
_COMMAND = (sys.executable, "-m", "nerfkit.compute.self_test")
_PATIENCE_S = 900
_MAX_REASON = 300
_PYTHON = f"python{sys.version_info.major}.{sys.version_info.minor}"
_COMPILER = "Install build-essential on Debian or Ubuntu, or gcc on Fedora or RHEL, or name a compiler in CC"


class SelfTest:
    """One GPU's verdict on the kernels for one config. If it has `passed`, all but those `replaced` may run."""

    def __init__(self, device: torch.device, config: SelfTestConfig) -> None:
        self._gpu = hardware_name(device)
        self._key = _key(device, config)
        name = hashlib.sha256(repr((self._gpu, config)).encode()).hexdigest()[:16]
        self._path = cache_dir() / FOLDER / f"{name}.json"
        known = Verdict.read(self._path)
        if known and (known.packages, known.key) == (packages(), self._key):
            self.warning = known.warning
            self.replaced = tuple(known.replaced)
        else:
            self._record(self._test(device, config))
        self.passed = not self.warning or bool(self.replaced)
        if self.warning:
            log.warning("%s", self.warning)

    def note_failure(self, problem: str) -> None:
        """Record that a graph failed after the self-test. The same kernels still run, so the next run tries again."""
        self.warning = f"On {self._gpu} the kernels are launched one by one, because {_brief(problem)}."
        log.warning("%s", self.warning)
        self._record(is_lasting=False)

    def _test(self, device: torch.device, config: SelfTestConfig) -> bool:
        """Run the checks, and again without any kernel that can be replaced. Returns whether to cache the verdict."""
        problems: dict[str, str] = {}
        while True:
            problem, is_lasting = _examine(device, config._replace(replaced=tuple(problems)))
            subject = (problem or "").removeprefix(f"{CHECKING} ")
            failed = [name for name in config.replaceable if subject.startswith(name)]
            if not (problem and failed and is_lasting) or failed[0] in problems:
                break
            problems[failed[0]] = problem
        self.warning = None
        self.replaced = () if problem else tuple(problems)
        if problem:
            self.warning = f"On {self._gpu} this model runs as plain torch, because {problem}."
        elif problems:
            twins = " and ".join(problems)
            causes = ", and ".join(problems.values())
            self.warning = f"On {self._gpu} plain torch takes the place of {twins}, because {causes}."
        return is_lasting

    def _record(self, is_lasting: bool) -> None:
        key = self._key if is_lasting else ""
        verdict = Verdict(self._gpu, packages(), key, self.warning, self.replaced)
        with contextlib.suppress(OSError):
            write_file(self._path, verdict.text())


def _examine(device: torch.device, config: SelfTestConfig) -> tuple[str | None, bool]:
    """Return what is wrong, if anything, and whether that is a verdict on the kernels, which alone is cached."""
    if importlib.util.find_spec("triton") is None:
        return triton_is_missing(), False
    log.info("Compiling the kernels for this GPU, and checking them. Later starts reuse the result.")
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parents[3]), os.environ.get("PYTHONPATH")]))
    # LANGUAGE keeps the C compiler's messages in English, for `build_problem`.
    variables = {"PYTHONPATH": paths, "PYTHONSAFEPATH": "1", "PYTHONIOENCODING": "utf-8", "LANGUAGE": "C"}
    command = [*_COMMAND, str(device), json.dumps(config)]
    try:
        done = subprocess.run(command, capture_output=True, timeout=_PATIENCE_S, env=os.environ | variables)
    except subprocess.TimeoutExpired as late:
        doing = _last_line(late.stdout) or "the self-test"
        return f"{doing} did not end in {_PATIENCE_S} s", doing.startswith(CHECKING)
    except OSError as error:
        return f"the self-test could not be started ({error.strerror})", False
    status = done.returncode
    said = _last_line(done.stdout)
    if status == 0:
        return None, True
    if status == GPU_TAKEN:
        return _examine_here(device, config)
    if status == KERNEL_FAULT:
        return said, True
    if status == HOST_FAULT:
        return build_problem((done.stderr + done.stdout).decode(errors="replace")) or said, False
    if not said:  # as when Triton cannot be imported
        return f"the self-test could not be started ({_last_line(done.stderr) or f'status {status}'})", False
    return f"{said} crashed with status {status}", said.startswith(CHECKING) and status in _CRASHES


def _examine_here(device: torch.device, config: SelfTestConfig) -> tuple[str | None, bool]:
    """Run the self-test in this process, which has already opened a GPU that admits no other."""
    from nerfkit.compute.self_test.runner import run_checks

    open_device(device, make_current=False)  # raises if it is another program that holds the GPU
    log.info("The GPU admits one process at a time, and this one has it open, so the checks run here.")
    with torch.cuda.device(device):
        problem, is_about_kernels = run_checks(device, config, log.debug)
    return problem and _brief(problem), is_about_kernels


def _last_line(output: bytes | None) -> str:
    return _brief((output or b"").decode(errors="replace").strip().rpartition("\n")[2])


def _key(device: torch.device, config: SelfTestConfig) -> str:
    facts = (
        device.type == "cuda" and (torch.cuda.get_device_capability(device), open_driver().version),
        torch.version.cuda,
        [os.environ.get(name) for name in _ASSEMBLERS],
        toolchain(),  # a pass does not hold on a host that shares the cache and cannot build the launcher
        package_digest(config.checks.rpartition(".")[0]),
    )
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _brief(text: str) -> str:
    text = " ".join(text.split())
    half = _MAX_REASON // 2
    return text if len(text) <= _MAX_REASON else f"{text[:half]} ... {text[-half:]}"


def triton_is_missing() -> str:
    """Return the reason to give for a fallback when Triton is not installed, with the command that installs it."""
    package = "triton-windows" if sys.platform == "win32" else "triton"
    return f"Triton is not installed. Install it with `{pip_command(package)}`"


def toolchain() -> tuple[str | None, bool]:
    """Return the C compiler that Triton finds, unless it brings its own, and whether Python's headers are installed."""
    compiler = shutil.which(os.environ.get("CC", "gcc")) or shutil.which("clang")
    return compiler, Path(sysconfig.get_path("include"), "Python.h").is_file()


def build_problem(output: str) -> str | None:
    """Return why Triton's launcher was not built, or None if the attempt's `output` names no such cause."""
    if "Failed to find C compiler" in output:
        return f"Triton finds no C compiler to build its launcher. {_COMPILER}"
    if "libcuda.so cannot found" in output:
        return "Triton cannot find the driver's libcuda.so.1. Run ldconfig, or name its folder in TRITON_LIBCUDA_PATH"
    # gcc, clang, TinyCC and MSVC all put "error" before the cause, and the linker puts its name.
    errors = re.findall(r"\b(?:error(?: C\d+)?|ld): (.+)", output)
    if "CalledProcessError" not in output or not errors:
        return None
    if "Python.h" not in errors[0]:
        problem = f"the C compiler fails on Triton's launcher ({errors[0].strip()})"
        return f"{problem}. {_COMPILER}" if re.search(r"\.h\b", errors[0]) else problem
    advice = f"Install {_PYTHON}-dev on Debian or Ubuntu, or {_PYTHON}-devel on Fedora or RHEL"
    if sys.platform == "win32":
        advice = "Use a full Python from python.org or conda, and not an embedded one"
    return f"Triton needs Python's headers to build its launcher, and Python.h is missing. {advice}"
