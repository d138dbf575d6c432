"""Whether the Triton kernels may run on a card.

They are compared with their plain twins in a process of their own, so that a crash, a hang or a poisoned CUDA context
costs only that process. A GPU in exclusive-process mode admits one process at a time, so that comes before
`open_device`.
"""

import contextlib
import hashlib
import importlib.util
import json
import logging
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch

from nerfkit.host.cache import cache_dir
from nerfkit.host.files import replacing
from nerfkit.kernels.devices import hardware_name, open_device
from nerfkit.kernels.toolchain import build_problem, toolchain, triton_is_missing
from nerfkit.watch.fallbacks import FOLDER, Verdict, packages
from nerfkit.watch.nvml import open_driver

log = logging.getLogger(__name__)

GPU_TAKEN, KERNEL_FAULT, HOST_FAULT = 69, 70, 75
"""The exit statuses of a self-test that does not pass."""
CHECKING = "the check of"
"""The words with which the self-test announces each check."""
# The last is Windows' access violation. Other signals come from outside, or from a full disk.
_CRASHES = -signal.SIGSEGV, -signal.SIGABRT, -signal.SIGILL, -signal.SIGFPE, 0xC0000005
_COMMAND = (sys.executable, "-m", "nerfkit.kernels.cuda.checks")
_PATIENCE_S, _LONGEST_REASON = 900, 300


class Exam(NamedTuple):
    """All that the kernels are compiled for."""

    model: str
    precision: str
    samples: int = 0  # the classic model's N_samples
    added: int = 0  # and its N_importance


def is_interpreting() -> bool:
    """For development: the CPU stands in for a card, under Triton's interpreter."""
    return os.environ.get("NERFKIT_INTERPRET") == os.environ.get("TRITON_INTERPRET") == "1"


class Licence:
    """One card's verdict for one exam. `warning` is None if the kernels may run."""

    def __init__(self, device: torch.device, exam: Exam) -> None:
        self._card, self._key = hardware_name(device), _key(device)
        name = hashlib.sha256(repr((self._card, exam)).encode()).hexdigest()[:16]
        self._path, self.warning = cache_dir() / FOLDER / f"{name}.json", None
        known = Verdict.read(self._path)
        if known and (known.packages, known.key) == (packages(), self._key):
            self.warning = known.warning
        else:
            problem, is_lasting = _examine(device, exam)
            model = "hash" if exam.model == "hash" else "classic"
            self.warning = (
                problem and f"On {self._card} the {model} model runs as plain torch, because {problem}."
            )
            self._record(is_lasting)
        if self.warning:
            log.warning("%s", self.warning)

    def note_failure(self, problem: str) -> None:
        """For a graph that fails after the exam. The same kernels still run, so the next run tries again."""
        self.warning = f"On {self._card} the kernels are launched one by one, because {_brief(problem)}."
        log.warning("%s", self.warning)
        self._record(is_lasting=False)

    def _record(self, is_lasting: bool) -> None:
        with contextlib.suppress(OSError), replacing(self._path) as partial:
            partial.write_text(
                Verdict(self._card, packages(), self._key * is_lasting, self.warning).text(), "utf-8"
            )


def _examine(device: torch.device, exam: Exam) -> tuple[str | None, bool]:
    """What is wrong, if anything, and whether that is a verdict on the kernels, which alone is worth keeping."""
    if importlib.util.find_spec("triton") is None:
        return triton_is_missing(), False
    log.info("Compiling the kernels for this card, and checking them. Later starts reuse the result.")
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
    # LANGUAGE keeps the C compiler's messages in English, for `build_problem`.
    variables = {"PYTHONPATH": paths, "PYTHONSAFEPATH": "1", "PYTHONIOENCODING": "utf-8", "LANGUAGE": "C"}
    try:
        done = subprocess.run(
            [*_COMMAND, str(device), json.dumps(exam)],
            capture_output=True,
            timeout=_PATIENCE_S,
            env=os.environ | variables,
        )
    except subprocess.TimeoutExpired as late:
        doing = _last_line(late.stdout) or "the self-test"
        return f"{doing} did not end in {_PATIENCE_S} s", doing.startswith(CHECKING)
    except OSError as error:
        return f"the self-test could not be started ({error.strerror})", False
    status, said = done.returncode, _last_line(done.stdout)
    if status == 0:
        return None, True
    if status == GPU_TAKEN:
        return _examine_here(device, exam)
    if status == KERNEL_FAULT:
        return said, True
    if status == HOST_FAULT:
        return build_problem((done.stderr + done.stdout).decode(errors="replace")) or said, False
    if not said:  # as when Triton cannot be imported
        return f"the self-test could not be started ({_last_line(done.stderr) or f'status {status}'})", False
    return f"{said} crashed with status {status}", said.startswith(CHECKING) and status in _CRASHES


def _examine_here(device: torch.device, exam: Exam) -> tuple[str | None, bool]:
    """Run the self-test in this process, which has already opened a GPU that admits no other."""
    from nerfkit.kernels.cuda.checks import self_test

    open_device(device, make_current=False)  # raises if it is another program that holds the GPU
    log.info("The GPU admits one process at a time, and this one has it open, so the checks run here.")
    with torch.cuda.device(device):
        problem, is_about_kernels = self_test(device, exam, log.debug)
    return problem and _brief(problem), is_about_kernels


def _last_line(output: bytes | None) -> str:
    return _brief((output or b"").decode(errors="replace").strip().rpartition("\n")[2])


def _key(device: torch.device) -> str:
    sources, on_gpu = sorted(Path(__file__).parent.rglob("*.py")), device.type == "cuda"
    facts = (
        on_gpu and (torch.cuda.get_device_capability(device), open_driver().version),
        torch.version.cuda,
        toolchain(),  # a pass does not hold on a host that shares the cache and cannot build the launcher
    )
    return hashlib.sha256(repr(facts).encode() + b"".join(path.read_bytes() for path in sources)).hexdigest()[
        :16
    ]


def _brief(text: str) -> str:
    text = " ".join(text.split())
    return (
        text
        if len(text) <= _LONGEST_REASON
        else f"{text[: _LONGEST_REASON // 2]} ... {text[-_LONGEST_REASON // 2 :]}"
    )
