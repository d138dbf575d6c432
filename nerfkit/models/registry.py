"""The models that `--model` can name, and every setting, with theirs. It loads without torch."""

import logging
import pkgutil
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from nerfkit.config import settings as shared
from nerfkit.config.options import Rule, option, options_of
from nerfkit.config.settings import FITTED_CHUNKS, Settings
from nerfkit.models.hashgrid import settings as hashgrid
from nerfkit.models.nerf import settings as nerf
from nerfkit.models.spec import RAY_BATCH_KEYS, ModelSpec, Values
from nerfkit.models.splats import settings as splats

if TYPE_CHECKING:
    from nerfkit.models.base import Representation

log = logging.getLogger(__name__)

MODELS = {"nerf": nerf.SPEC, "hash": hashgrid.SPEC, "splat": splats.SPEC}
SPLAT_MODEL = "splat"  # which draws other programs' files, and is fitted to a NeRF for an export
_DEFAULT_MODEL = "hash"
_CLASSIC_MODEL = "nerf"  # the model of a config that names none, as nerf-pytorch's and jrender's do not
_SUMMARIES = ", ".join(f"{name} is {spec.summary}" for name, spec in MODELS.items())
_NAME = re.compile("|".join([*MODELS, r".+\.py:\w+"]))
_NAME_RULE = Rule(lambda name: bool(_NAME.fullmatch(name)), f"one of {', '.join(MODELS)}, FILE.py:CLASS")


@dataclass(frozen=True)
class _ModelChoice:
    """The model"""

    model: str = option(_CLASSIC_MODEL, f"{_SUMMARIES}, and FILE.py:CLASS is your own", _NAME_RULE)


_MODEL_GROUPS = [spec.settings for spec in MODELS.values()]
OPTIONS = options_of(shared.RunSettings, shared.DataSettings, _ModelChoice, *_MODEL_GROUPS)
OPTIONS |= options_of(shared.SamplingSettings, shared.TrainSettings, shared.ComputeSettings)
ALIASES = {"random_seed": "seed"}
_CUSTOM_DEFAULTS = {"white_bkgd": True, "N_importance": 64, "N_rand": 1024, "N_iters": 10_000, "i_img": 5000}


def _custom_defaults(config: Values | None, flags: Mapping[str, Any], is_foreign: bool) -> Values:
    if config is None:
        return _CUSTOM_DEFAULTS | {"lrate": 5e-3, "lrate_decay": 10.0} | FITTED_CHUNKS
    if "expname" in config and config.get("model", _CLASSIC_MODEL) in MODELS:
        return config | {"expname": f"{config['expname']}-{short_name(flags['model'])}"}
    return config


_CUSTOM_KEYS = *RAY_BATCH_KEYS, "N_samples", "N_importance", "lindisp", "perturb", "skip_empty"
_CUSTOM = ModelSpec("custom", _custom_defaults, _CUSTOM_KEYS)


def spec_of(name: str) -> ModelSpec:
    """Return what is known of a value of `--model`."""
    return MODELS.get(name, _CUSTOM)


def short_name(name: str) -> str:
    """Return a value of `--model` without its file."""
    return name.rpartition(":")[2]


def new_settings(values: Mapping[str, Any]) -> Settings:
    """Return settings from values under their config keys. The rest take the defaults that they are declared with."""
    return Settings(_CLASSIC_MODEL, tuple(group() for group in _MODEL_GROUPS)).changed(**values)


def new_model(settings: Settings) -> "Representation":
    """Make an untrained built-in model, once `near` and `far` are settled."""
    return pkgutil.resolve_name(MODELS[settings.model].source)(settings)


def quick_nerf_settings(settings: Settings) -> Settings:
    """Return a run's settings for the NeRF that its model starts from, without those that only suit that model."""
    return settings.changed(model=_DEFAULT_MODEL, lrate=hashgrid.HASH_RATE, grad_clip=0.0, accumulate=1)


def default_model(flags: Mapping[str, Any], model_of_weights: str | None) -> str:
    """Choose the model of a command without a config. `model_of_weights` is that of `ft_path`, if it is nerfkit's."""
    for name, spec in MODELS.items():
        is_candidate = spec.starts_from_nerf if flags.get("ft_path") else name != _DEFAULT_MODEL
        if is_candidate and (own := [key for key in spec.keys if flags.get(key) is not None]):
            if name != model_of_weights:
                log.info("This uses the %s model, since %s is a setting of its own.", spec.title, own[0])
            return name
    if flags.get("ft_path"):
        # Any other file is taken for nerf-pytorch's. Loading says what is wrong with one that is not.
        return model_of_weights if model_of_weights in MODELS else _CLASSIC_MODEL
    return _DEFAULT_MODEL


def default_values(config: Values | None, flags: Mapping[str, Any]) -> Values:
    """Return the config's values over the defaults of the model that it or the flags name."""
    name = ((config or {}) | dict(flags)).get("model") or _CLASSIC_MODEL
    is_foreign = config is not None and config.get("model", _CLASSIC_MODEL) != name
    if config and is_foreign and name in MODELS and name != _CLASSIC_MODEL:
        config = _adapted(config, name)
    return spec_of(name).defaults(config, flags, is_foreign)


def _adapted(config: Values, name: str) -> Values:
    """Return what another model's config says of the scene and the run, under a new name for the run."""
    if aside := [key for key in config if key in (*idle_keys(name), "lrate", *FITTED_CHUNKS)]:
        words = "The %s model sets aside the config's keys for the %s model: %s."
        own = spec_of(config.get("model", _CLASSIC_MODEL))
        log.info(words, MODELS[name].title, own.title, ", ".join(aside))
    values = {key: value for key, value in config.items() if key not in aside}
    if "expname" in values:
        values["expname"] += f"-{name}"
    return values


def with_classic_sizes(config: Values) -> Values:
    """Give a classic config nerf-pytorch's image sizes, where the reader would otherwise choose a size itself."""
    is_classic = config.get("model", _CLASSIC_MODEL) == _CLASSIC_MODEL
    return {"blender_factor": 1, "factor": 8} | config if is_classic else config


def idle_keys(name: str) -> set[str]:
    """Return the keys that only other models use."""
    spec = spec_of(name)
    used = *spec.keys, *(MODELS[_DEFAULT_MODEL].keys if spec.starts_from_nerf else ())
    return {key for each in MODELS.values() for key in each.keys} - set(used)


def note_idle_keys(values: Mapping[str, Any]) -> None:
    """Name the keys that are set, and that have no effect on the model."""
    name = values.get("model", _CLASSIC_MODEL)
    unread = idle_keys(name)
    if idle := [key for key, value in values.items() if key in unread and value != OPTIONS[key].default]:
        log.info("These have no effect on the %s model: %s.", spec_of(name).title, ", ".join(idle))
