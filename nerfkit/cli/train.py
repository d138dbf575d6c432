"""Train a NeRF, or resume training it."""

import argparse

from nerfkit.cli.flags import add_flags, flag_values
from nerfkit.models.registry import OPTIONS, default_values, idle_keys, new_settings, with_classic_sizes
from nerfkit.runs.resolve import names_its_run, resolve

_EXAMPLES = """\
examples:
  nerfkit train --datadir builtin:ship                two minutes, with nothing to download
  nerfkit train --datadir my/scene                    your own capture, in any format
  nerfkit train --datadir my/scene --max_time 600     go on with that run, to ten minutes
  nerfkit train --config configs/easyship.txt         a config of nerf-pytorch or jrender
  nerfkit train --config logs/scene-hash              resume a run

Ctrl-C saves, and the same command resumes. Other settings start a new, numbered run.
Every setting is also a key of a config. In [brackets] is the default with --datadir alone, which trains
the hash model, and then where it differs: for --model nerf, for a classic --config, or for your own model."""
_MOST_NEEDED = (
    *("datadir", "model", "max_time", "N_iters", "expname", "factor"),
    *("device", "viewer", "refine_poses"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "nerfkit train (--datadir FOLDER | --config FILE) [--KEY VALUE ...]"
    parser.description = f"{__doc__}\n\n{_EXAMPLES}"
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    shown = _defaults()
    first = add_flags(parser, _MOST_NEEDED, shown, "What most people need")
    first.add_argument("--config", metavar="FILE", help="a `key = value` file, or a shipped config's name")
    meaning = "on goes on with an unfinished run though its settings differ, and off always starts a new one"
    first.add_argument("--resume", choices=("on", "off"), nargs="?", const="on", help=meaning)
    add_flags(parser, [key for key in OPTIONS if key not in _MOST_NEEDED], shown)


def _defaults() -> dict[str, str]:
    """Return each key's defaults in words, as `resolve` gives them for each way to start a run."""
    ways = {
        "": ("hash", None),
        "nerf: ": ("nerf", None),
        "--config: ": ("nerf", with_classic_sizes({})),
        "own: ": ("own.py:Model", None),
    }
    texts: dict[str, list[str]] = {key: [] for key in OPTIONS}
    for label, (model, config) in ways.items():
        values = new_settings(default_values(config, {"model": model})).values()
        for key in OPTIONS.keys() - idle_keys(model):
            text = (
                {True: "on", False: "off"}[values[key]] if isinstance(values[key], bool) else str(values[key])
            )
            text = text.removesuffix(".0")
            text = "left out" if values[key] in (None, "") else text
            if not texts[key] or texts[key][0] != text:
                texts[key].append(label * bool(texts[key]) + text)
    texts["model"] = [
        "hash; nerf with a --config that names none, or with a flag or weights of the classic model"
    ]
    return {key: "; ".join(each) for key, each in texts.items() if each != ["left out"]}


def run(arguments: argparse.Namespace) -> None:
    flags = flag_values(arguments)
    settings = resolve(arguments.config, flags)

    from nerfkit.host.process import tune_process
    from nerfkit.host.ranks import joined
    from nerfkit.models.custom import custom_model
    from nerfkit.training.run import train

    tune_process()
    custom = custom_model(flags.get("model"))
    with joined(settings.compute.device) as world:
        train(
            settings,
            world,
            custom,
            flags=flags,
            resume=None if arguments.resume is None else arguments.resume == "on",
            names_its_run=names_its_run(arguments.config, settings),
        )
