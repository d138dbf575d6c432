"""From a config file and flags to the settings of a run."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nerfkit.config.files import (
    BUILTIN_PREFIX,
    EASYSHIP_FOLDER,
    absolute,
    find_config,
    run_in,
    shipped_configs,
)
from nerfkit.config.options import ConfigError
from nerfkit.config.settings import Settings
from nerfkit.models import registry
from nerfkit.runs.config_file import read_config
from nerfkit.runs.header import newest_header

log = logging.getLogger(__name__)


def resolve(config: str | None, flags: Mapping[str, Any]) -> Settings:
    """Flags override the file, which overrides the defaults. Paths come back absolute."""
    path = None if config is None else find_config(config)
    values = None if path is None else read_config(path)
    if path and values is not None and _is_args_txt(path):
        values |= _new_location(Path(absolute(str(path.parent))), values)
    elif values is not None:
        values = registry.with_classic_sizes(values)
    if values is not None and "datadir" not in flags and _lacks_easyship(values):
        name = values["expname"].replace("Easyship", "builtin-ship")
        # The ship's photos already have the size that Easyship's are halved to.
        values |= {"datadir": f"{BUILTIN_PREFIX}ship", "expname": name, "half_res": False}
        text = "Easyship is not in %s, so this uses the built-in ship instead, which is a different scene."
        log.warning(f"{text} To get the real one, run `nerfkit data get easyship`.", EASYSHIP_FOLDER)
    if flags.get("ft_path"):
        flags = {**flags, "ft_path": str(run_in(absolute(flags["ft_path"])))}
    if path is None and not flags.get("model"):
        header = newest_header(Path(flags["ft_path"])) if flags.get("ft_path") else None
        flags = {**flags, "model": registry.default_model(flags, header.settings.model if header else None)}
    values = registry.default_values(values, flags)
    given = {key: value for key, value in (values | dict(flags)).items() if value is not None}
    registry.note_idle_keys(given)
    settings = registry.new_settings(given)

    datadir = settings.data.datadir
    run = settings.run
    if not datadir:
        raise ConfigError("no scene given. Pass --datadir FOLDER, --datadir builtin:ship, or --config FILE")
    if not datadir.startswith(BUILTIN_PREFIX):
        datadir = absolute(datadir)
    scene = Path(datadir.removeprefix(BUILTIN_PREFIX)).name
    return settings.changed(
        datadir=datadir,
        basedir=absolute(run.basedir),
        ft_path=run.ft_path and absolute(run.ft_path),
        expname=run.expname or f"{scene}-{registry.short_name(settings.model)}",
    )


def names_its_run(config: str | None, settings: Settings) -> bool:
    """Return whether a config is the `args.txt` of the folder that `settings` name."""
    if config is None or not _is_args_txt(path := find_config(config)):
        return False
    return path.parent.resolve() == Path(settings.run.basedir, settings.run.expname).resolve()


def _is_args_txt(config: Path) -> bool:
    return config.name == "args.txt" and config.with_name("run.json").is_file()


def _new_location(folder: Path, stored: Mapping[str, Any]) -> dict[str, str]:
    """Point a run's settings at the folder that they are in, if it has been copied or moved."""
    written = Path(absolute(str(Path(stored.get("basedir", ""), stored.get("expname", "")))))
    if written.resolve() == folder.resolve():
        return {}
    log.info("These settings were written in %s, and now stand for the run in %s.", written, folder)
    return {"basedir": str(folder.parent), "expname": folder.name}


def _lacks_easyship(values: Mapping[str, Any]) -> bool:
    if Path(values.get("datadir", "")) != EASYSHIP_FOLDER or EASYSHIP_FOLDER.exists():
        return False
    return any(values == registry.with_classic_sizes(read_config(p)) for p in shipped_configs().values())
