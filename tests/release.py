"""What a release owes to later ones. `python -m tests.release` records it in `tests/released/`.

It only adds: lines to the public surface, and a folder of stored files for a set of format versions that has none.
"""

import argparse
import contextlib
import dataclasses
import inspect
import io
import json
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

import nerfkit
import nerfkit.watch
from nerfkit import cli
from nerfkit.outputs.camera_path import camera_path_text
from nerfkit.runs import checkpoint, folder
from nerfkit.watch import saved
from nerfkit.watch.records import Pace
from tests.helpers import SMALL, tiny

RELEASED = Path(__file__).with_name("released")
SURFACE = RELEASED / "surface.txt"
MODELS = {
    "nerf": ("--netwidth", 16, "--netwidth_fine", 16, "--N_iters", 200),
    "hash": ("--hash_bits", 8, "--lrate", 0.03, "--N_iters", 200, "--refine_poses"),
}


def run(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert cli.main(list(map(str, arguments))) == 0
    return printed.getvalue()


def picture(path):
    """[16, 16, 5]: colour, opacity, and depth times opacity."""
    opened = nerfkit.load_run(path, device="cpu", precision="fp32")
    colour, opacity, depth = opened.render(opened.cameras("val")[0].resized(16, 16))
    return np.dstack([colour, opacity, depth * opacity])


def surface(run_folder):
    """One line for each thing that a program may rely on. The JSON outputs are those for the given run."""
    yield from _flags("nerfkit", cli.make_parser())
    for module in (nerfkit, nerfkit.watch):
        for name in module.__all__:
            yield from _python(f"{module.__name__}.{name}", getattr(module, name))
    documents = {
        "check": run("check", "builtin:tiny", "--json"),
        "doctor": run("doctor", run_folder, "--json"),
        "eval": run("eval", run_folder, "--json", "--device", "cpu", "--out", "eval"),
        "metrics.jsonl": Path(run_folder, "metrics.jsonl").read_text().splitlines()[-1],
    }
    for name, text in documents.items():
        yield from _fields(f"{name} JSON ", json.loads(text))


def _flags(command, parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, each in action.choices.items():
                yield from _flags(f"{command} {name}", each)
        else:
            for flag in action.option_strings or [action.dest.upper()]:
                yield from (f"{command} {flag} {choice}".strip() for choice in ("", *(action.choices or ())))


def _python(name, thing):
    yield name
    if inspect.isclass(thing):
        fields = dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ()
        yield from (f"{name}.{field.name}" for field in fields if not field.name.startswith("_"))
        for member, value in vars(thing).items():
            if not member.startswith("_") or (
                member == "__init__" and thing.__name__ in ("Camera", "Watchdog")
            ):
                yield from _python(f"{name}.{member}", value)
    elif inspect.isfunction(thing):
        for place, each in enumerate(inspect.signature(thing).parameters.values()):
            where = f"{place}: " if each.kind is each.POSITIONAL_OR_KEYWORD else ""
            yield f"{name}({where}{each.name}{'' if each.default is each.empty else f'={each.default!r}'})"


def _fields(prefix, value):
    """Lists are not entered, but for `per_view`: what the others hold depends on the machine."""
    for key, member in value.items():
        yield prefix + key
        if isinstance(member, dict) and key != "host":
            yield from _fields(f"{prefix}{key}.", member)
        elif key == "per_view":
            yield from _fields(f"{prefix}{key}[].", member[0])


def _store(target):
    for model, flags in MODELS.items():
        with mock.patch("nerfkit.config.resolve.absolute", str):  # so that it names no folder of this machine
            run("train", *SMALL, "--model", model, *flags, "--basedir", ".", "--expname", model)
        shutil.copytree(model, target / model, ignore=shutil.ignore_patterns(".lock", "*.png"))
        np.save(target / f"{model}.npy", picture(model).astype(np.float16))
    keys = [frame.camera for frame in tiny().splits["val"][:2]]
    (target / "camera_path.json").write_text(camera_path_text(keys, 1.0, 3))
    with mock.patch("platform.node", lambda: "host"), mock.patch.dict(os.environ, NERFKIT_STATE=str(target)):
        saved.save_paces({"cpu (any), default, fp32": Pace(0.25, 1e9)}, "2026-12-25")


if __name__ == "__main__":
    stored = RELEASED / f"run{folder.VERSION}-checkpoint{checkpoint.VERSION}-baselines{saved.VERSION}"
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        if not stored.exists():
            _store(stored)
        run("train", *SMALL, "--i_print", 2)
        lines = {*surface("logs/run"), *(SURFACE.read_text().splitlines() if SURFACE.exists() else ())}
    SURFACE.write_text("".join(f"{line}\n" for line in sorted(lines)))
