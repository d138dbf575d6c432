"""Train a NeRF, or resume training it."""

import argparse
import logging
import shlex

from nerfkit.config.flags import add_flags, flag_values
from nerfkit.runs.resolve import resolve

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "nerfkit train (--config FILE | --datadir FOLDER) [--KEY VALUE ...]"
    parser.epilog = (
        "The defaults shown apply with --config. With --datadir alone, the full model is trained on white."
    )
    parser.add_argument("--config", metavar="FILE", help="a `key = value` file, or a shipped config's name")
    add_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    flags = flag_values(arguments)
    settings = resolve(arguments.config, flags)

    from nerfkit.host.process import tune_process
    from nerfkit.host.ranks import joined
    from nerfkit.models.custom import custom_model
    from nerfkit.training.forecast import expected_time
    from nerfkit.training.run import train

    tune_process()
    if not (arguments.config or flags.get("model") or settings.run.render_only or settings.run.ft_path):
        log.info(
            "Without --model, this trains the NeRF paper's model. %s\nFor a result in minutes, add --model hash. "
            "For a video, a mesh and a page too: nerfkit reconstruct %s --out DIR",
            expected_time(settings),
            shlex.quote(flags["datadir"]),
        )
    custom = custom_model(flags.get("model"))
    with joined(settings.compute.device) as world:
        train(settings, world, custom)
