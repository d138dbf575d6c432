"""Packages that only some commands need."""

import importlib.util

from nerfkit.errors import InputError

_PACKAGES = {"skimage": "scikit-image", "imageio_ffmpeg": "imageio-ffmpeg"}


def require(purpose: str, *modules: str) -> None:
    if missing := [_PACKAGES.get(name, name) for name in modules if importlib.util.find_spec(name) is None]:
        raise InputError(f"{purpose} needs {' and '.join(missing)}: pip install {' '.join(missing)}")
