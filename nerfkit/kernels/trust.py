"""Whether the Triton kernels may run on a card.

They are compared with their plain twins in a process of their own, so that a crash, a hang or a poisoned CUDA context
costs only that process.
"""

import contextlib
import hashlib
import importlib.util
import json
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch

from nerfkit.host.cache import cache_dir
from nerfkit.host.files import replacing
from nerfkit.kernels.devices import hardware_name
from nerfkit.watch.fallbacks import FOLDER, Verdict, packages

log = logging.getLogger(__name__)

BUSY = 75
"""The exit status of a check that ran out of memory, which says nothing about the kernels."""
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
    """What is wrong, if anything, and whether that will still be so next time."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed", False
    log.info("Compiling the kernels for this card, and checking them. Later starts reuse the result.")
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
    try:
        done = subprocess.run(
            [*_COMMAND, str(device), json.dumps(exam)],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PATIENCE_S,
            env=os.environ | {"PYTHONPATH": paths, "PYTHONSAFEPATH": "1"},
        )
    except subprocess.TimeoutExpired:
        return f"the check of its kernels did not end in {_PATIENCE_S} s", True
    except OSError as error:
        return f"the check of its kernels could not be started ({error.strerror})", False
    if done.returncode == 0:
        return None, True
    said = (done.stdout.strip().splitlines() or ["the check of its kernels"])[-1]
    if done.returncode in (1, BUSY) and done.stdout.strip():
        return _brief(said), done.returncode == 1
    # SIGINT, SIGKILL and SIGTERM come from outside.
    return f"{_brief(said)} crashed with status {done.returncode}", done.returncode not in (-2, -9, -15)


def _key(device: torch.device) -> str:
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    driver = Path("/proc/driver/nvidia/version")
    facts = (
        torch.cuda.get_device_capability(device) if device.type == "cuda" else None,
        torch.version.cuda,
        driver.read_bytes() if os.access(driver, os.R_OK) else None,
        os.environ.get("CC")
        or shutil.which("gcc")
        or shutil.which("clang"),  # Triton builds its launcher with it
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
