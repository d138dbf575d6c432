"""The splat model's settings and defaults. It loads without torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nerfkit.config.options import between, option, options_of
from nerfkit.config.settings import FITTED_CHUNKS
from nerfkit.models.spec import ModelSpec, Values, with_time_limit

_SECONDS = 300.0
# `lrate` multiplies the rates of all the parameters, each of which has its own.
_DEFAULTS = {"lrate": 1.0, "N_iters": 10**6, "i_print": 200, "i_img": 0, "i_testset": 0, "i_video": 0}


@dataclass(frozen=True)
class SplatSettings:
    """The splat model"""

    max_splats: int | None = option(
        None,
        "Gaussians to grow to; suits the time, the scene and the memory if left out",
        between(16, 1 << 25),
    )
    sh_degree: int = option(
        3, "of the spherical harmonics; 0 is the same colour from every side", between(0, 3)
    )


def _defaults(config: Values | None, flags: Mapping[str, Any], is_foreign: bool) -> Values:
    return _DEFAULTS | FITTED_CHUNKS | with_time_limit(_SECONDS, config, flags, is_foreign)


SPEC = ModelSpec(
    title="splat",
    summary="Gaussian splats",
    source=f"{__package__}.model:SplatModel",
    settings=SplatSettings,
    defaults=_defaults,
    keys=tuple(options_of(SplatSettings)),
    shape=("sh_degree",),
    is_unbounded=True,
    starts_from_nerf=True,
    tables=("sh_rest",),
    optimizer_state=("sparse_adam.",),
)
