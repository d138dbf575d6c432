"""The public surface, as one line for each thing that a program may rely on."""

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
from nerfkit.config.settings import OPTIONS
from tests.promises.observing import CPU, RELEASED, command, copy_run, diagnosis, open_run

SURFACE = RELEASED / "surface.txt"
_STORED = RELEASED / "run1-checkpoint1-baselines1"
_TINY = ("--datadir", "builtin:tiny", "--device", "cpu")
# Whether these are there depends on the machine.
_VARYING = re.compile(r"\.one_thread|ceiling_gflops\.torch_(bf16|fp16)")
# The help said so, and the benchmark has always used 1,024.
_MISSTATED = {"nerfkit bench --N_rand (default 4096)"}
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
    for model in ("nerf", "hash"):
        for name, parameter in open_run(_STORED / model).field.named_parameters():
            yield f"nerfkit.Run.field of {model}: {name} {list(parameter.shape)}"


def flags():
    return _flags("nerfkit", make_parser())


def defaults():
    """Yield the settings that a run gets, for each way of starting one that has defaults of its own."""
    shutil.copytree(_STORED / "scenes" / "speck", "speck")
    Path("short.txt").write_text("datadir = speck\nN_iters = 0\n")
    ways = {
        "--datadir": ("--datadir", "speck", "--N_iters", 0),
        "--config": ("--config", "short.txt"),
        "--datadir --model hash": ("--datadir", "speck", "--model", "hash", "--max_time", 1e-9),
        "--config --model hash": ("--config", "short.txt", "--model", "hash"),
    }
    for way, arguments in ways.items():
        command("train", *arguments, *CPU)
        (written,) = Path("logs").glob("*/args.txt")
        for line in written.read_text().replace(str(Path.cwd()), ".").replace("\\", "/").splitlines():
            if not line.startswith("#") and f"--{line.split()[0]}" not in (*arguments, *CPU):
                yield f"default with {way}: {line}"
        shutil.rmtree("logs")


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
    small = ("--resolution", 16, "--views", 4)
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
    defaults: r"default ",
    documents: r"(check|doctor|eval|report|metrics\.jsonl) ",
    render: r"render ",
    export: r"export ",
    bench: r"bench JSON",
    scaling: r"bench --scaling ",
}


def assert_recorded(part, *arguments):
    lines = SURFACE.read_text().splitlines()
    assert all(re.match("|".join(PARTS.values()), line) for line in lines)
    now, released = set(part(*arguments)), {line for line in lines if re.match(PARTS[part], line)}
    released -= _MISSTATED
    assert not released - now, f"programs may rely on these: {released - now}"
    assert not now - released, f"if these are public, run `python -m tests.release`: {now - released}"


def _flags(prefix, parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, each in action.choices.items():
                yield from _flags(f"{prefix} {name}", each)
            continue
        for flag in action.option_strings or [action.dest.upper()]:
            yield from (f"{prefix} {flag} {fact}".strip() for fact in ("", *_facts(prefix, action)))


def _facts(prefix, action):
    """Yield a flag's choices and its default. Those of a setting are not argparse's, and show only in the help."""
    listed = re.search(r"\(one of ([^)]+)\)", action.help or "")
    yield from action.choices or (listed[1].split(", ") if listed else ())
    if action.default not in (None, argparse.SUPPRESS):
        yield f"(default {action.default})"
    elif prefix == "nerfkit train" and action.dest in OPTIONS:  # `defaults` has those for each way to start
        if (option := OPTIONS[action.dest]).kind is not bool and option.default not in (None, ""):
            yield f"(default {option.default})"
    elif shown := re.search(r"\[([^\s,;\]]+)\]$|\[(\d+)[,;][^\]]*\]$", action.help or ""):
        yield f"(default {shown[1] or shown[2]})"
    if action.nargs not in (None, 0):
        yield f"(takes {action.nargs})"
    if action.nargs == "?" and action.const is not None:
        yield f"(alone means {action.const})"
    if action.required:
        yield "(required)"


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
            yield f"{name}({where}{each.name}{'' if each.default is each.empty else f'={each.default!r}'})"


def _fields(prefix, document):
    for key, value in document.items():
        yield prefix + key
        if isinstance(value, dict):
            yield from _fields(f"{prefix}{key}.", value)
        for member in value if isinstance(value, list) else ():
            if isinstance(member, dict):
                yield from _fields(f"{prefix}{key}[].", member)
