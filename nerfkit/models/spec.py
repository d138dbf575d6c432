"""What is known of a model before it is made. It loads without torch."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

Values = dict[str, Any]  # settings under their config keys

RAY_BATCH_KEYS = "N_rand", "lrate_decay", "no_batching", "precrop_iters", "precrop_frac", "valid_ratio"
"""The settings of the NeRF paper's schedule."""


class ModelSpec(NamedTuple):
    """A built-in model gives one of these in its `settings.py`. Code is named as text, so that it loads on use."""

    title: str  # in messages
    # Gives its defaults, from the config if there is one, the flags, and whether the config is another model's.
    defaults: Callable[[Values | None, Mapping[str, Any], bool], Values]
    keys: tuple[str, ...]  # the settings that it uses, of those that not every model does
    summary: str = ""  # in the help for --model
    source: str = ""  # its class, which is made from the Settings
    settings: Any = None  # the dataclass of its own settings
    # The settings under which its weights would not fit, or would mean something else.
    shape: tuple[str, ...] = ()
    switches: tuple[str, ...] = ()  # those for which only a change to or from 0 does that
    is_unbounded: bool = False  # whether its rays go on for ever in a scene with a background
    starts_from_nerf: bool = False  # whether a fresh one needs a trained ray model, for `start_from`
    quicker: str = ""  # advice for a run that is long
    tables: tuple[str, ...] = ()  # the tensors that a compact checkpoint stores in 8 bits
    # How the keys of the large parts of its training state begin. A compact checkpoint leaves them out.
    optimizer_state: tuple[str, ...] = ("adam.",)
    exports: Mapping[str, str] = {}  # by a file's suffix, the module that writes it for another program


def with_time_limit(
    seconds: float, config: Values | None, flags: Mapping[str, Any], is_foreign: bool
) -> Values:
    """Return the config's values, or a white background without one, and `max_time` unless steps are asked for."""
    values: Values = {"white_bkgd": True} if config is None else config
    # A time limit suits every device. Another model's count of steps says nothing about this one, and is only a limit.
    if flags.get("N_iters") is None and (is_foreign or "N_iters" not in values):
        return {"max_time": seconds} | values
    return values
