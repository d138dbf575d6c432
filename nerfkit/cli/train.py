"""Train a NeRF or Gaussian splats, or resume training."""

import argparse

from nerfkit.cli.flags import add_flags, flag_values
from nerfkit.models.registry import OPTIONS, default_values, idle_keys, new_settings, with_classic_sizes
from nerfkit.runs.resolve import names_its_run, resolve

_EXAMPLES = """\
examples:
  nerfkit train --datadir builtin:ship                two minutes, with nothing to download
  nerfkit train --datadir my/scene                    your own capture, in any format
  nerfkit train --datadir my/scene --max_time 600     extend that run to ten minutes
  nerfkit train --datadir my/scene --model splat      Gaussian splats, which render in real time
  nerfkit train --config configs/easyship.txt         a config of nerf-pytorch or jrender
  nerfkit train --config logs/scene-hash              resume a run

Ctrl-C saves, and the same command resumes. Other settings start a new, numbered run.
Every setting is also a key of a config. In [brackets] is the default with --datadir alone, which trains
the hash model, and then where it differs: for --model splat or nerf, for a classic --config, or for your own model."""
_COMMON_KEYS = (
    "datadir",
    "model",
    "max_time",
    "N_iters",
    "expname",
    "factor",
    "device",
    "viewer",
    "refine_poses",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "nerfkit train (--datadir FOLDER | --config FILE) [--KEY VALUE ...]"
    parser.description = f"{__doc__}\n\n{_EXAMPLES}"
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    shown = _defaults()
    first = add_flags(parser, _COMMON_KEYS, shown, "What most people need")
    first.add_argument("--config", metavar="FILE", help="a `key = value` file, or a shipped config's name")
    meaning = "on resumes an unfinished run even if its settings differ; off always starts a new one"
    first.add_argument("--resume", choices=("on", "off"), nargs="?", const="on", help=meaning)
    add_flags(parser, [key for key in OPTIONS if key not in _COMMON_KEYS], shown)


def _defaults() -> dict[str, str]:
    """Return each key's defaults in words, as `resolve` gives them for each way to start a run."""
    ways = {
        "": ("hash", None),
        "splat: ": ("splat", None),
        "nerf: ": ("nerf", None),
        "--config: ": ("nerf", with_classic_sizes({})),
        "own: ": ("own.py:Model", None),
    }
    texts: dict[str, list[str]] = {key: [] for key in OPTIONS}
    for label, (model, config) in ways.items():
        values = new_settings(default_values(config, {"model": model})).values()
        for key in OPTIONS.keys() - idle_keys(model):
            text = _value_text(values[key])
            if not texts[key]:
                texts[key].append(text)
            elif texts[key][0] != text:
                texts[key].append(label + text)
    texts["model"] = ["hash; nerf with a --config that names none, or a classic model's flag or weights"]
    return {key: "; ".join(each) for key, each in texts.items() if each != ["left out"]}


def _value_text(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "left out" if value in (None, "") else str(value).removesuffix(".0")


def run(arguments: argparse.Namespace) -> None:
    flags = flag_values(arguments)
    settings = resolve(arguments.config, flags)

    from nerfkit.host.process import tune_process
    from nerfkit.host.ranks import joined
    from nerfkit.models.custom import custom_model
    from nerfkit.training.run import train

    tune_process()
    custom = custom_model(flags.get("model"))
    resume = None if arguments.resume is None else arguments.resume == "on"
    is_own_config = names_its_run(arguments.config, settings)
    with joined(settings.compute.device) as world:
        train(settings, world, custom, flags=flags, resume=resume, names_its_run=is_own_config)
