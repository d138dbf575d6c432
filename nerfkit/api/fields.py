"""The samplers and the compositor, for a field of your own. All of it is plain torch, on the inputs' device.

R  rays      S  samples on each
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from nerfkit.cameras.rays import Rays
from nerfkit.errors import InputError
from nerfkit.models.field_model import query_field
from nerfkit.rays import compositing, sampling
from nerfkit.rays.output import Sight


def stratified_depths(near: float, far: float, count: int, like: Tensor, *, jitter: bool = False) -> Tensor:
    """Return [R, count] even depths for [R, 3] rays `like`. `jitter` moves each at random within its stratum."""
    if not (near < far and count >= 3):
        raise InputError("sampling needs near to be less than far, and at least 3 samples")
    even = sampling.even_depths(near, far, count, in_disparity=False).to(like).expand(len(like), -1)
    return sampling.jittered(even[0], torch.rand_like(even)) if jitter and len(like) else even


def importance_depths(depths: Tensor, weights: Tensor, count: int, *, jitter: bool = False) -> Tensor:
    """Return the [R, S] `depths` and `count` more where the [R, S] weights are, sorted. Those have no gradient."""
    shape = len(depths), count
    uniform = torch.rand(shape, device=depths.device) if jitter else torch.linspace(0, 1, count).expand(shape)
    added = sampling.importance_depths(depths.detach(), weights.detach(), uniform.to(depths))
    return torch.cat([depths, added], dim=1).sort().values


def composite(
    density: Tensor, colour: Tensor, depths: Tensor, directions: Tensor, background: float | Tensor = 1.0
) -> tuple[Sight, Tensor]:
    """Return what [R, 3] rays see, and the [R, S] weights, from [R, S] densities and depths and [R, S, 3] colours.

    Each sample stands for the stretch up to the next, and the last for none.
    """
    weights = compositing.sample_weights(density, sampling.interval_lengths(depths, directions, last=0.0))
    opacity = weights.sum(dim=1)
    shown = compositing.composite(weights, colour) + background * (1 - opacity[:, None])
    return Sight(shown, opacity, compositing.middle(weights, depths)), weights


def render_field(
    field: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
    origins: Tensor,
    directions: Tensor,
    near: float,
    far: float,
    *,
    samples: int = 64,
    importance: int = 0,
    jitter: bool = False,
    background: float | Tensor = 1.0,
) -> Sight:
    """Render [..., 3] rays through `field`, with gradients to it and to them.

    `field` takes [N, 3] points and [N, 3] unit directions, and gives [N] densities of at least 0 and [N, 3] colours.
    With `importance`, a first pass without gradients places that many more samples.
    """
    rays, shape = flat_rays(origins, directions)

    def render(depths: Tensor) -> tuple[Sight, Tensor]:
        views = F.normalize(rays.directions, dim=1).repeat_interleave(depths.shape[1], dim=0)
        density, colour = query_field(field, rays.at(depths).flatten(0, 1), views)
        density, colour = density.reshape(depths.shape), colour.reshape(*depths.shape, 3)
        return composite(density, colour, depths, rays.directions, background)

    depths = stratified_depths(near, far, samples, rays.directions, jitter=jitter)
    if importance:
        with torch.no_grad():
            depths = importance_depths(depths, render(depths)[1], importance, jitter=jitter)
    return Sight(*(each.reshape(shape + each.shape[1:]) for each in render(depths)[0]))


def flat_rays(origins: Tensor, directions: Tensor) -> tuple[Rays, torch.Size]:
    """Return [..., 3] origins and directions as a row of rays, and the shape that they had."""
    try:
        both = torch.broadcast_tensors(origins, directions)
    except RuntimeError:
        both = ()
    if not both or not origins.shape[-1:] == directions.shape[-1:] == (3,):
        raise InputError(
            f"origins and directions must be [..., 3], not {list(origins.shape)} and {list(directions.shape)}"
        )
    x, y, z = directions.detach().abs().unbind(dim=-1)
    sizes = x + y + z  # for a whole image, `isfinite` and `any` on every number would be a tenth of its time
    if not (origins.detach().float().sum().isfinite() and ((sizes > 0) & (sizes < math.inf)).all()):
        raise InputError("origins and directions must be finite, and no direction may be zero")
    return Rays(*(each.reshape(-1, 3) for each in both)), both[0].shape[:-1]
