"""Packages that only some commands need."""

import importlib.util

from nerfkit.errors import InputError


def is_installed(*modules: str) -> bool:
    return all(importlib.util.find_spec(name) for name in modules)


def require(purpose: str, *modules: str) -> None:
    absent = [name for name in modules if importlib.util.find_spec(name) is None]
    if missing := ["scikit-image" if name == "skimage" else name.replace("_", "-") for name in absent]:
        raise InputError(f"{purpose} needs {' and '.join(missing)}: pip install {' '.join(missing)}")
