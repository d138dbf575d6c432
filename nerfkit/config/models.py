"""Which keys each model uses, and the hash model's own defaults."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

from nerfkit.config.settings import FITTED_CHUNKS, OPTIONS, HashSettings, ModelSettings, SamplingSettings

log = logging.getLogger(__name__)

HASH_RATE = 0.03
_HASH_SECONDS = 120.0
# Its steps take milliseconds, so the peers' intervals would leave it little time to train.
_HASH_DEFAULTS = {
    "lrate": HASH_RATE,
    "N_iters": 10**6,
    "i_print": 500,
    "i_img": 0,
    "i_testset": 0,
    "i_video": 0,
    **FITTED_CHUNKS,
}


def _keys(group: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(group)}


_HASH_ONLY = _keys(HashSettings)
_CLASSIC_ONLY = (_keys(ModelSettings) | _keys(SamplingSettings)) - {"model", "near", "far"} | {
    "N_rand",
    "lrate_decay",
    "no_batching",
    "precrop_iters",
    "precrop_frac",
    "valid_ratio",
}


def hash_values(config: Mapping[str, Any] | None, flags: Mapping[str, Any]) -> dict[str, Any]:
    """The values under the flags of a hash run. `config` may have been written for either model."""
    values: dict[str, Any] = {"white_bkgd": True} if config is None else dict(config)
    is_classic = config is not None and config.get("model") != "hash"
    if is_classic:
        aside = [key for key in values if key in _CLASSIC_ONLY | {"lrate", *FITTED_CHUNKS}]
        if aside:
            log.info(
                "The hash model sets aside the config's keys for the classic model: %s.", ", ".join(aside)
            )
        values = {key: value for key, value in values.items() if key not in aside}
        if "expname" in values:
            values["expname"] += "-hash"
    # The clock suits every device. A count of classic steps says nothing about this model, and is only a limit.
    if flags.get("N_iters") is None and (is_classic or "N_iters" not in values):
        values = {"max_time": _HASH_SECONDS} | values
    return _HASH_DEFAULTS | values


def note_idle_keys(values: Mapping[str, Any]) -> None:
    """Name the keys that are set, and belong to the other model."""
    is_hash = values.get("model") == "hash"
    others = _CLASSIC_ONLY if is_hash else _HASH_ONLY
    if idle := [key for key, value in values.items() if key in others and value != OPTIONS[key].default]:
        log.info(
            "These have no effect on the %s model: %s.", "hash" if is_hash else "classic", ", ".join(idle)
        )
