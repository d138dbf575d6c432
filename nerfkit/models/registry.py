"""The models that `--model` can name, and the settings that each starts from. It loads without torch."""

import dataclasses
import logging
import pkgutil
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from nerfkit.config.options import AUTO
from nerfkit.config.settings import (
    FITTED_CHUNKS,
    OPTIONS,
    HashSettings,
    ModelSettings,
    SamplingSettings,
    Settings,
)

if TYPE_CHECKING:
    from nerfkit.models.base import Model
    from nerfkit.models.custom import Custom

log = logging.getLogger(__name__)

HASH_RATE = 0.03
_HASH_SECONDS = 120.0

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
"""The classic model's defaults without a config, where there is no peer's file to stay true to."""
# Its steps take milliseconds, so the peers' intervals would leave it little time to train.
_HASH_DEFAULTS = {
    "lrate": HASH_RATE,
    "N_iters": 10**6,
    "i_print": 500,
    "i_img": 0,
    "i_testset": 0,
    "i_video": 0,
}
_CUSTOM_DEFAULTS = {"white_bkgd": True, "N_importance": 64, "N_rand": 1024, "N_iters": 10_000, "i_img": 5000}
_CUSTOM_RATES = {"lrate": 5e-3, "lrate_decay": 10.0}


def _keys(group: Any) -> tuple[str, ...]:
    return tuple(
        field.name for field in dataclasses.fields(group) if field.name not in ("model", "near", "far")
    )


_NETWORK_KEYS = _keys(ModelSettings)
_BATCH_KEYS = "N_rand", "lrate_decay", "no_batching", "precrop_iters", "precrop_frac", "valid_ratio"
_CLASSIC_KEYS = _NETWORK_KEYS + _keys(SamplingSettings) + _BATCH_KEYS

Values = dict[str, Any]


def _classic_values(config: Values | None, flags: Mapping[str, Any]) -> Values:
    if config:
        return {"exposure": False} | config  # the peers learn none
    needs_one_image = flags.keys() & {"precrop_iters", "precrop_frac", "valid_ratio"}
    return WITHOUT_CONFIG | {"no_batching": True if needs_one_image else AUTO}


def _hash_values(config: Values | None, flags: Mapping[str, Any]) -> Values:
    values: Values = {"white_bkgd": True} if config is None else dict(config)
    is_foreign = config is not None and config.get("model") != "hash"
    if is_foreign:
        if aside := [key for key in values if key in (*_CLASSIC_KEYS, "lrate", *FITTED_CHUNKS)]:
            log.info(
                "The hash model sets aside the config's keys for the classic model: %s.", ", ".join(aside)
            )
        values = {key: value for key, value in values.items() if key not in aside}
        if "expname" in values:
            values["expname"] += "-hash"
    # The clock suits every device. A count of classic steps says nothing about this model, and is only a limit.
    if flags.get("N_iters") is None and (is_foreign or "N_iters" not in values):
        values = {"max_time": _HASH_SECONDS} | values
    return _HASH_DEFAULTS | FITTED_CHUNKS | values


def _custom_values(config: Values | None, flags: Mapping[str, Any]) -> Values:
    if config is None:
        return _CUSTOM_DEFAULTS | _CUSTOM_RATES | FITTED_CHUNKS
    if "expname" in config and config.get("model", "nerf") in MODELS:
        return config | {"expname": f"{config['expname']}-{short_name(flags['model'])}"}
    return config


class Entry(NamedTuple):
    """What is known of a model before it is made."""

    title: str  # in messages
    source: str  # its class, which is made from the Settings
    values: Callable[
        [Values | None, Mapping[str, Any]], Values
    ]  # its settings, from any config and the flags
    keys: tuple[str, ...]  # the settings that it uses, of those that not every model does
    shape: tuple[str, ...] = ()  # those under which its weights would not fit, or would mean something else
    switches: tuple[str, ...] = ()  # and those for which only a change to or from 0 does that
    is_unbounded: bool = False  # whether its rays go on for ever in a scene with a background
    quicker: str = ""  # advice for a run that is long
    tables: tuple[str, ...] = ()  # the tensors that a compact checkpoint stores in 8 bits


MODELS = {
    "nerf": Entry(
        "classic",
        "nerfkit.models.nerf.model:NerfModel",
        _classic_values,
        _CLASSIC_KEYS,
        _NETWORK_KEYS,
        switches=("N_importance",),
        quicker="add --model hash, which takes two",
    ),
    "hash": Entry(
        "hash",
        "nerfkit.models.hashgrid.model:HashModel",
        _hash_values,
        _keys(HashSettings),
        ("hash_bits", "hash_levels", "hash_features", "hash_width"),
        is_unbounded=True,
        tables=("field.table",),
    ),
}
_CUSTOM = Entry(
    "custom",
    "",
    _custom_values,
    (*_BATCH_KEYS, "N_samples", "N_importance", "lindisp", "perturb", "skip_empty"),
)


def entry(name: str) -> Entry:
    """Return the entry for a value of `--model`."""
    return MODELS.get(name, _CUSTOM)


def short_name(name: str) -> str:
    """Return a value of `--model` without its file."""
    return name.rpartition(":")[2]


def new_model(settings: Settings, custom: "Custom | None" = None) -> "Model":
    """Make an untrained model, once `near` and `far` are settled. `custom` makes one that is not built in."""
    if settings.model.model in MODELS:
        return pkgutil.resolve_name(MODELS[settings.model.model].source)(settings)
    assert custom is not None
    return custom.build(settings)


def with_peers_sizes(config: Values) -> Values:
    """Fill in the keys that would otherwise let the reader choose a size for the images, which the peers never do."""
    return {"blender_factor": 1, "factor": 8} | config if config.get("model", "nerf") == "nerf" else config


def idle_keys(name: str) -> set[str]:
    """Return the keys that only other models use."""
    return {key for each in MODELS.values() for key in each.keys} - set(entry(name).keys)


def note_idle_keys(values: Mapping[str, Any]) -> None:
    """Name the keys that are set, and that have no effect on the model."""
    name = values.get("model", "nerf")
    unread = idle_keys(name)
    if idle := [key for key, value in values.items() if key in unread and value != OPTIONS[key].default]:
        log.info("These have no effect on the %s model: %s.", entry(name).title, ", ".join(idle))
