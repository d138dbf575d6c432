"""A fast NeRF trainer and differentiable renderer.

The names in `__all__` are public, with `nerfkit.watch.Watchdog`, the command line and the files that it writes. The
modules are internal. torch is imported when one of the names is first used.
"""

TYPE_CHECKING = False  # importing `typing` would lengthen the moment in which Ctrl-C cannot be caught

__version__ = "0.2.0"
# ruff: noqa: F405
__all__ = [
    "Camera",
    "InputError",
    "Model",
    "RayBatch",
    "RayOutput",
    "Run",
    "RunError",
    "Scene",
    "Sight",
    "composite",
    "fit",
    "importance_depths",
    "load_run",
    "load_scene",
    "render_field",
    "stratified_depths",
]

if TYPE_CHECKING:
    from typing import Any

    from nerfkit.api import *  # noqa: F403


def __getattr__(name: str) -> "Any":
    if name not in __all__:
        raise AttributeError(f"module 'nerfkit' has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module("nerfkit.api"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
