"""The public surface, as one line for each name, flag and field that the user docs show. It has no defaults."""

import argparse
import dataclasses
import inspect
import json
import re
import shutil
from pathlib import Path

import nerfkit
import nerfkit.watch
from nerfkit.cli.commands import make_parser
from tests.promises.observing import CPU, RELEASED, command, copy_run, diagnosis, open_run

SURFACE = RELEASED / "surface.txt"
_STORED = RELEASED / "run1-checkpoint1-baselines1"
_TINY = ("--datadir", "builtin:tiny", "--device", "cpu")
# Whether these are there depends on the machine.
_VARYING = re.compile(r"\.one_thread|ceiling_gflops\.torch_(bf16|fp16)")
# These classes also have members for nerfkit's own use, which docs/api.md leaves out.
_DOCUMENTED = {
    "Model": "forward get_outputs get_loss_dict get_param_groups after_step near far background",
    "RayBatch": "origins directions background is_training colour weight image pixel mse",
    "RayOutput": "__init__ colour opacity depth extras",
}


def python():
    for module in (nerfkit, nerfkit.watch):
        for name in module.__all__:
            yield from _python(f"{module.__name__}.{name}", getattr(module, name))
    for instance in (open_run(_STORED / "nerf"), nerfkit.load_scene("builtin:tiny")):
        names = (name for name in dir(instance) if not name.startswith("_"))
        yield from (f"nerfkit.{type(instance).__name__}.{name}" for name in names)


def flags():
    return _flags("nerfkit", make_parser())


def documents():
    run = copy_run(_STORED, "nerf")
    command("train", "--config", run / "args.txt", "--N_iters", 202, "--i_print", 2)
    texts = {
        "check": command("check", "builtin:tiny", "--json"),
        "eval": command("eval", run, "--json", *CPU, "--out", "eval"),
        "eval of several": command("eval", run, run, "--json", *CPU, "--out", "eval"),
        "report": command("report", run, run, "--json"),
        "metrics.jsonl": (run / "metrics.jsonl").read_text().splitlines()[-1],
    }
    texts["eval of several"] = json.dumps(dict.fromkeys(json.loads(texts["eval of several"])))
    for name, text in texts.items():
        yield from _fields(f"{name} JSON ", json.loads(text))
    yield from _fields("doctor JSON ", diagnosis(_STORED / "telemetry" / "every_field.jsonl.gz", status=1))
    shutil.copytree("scenes/ring", "gap")
    Path("gap/images/003.png").unlink()
    yield from _fields("check JSON ", json.loads(command("check", "gap", "--json", status=1)))


def render():
    """Yield the files that `render` writes for the choices that it checks itself."""
    choices = [("--path", name) for name in ("auto", "orbit", "spiral", "cameras", "train", "val", "test")]
    choices += [("--layers", name) for name in ("colour,depth,opacity,normals", "color", "rgb")]
    for flag, choice in choices:
        command("render", _STORED / "nerf", *CPU, flag, choice, "--frames", 1, "--size", 4, "--out", "out")
        for path in Path("out").rglob("*.*"):
            yield f"render {flag} {choice} writes {path.as_posix()}"
        shutil.rmtree("out")


def export():
    small = ("--resolution", 16, "--views", 4, "--crop", "off")
    kinds = {"a.glb": small, "a.ply": (*small, "--points", 10), "a.obj": small, "a.tar": ("--steps", 0)}
    for out, arguments in (kinds | {"a.safetensors": ()}).items():
        printed = command("export", _STORED / "nerf", *CPU, "--out", out, *arguments, "--json")
        yield from _fields(f"export {Path(out).suffix} JSON ", json.loads(printed))


def bench(result=None):
    result = result or json.loads(command("bench", *_TINY, "--N_rand", 4, "--json"))
    return (line for line in _fields("bench JSON ", result) if not _VARYING.search(line))


def scaling():
    printed = command("bench", "--scaling", *_TINY, "--N_rand", 16, "--json", "--out", "page.html")
    return _fields("bench --scaling JSON ", json.loads(printed))


# Each part yields the lines that match its pattern.
PARTS = {
    python: r"nerfkit\.",
    flags: r"nerfkit ",
    documents: r"(check|doctor|eval|report|metrics\.jsonl) ",
    render: r"render ",
    export: r"export ",
    bench: r"bench JSON",
    scaling: r"bench --scaling ",
}


def assert_kept(part, *arguments):
    lines = SURFACE.read_text().splitlines()
    assert all(re.match("|".join(PARTS.values()), line) for line in lines)
    released = {line for line in lines if re.match(PARTS[part], line)}
    gone = released - set(part(*arguments))
    assert released and not gone, f"programs may rely on these: {gone}"


def _flags(prefix, parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, each in action.choices.items():
                yield from _flags(f"{prefix} {name}", each)
            continue
        for flag in action.option_strings or [action.dest.upper()]:
            yield from (f"{prefix} {flag} {fact}".strip() for fact in ("", *_facts(action)))


def _facts(action):
    """Yield a flag's choices and its forms. The choices of a setting are not argparse's, and show only in the help."""
    listed = re.search(r"\(one of ([^)]+)\)", action.help or "")
    yield from action.choices or (listed[1].split(", ") if listed else ())
    if action.nargs not in (None, 0):
        yield f"(takes {action.nargs})"
    if not action.required:
        yield "(optional)"


def _python(name, thing):
    yield name
    if inspect.isclass(thing):
        if thing.__name__ in _DOCUMENTED:
            for member in _DOCUMENTED[thing.__name__].split():
                assert hasattr(thing, member) or member in thing.__doc__
                yield from _python(f"{name}.{member}", getattr(thing, member, None))
            return
        fields = dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ()
        yield from (f"{name}.{field.name}" for field in fields if not field.name.startswith("_"))
        yield from (
            f"{name}[{place}] is {field}" for place, field in enumerate(getattr(thing, "_fields", ()))
        )
        if issubclass(thing, Exception):
            bases = (base for base in thing.__mro__ if base.__module__ == "builtins")
            yield from (f"{name} extends {base.__name__}" for base in bases if issubclass(base, Exception))
        for member, value in vars(thing).items():
            if not member.startswith("_") or (
                member == "__init__" and thing.__name__ in ("Camera", "Watchdog")
            ):
                yield from _python(f"{name}.{member}", value)
    elif inspect.isfunction(thing):
        for place, each in enumerate(inspect.signature(thing).parameters.values()):
            where = f"{place}: " if each.kind is each.POSITIONAL_OR_KEYWORD else ""
            yield f"{name}({where}{each.name})"
            if each.default is not each.empty:
                yield f"{name}({where}{each.name}) (optional)"


def _fields(prefix, document):
    for key, value in document.items():
        yield prefix + key
        if isinstance(value, dict):
            yield from _fields(f"{prefix}{key}.", value)
        for member in value if isinstance(value, list) else ():
            if isinstance(member, dict):
                yield from _fields(f"{prefix}{key}[].", member)
