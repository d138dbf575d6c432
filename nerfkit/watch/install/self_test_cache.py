"""Cache the results of the Triton kernels' self-test, one for each GPU and model, for `doctor` to report."""

import contextlib
import importlib.metadata
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from nerfkit.watch.findings import WARNING, Finding, finding

VERSION = 1
FOLDER = "verdicts"  # in the cache
_PACKAGES = ("nerfkit", "torch", "triton", "triton-windows")


@dataclass(frozen=True)
class Verdict:
    """The result of one self-test. The fields' names are stored keys."""

    card: str  # the GPU's name
    packages: str  # as `packages` gives them
    key: str  # a digest of all else that it depends on; empty if the next run tries again
    warning: str | None  # None if the kernels passed
    replaced: Sequence[str] = ()  # if the warning is only about these kernels, which run as plain torch

    def text(self) -> str:
        return json.dumps({"version": VERSION, **asdict(self)}, indent=1) + "\n"

    @classmethod
    def read(cls, path: Path) -> "Verdict | None":
        """Return None for a file that is missing, damaged or of another version: the test can be run again."""
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            entries = json.loads(path.read_bytes())
            if entries.pop("version") == VERSION and isinstance(entries["warning"], str | None):
                return cls(**entries)
        return None


def packages() -> str:
    """Return the installed versions on which a self-test's result depends."""
    found = []
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found.append(f"{name} {importlib.metadata.version(name)}")
    return ", ".join(found)


def fallback_finding(warning: str, again: str = "") -> Finding:
    advice = f"Results are the same, but slower. {again}".strip()
    return finding("kernel_fallback", WARNING, None, warning, advice)


def fallback_findings(cache: Path) -> Iterator[Finding]:
    """Yield a finding for each cached failure that applies to the packages now installed."""
    reported: set[str] = set()
    for path in sorted((cache / FOLDER).glob("*.json")):
        verdict = Verdict.read(path)
        if verdict and verdict.warning and verdict.warning not in reported and verdict.packages == packages():
            reported.add(verdict.warning)
            again = f"Delete {path} to try again." if verdict.key else "The next run tries again."
            yield fallback_finding(verdict.warning, again)
