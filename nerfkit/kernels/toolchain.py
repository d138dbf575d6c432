"""What Triton needs from the host to build its launcher, and what to install when something is missing."""

import os
import re
import shutil
import sys
import sysconfig
from pathlib import Path

from nerfkit.watch.install import pip_command

_PYTHON = f"python{sys.version_info.major}.{sys.version_info.minor}"
_COMPILER = "Install build-essential on Debian or Ubuntu, or gcc on Fedora or RHEL, or name a compiler in CC"


def triton_is_missing() -> str:
    """The reason to give for a fallback when Triton is not installed, with the command that installs it."""
    package = "triton-windows" if sys.platform == "win32" else "triton"
    return f"Triton is not installed. Install it with `{pip_command(package)}`"


def toolchain() -> tuple[str | None, bool]:
    """The C compiler that Triton finds, unless it brings its own, and whether Python's headers are installed."""
    compiler = shutil.which(os.environ.get("CC", "gcc")) or shutil.which("clang")
    return compiler, Path(sysconfig.get_path("include"), "Python.h").is_file()


def build_problem(output: str) -> str | None:
    """Why Triton's launcher was not built, from all that the attempt printed. None if it names no such cause."""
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
    advice = (
        "Use a full Python from python.org or conda, and not an embedded one"
        if sys.platform == "win32"
        else f"Install {_PYTHON}-dev on Debian or Ubuntu, or {_PYTHON}-devel on Fedora or RHEL"
    )
    return f"Triton needs Python's headers to build its launcher, and Python.h is missing. {advice}"
