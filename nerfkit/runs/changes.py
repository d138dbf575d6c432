"""What a command changes about the run that it resumes."""

import logging
import math
from collections.abc import Collection

from nerfkit.config.settings import ComputeSettings, RunSettings, Settings
from nerfkit.models.registry import OPTIONS, idle_keys, short_name, spec_of

log = logging.getLogger(__name__)

# These locate the run, or apply to one command only.
_COMMAND_KEYS = "basedir", "expname", "no_reload", "ft_path", "render_only", "render_test"
# A change to any other key leaves the experiment the same: it sets only a path, the run's length or its outputs.
_EXPERIMENT_KEYS = [
    key
    for key, known in OPTIONS.items()
    if key in ("backend", "precision") or known.group not in (RunSettings, ComputeSettings)
    if key not in ("datadir", "testskip", "N_iters", "max_time")
]


def experiment_changes(earlier: Settings, settings: Settings) -> list[str]:
    """Return the changed keys, among those that affect what a run learns."""
    before, now = earlier.values(), settings.values()
    if short_name(before["model"]) != short_name(now["model"]):
        return ["model"]
    ignored = {"model", *idle_keys(now["model"])}
    return [key for key in _EXPERIMENT_KEYS if key not in ignored and before[key] != now[key]]


def with_checkpoints_kept(settings: Settings, earlier: Settings, flags: Collection[str]) -> Settings:
    """Keep as many checkpoints as the run did, unless a flag says otherwise. A default must not delete any."""
    before, now = earlier.run.keep_checkpoints, settings.run.keep_checkpoints
    if "keep_checkpoints" in flags or (now or math.inf) >= (before or math.inf):
        return settings
    log.info("The run still keeps %s of its checkpoints. --keep_checkpoints changes that.", before or "all")
    return settings.changed(keep_checkpoints=before)


def report_changes(earlier: Settings, settings: Settings, is_finished: bool = False) -> bool:
    """Name each setting that differs from the checkpoint's. Returns whether any can spoil the model."""
    before, now = earlier.values(), settings.values()
    keys = [key for key in now if now[key] != before[key] and key not in _COMMAND_KEYS]
    changes = {key: f"{key} = {now[key]} (was {before[key]})" for key in keys}
    listed = ", ".join(changes.values())
    if changes and is_finished:
        log.info("These differ from the run's settings, and are not applied: %s.", listed)
    elif changes:
        level = logging.WARNING if experiment_changes(earlier, settings) else logging.INFO
        log.log(level, "Changed settings: %s.", listed)
    risks = {key: risk for key in keys if (risk := _risk(key, earlier, settings))}
    for key, risk in risks.items():
        log.warning("%s can spoil the model: %s.", changes[key], risk)
    return bool(risks)


def _risk(key: str, earlier: Settings, settings: Settings) -> str | None:
    before, now = earlier.values()[key], settings.values()[key]
    if key in ("near", "far"):
        is_narrower = (now > before) == (key == "near")
        return "what lies outside is cut off" if is_narrower else "the space that this adds was never trained"
    if key == "lrate" and now > before:
        return "a higher rate can undo what has been learnt"
    if key in ("refine_poses", "exposure") and before:
        return "it was fitted to the photos with those corrections"
    moves_samples = key == "lindisp" or (key in ("N_samples", "N_importance") and now < before)
    if moves_samples and key in spec_of(settings.model).keys:
        return "samples will miss surfaces that they used to meet"
    if key == "raw_noise_std" and now > before and key in spec_of(settings.model).keys:
        return "its densities were learnt with less noise"
    return None
