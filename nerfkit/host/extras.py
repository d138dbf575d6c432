"""Checking for the optional packages that only some commands need."""

import importlib.util
import platform
import sys

from nerfkit.errors import InputError

# These have no wheel for Linux on Arm, nor from this version of Python on, so pyproject.toml leaves them out there.
_FIRST_PYTHON_WITHOUT_WHEEL = {"pycolmap": (3, 15), "xatlas": (3, 14)}
_WITHOUT_WHEEL = {
    "pycolmap": "Find the cameras with COLMAP itself, or on another machine, and give nerfkit the folder that results",
    "xatlas": "With a C++ compiler and Python's headers, `pip install xatlas` builds it",
}


def is_installed(*modules: str) -> bool:
    """Tell whether all these modules can be imported, without importing them."""
    return all(importlib.util.find_spec(name) is not None for name in modules)


def require(purpose: str, *modules: str) -> None:
    """Raise InputError unless these modules are installed. It names the missing packages, and how to get them here."""
    missing = [_package_of(name) for name in modules if not is_installed(name)]
    if not missing:
        return
    problem = f"{purpose} needs {' and '.join(missing)}"
    if with_wheels := [package for package in missing if not _lacks_wheel_for(package)]:
        problem += f": pip install {' '.join(with_wheels)}"
    sentences = [problem]
    for package in missing:
        if here := _lacks_wheel_for(package):
            sentences.append(f"{package} has no wheel for {here}, so the extras leave it out")
            sentences.append(_WITHOUT_WHEEL[package])
    raise InputError(". ".join(sentences))


def _package_of(module: str) -> str:
    return "scikit-image" if module == "skimage" else module.replace("_", "-")


def _lacks_wheel_for(package: str) -> str | None:
    """Return the name of this platform or this Python, if the package has no wheel for it."""
    if package not in _WITHOUT_WHEEL:
        return None
    if platform.machine() == "aarch64":
        return "Linux on Arm"
    if sys.version_info[:2] >= _FIRST_PYTHON_WITHOUT_WHEEL[package]:
        return "Python {}.{}".format(*sys.version_info[:2])
    return None
