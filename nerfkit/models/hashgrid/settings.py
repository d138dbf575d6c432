"""The hash model's settings and defaults. It loads without torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nerfkit.config.options import between, option, options_of
from nerfkit.config.settings import FITTED_CHUNKS
from nerfkit.models.spec import ModelSpec, Values, with_time_limit

HASH_RATE = 0.03
_SECONDS = 120.0
# A step takes milliseconds, so nerf-pytorch's intervals between renders would leave little time to train.
_DEFAULTS = {"lrate": HASH_RATE, "N_iters": 10**6, "i_print": 500, "i_img": 0, "i_testset": 0, "i_video": 0}


@dataclass(frozen=True)
class HashSettings:
    """The hash model"""

    hash_bits: int = option(19, "each level has at most 2 to the power of this many entries", between(8, 24))
    hash_levels: int = option(6, "levels of the hash grid", between(2, 32))
    hash_features: int = option(8, "features in an entry of the hash grid", between(1, 32))
    hash_width: int = option(64, "units in the hidden layer of each network", between(4, 1024))
    batch_samples: int | None = option(
        None, "samples that get a gradient in a step; grows during the run if left out", between(64, 1 << 22)
    )


def _defaults(config: Values | None, flags: Mapping[str, Any], is_foreign: bool) -> Values:
    return _DEFAULTS | FITTED_CHUNKS | with_time_limit(_SECONDS, config, flags, is_foreign)


SPEC = ModelSpec(
    title="hash",
    summary="a quick hash grid",
    source=f"{__package__}.model:HashModel",
    settings=HashSettings,
    defaults=_defaults,
    keys=tuple(options_of(HashSettings)),
    shape=("hash_bits", "hash_levels", "hash_features", "hash_width"),
    is_unbounded=True,
    tables=("field.table",),
    optimizer_state=("muon.", "rmsprop.", "focus", "life"),
)
