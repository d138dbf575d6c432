"""From a config file and flags to the settings of a run."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nerfkit.config.files import find_config, read_config, shipped_configs
from nerfkit.config.models import hash_values, note_idle_keys
from nerfkit.config.options import ConfigError
from nerfkit.config.settings import FITTED_CHUNKS, Settings

log = logging.getLogger(__name__)

BUILTIN_PREFIX = "builtin:"
EASYSHIP_FOLDER = Path("data/nerf_synthetic/Easyship")

WITHOUT_CONFIG = {
    "use_viewdirs": True,
    "N_importance": 128,
    "white_bkgd": True,
    "N_rand": 1024,
    "lrate_decay": 500.0,
    "no_batching": True,
    "precrop_iters": 500,
    "i_img": 5000,
    **FITTED_CHUNKS,
}
"""The defaults under `--datadir` alone, where there is no peer's file to stay true to."""


def resolve(config: str | None, flags: Mapping[str, Any]) -> Settings:
    """Flags override the file, which overrides the defaults. Paths come back absolute."""
    path = None if config is None else find_config(config)
    values: dict[str, Any] | None = None if path is None else _with_peers_sizes(read_config(path))
    if values is not None and "datadir" not in flags and _lacks_easyship(values):
        name = values["expname"].replace("Easyship", "builtin-ship")
        values |= {"datadir": f"{BUILTIN_PREFIX}ship", "expname": name}
        log.warning(
            "Easyship is not in %s, so this uses the built-in ship instead, which is a different scene. "
            "To get the real one, run `nerfkit data get easyship`.",
            EASYSHIP_FOLDER,
        )
    if ((values or {}) | dict(flags)).get("model") == "hash":
        values = hash_values(values, flags)
    given = {
        key: value for key, value in ((values or WITHOUT_CONFIG) | dict(flags)).items() if value is not None
    }
    note_idle_keys(given)
    settings = Settings.of(given)

    datadir, run = settings.data.datadir, settings.run
    if not datadir:
        raise ConfigError("no scene given. Pass --datadir FOLDER, --datadir builtin:ship, or --config FILE")
    if not datadir.startswith(BUILTIN_PREFIX):
        datadir = absolute(datadir)
    scene = Path(datadir.removeprefix(BUILTIN_PREFIX)).name
    return settings.changed(
        datadir=datadir,
        basedir=absolute(run.basedir),
        ft_path=run.ft_path and absolute(run.ft_path),
        expname=run.expname or f"{scene}-{settings.model.model}",
    )


def _with_peers_sizes(config: dict[str, Any]) -> dict[str, Any]:
    """Left unset, these keys let the reader choose a size, which the peers never do."""
    return config if config.get("model") == "hash" else {"blender_factor": 1, "factor": 8} | config


def absolute(path: str) -> str:
    # Not `Path.resolve`: a scene reached through a link keeps the link's name.
    return os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111


def _lacks_easyship(values: Mapping[str, Any]) -> bool:
    if Path(values.get("datadir", "")) != EASYSHIP_FOLDER or EASYSHIP_FOLDER.exists():
        return False
    return any(values == _with_peers_sizes(read_config(path)) for path in shipped_configs().values())
