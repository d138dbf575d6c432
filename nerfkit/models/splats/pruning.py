"""Choosing the Gaussians that matter most to some views."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from nerfkit.host.progress import progress_bar

from .kernels import types as t
from .kernels.packing import INVISIBLE, zeros_like
from .kernels.rasteriser import Rasteriser
from .kernels.types import GaussianRows, Images, View

# Removing a Gaussian makes its neighbours matter more, so they are removed in rounds, or whole patches would go.
_KEPT_IN_A_ROUND, _MAX_ROUNDS = 0.8, 4


def most_important(
    rasteriser: Rasteriser,
    gaussians: GaussianRows,
    views: Sequence[View],
    candidates: Tensor,
    is_kept: Tensor,
    count: int,
) -> Tensor:
    """Return the sorted indices of `count` of the `candidates`, among which is every one that `is_kept` marks."""
    gaussians = gaussians._replace(rows=gaussians.rows.clone())
    logits = gaussians.rows[:, t.LOGIT].clamp_(max=t.MAX_LOGIT)
    total = len(candidates)
    rounds = min(_MAX_ROUNDS, math.ceil(math.log(count / total) / math.log(_KEPT_IN_A_ROUND)))
    random = torch.Generator().manual_seed(0)
    for done in progress_bar(range(1, rounds + 1), "Pruning", rounds):
        own = logits[candidates]
        logits.fill_(INVISIBLE)[candidates] = own
        scores = _squared_changes(rasteriser, gaussians, views, random)[candidates]
        scores[is_kept[candidates]] = math.inf
        candidates = candidates[scores.topk(round(total * (count / total) ** (done / rounds))).indices]
    return candidates.sort().values


def _squared_changes(
    rasteriser: Rasteriser, gaussians: GaussianRows, views: Sequence[View], random: torch.Generator
) -> Tensor:
    """Estimate by how much the images would change without each Gaussian, as a sum of squares over the pixels.

    A pixel is linear in one opacity, so that change is the opacity times its gradient. With a random sign on each
    pixel, the square of the backward pass's sum is on average the sum of the squares (Hutchinson's estimator).
    """
    gradient = zeros_like(gaussians)
    squares = torch.zeros_like(gradient.rows[:, t.LOGIT])
    for view in views:
        images, saved = rasteriser.forward(gaussians, view)
        signs = 2.0 * torch.randint(2, images.colour.shape, generator=random) - 1
        zeros = torch.zeros_like(images.opacity)
        rasteriser.backward(gaussians, view, saved, Images(signs.to(zeros), zeros, zeros), zeros, gradient)
        squares += gradient.rows[:, t.LOGIT].square()
        gradient.rows.zero_()
    return squares / (1 - gaussians.rows[:, t.LOGIT].sigmoid()).square()
