"""A user's own model. Only a flag or an argument ever names code to run, and never a checkpoint or a config."""

import ast
import hashlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from nerfkit.config.settings import Settings
from nerfkit.errors import InputError
from nerfkit.models.base import Representation
from nerfkit.models.field_model import FieldModel
from nerfkit.models.registry import MODELS, new_model

# The attributes that nerfkit sets on a model.
_RESERVED = "near", "far", "background", "settings", "space", "occupancy", "subject", "backend", "ray_sampler"


class Custom(NamedTuple):
    """The means to make a user's model."""

    name: str  # FILE.py:CLASS, which a run records as its `model`
    make: Callable[[], Any]
    code: str = ""  # a digest of its source, if it was read from a file

    def build(self, settings: Settings) -> Representation:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.train.seed)
            try:
                module = self.make()
            except Exception as error:
                raise InputError(f"{self.name}: it cannot be made without arguments ({error!r})") from error
        if not isinstance(module, nn.Module):
            raise InputError(f"{self.name}: it gives a {type(module).__name__}, and not a torch.nn.Module")
        model = module if isinstance(module, Representation) else FieldModel(module)
        is_new = not isinstance(getattr(model, "settings", None), Settings)
        if is_new and (taken := [name for name in _RESERVED if hasattr(model, name)]):
            raise InputError(f"{self.name}: nerfkit sets a Model's `{taken[0]}` itself. Rename yours")
        model.configure(settings)
        return model


def model_for(settings: Settings, custom: Custom | None) -> Representation:
    """Make an untrained model, built in or a user's own, once `near` and `far` are settled."""
    if settings.model in MODELS:
        return new_model(settings)
    assert custom is not None
    return custom.build(settings)


def custom_model(model: Any) -> Custom | None:
    """Take a module, its class, or FILE.py:CLASS. Returns None for nothing, or the name of a built-in model."""
    if model is None or (isinstance(model, str) and model in MODELS):
        return None
    if isinstance(model, str):
        return _imported(model)
    if not callable(model):
        raise InputError(f"a model must be a name, an nn.Module or its class, not a {type(model).__name__}")
    named = model if hasattr(model, "__name__") else type(model)
    name = f"{named.__module__.rpartition('.')[2]}.py:{named.__name__.strip('<>')}"
    return Custom(name, (lambda: model) if isinstance(model, nn.Module) else model)


def _imported(name: str) -> Custom:
    file, _, attribute = name.rpartition(":")
    path = Path(file).expanduser().absolute()
    if path.suffix != ".py":
        raise InputError(f"a model of your own is named as FILE.py:CLASS, not {name!r}")
    if not path.is_file():
        raise InputError(f"{file}: no such file, so the model {attribute} cannot be loaded")
    spec = importlib.util.spec_from_file_location(f"nerfkit_model_{path.stem}", path)
    assert spec
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that it can import its neighbours
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # Not the loader's cached bytecode, which misses an edit of the same length within the same second.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))  # a fault in it keeps its traceback
    if not callable(found := getattr(module, attribute, None)):
        known = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == spec.name]
        others = f", only {', '.join(known)}" if known else ""
        raise InputError(f"{file}: it defines no class called {attribute}{others}")
    return Custom(name, found, _code_digest(path))


def _code_digest(path: Path) -> str:
    """Return a digest of a file and of the neighbours that have been imported, without comments or layout."""
    files = {path}
    for name, module in list(sys.modules.items()):
        file = Path(getattr(module, "__dict__", {}).get("__file__") or "")
        top = path.parent / name.partition(".")[0]
        is_neighbour = file == Path(f"{top}.py") or file.is_relative_to(top)
        if is_neighbour and file.suffix == ".py" and top.name != "nerfkit":
            files.add(file)
    sources = (ast.unparse(ast.parse(file.read_bytes())) for file in sorted(files))
    return hashlib.sha256("\0".join(sources).encode()).hexdigest()[:32]
