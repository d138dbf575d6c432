"""A fast NeRF trainer and differentiable renderer.

The names in `__all__` are public, with `nerfkit.watch.Watchdog`, the command line and the files that it writes. The
modules are internal. torch is imported when one of the names is first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"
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
    from nerfkit.api import (
        Camera,
        InputError,
        Model,
        RayBatch,
        RayOutput,
        Run,
        RunError,
        Scene,
        Sight,
        composite,
        fit,
        importance_depths,
        load_run,
        load_scene,
        render_field,
        stratified_depths,
    )


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'nerfkit' has no attribute {name!r}")
    return getattr(importlib.import_module("nerfkit.api"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
