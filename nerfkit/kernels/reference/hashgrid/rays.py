"""Drawing a training batch. Every choice depends only on the step's key and the ray's index.

R  rays
"""

import torch
from torch import Tensor

from nerfkit.cameras.rays import Rays, pixel_rays
from nerfkit.kernels.hash_types import TILE_MEMORY, Deck, Draw, Shots, Source, Targets
from nerfkit.kernels.reference.random import uniforms


def draw_rays(source: Source, draw: Draw, which: range | None = None) -> tuple[Shots, Targets]:
    """These of the batch's rays, or all. On the CPU, where the pictures are."""
    which = range(draw.rays) if which is None else which
    (pictures, deck), rays = source, torch.arange(which.start, which.stop)
    random = uniforms(draw.key, rays)
    # Each ray has its own stretch of the deck, so a batch covers the images evenly.
    places = ((rays + random[:, 0].double()) * (len(deck.cards) / draw.rays)).long()
    tiles = deck.cards[places.clamp(max=len(deck.cards) - 1)]
    images, corners = pictures.tiles[tiles, 0], pictures.tiles[tiles, 1:].long()
    cameras = pictures.cameras[images]
    sizes = cameras[:, 16:18].long()
    column, row = (corners + (random[:, 1:3] * (sizes - corners).clamp(max=pictures.side)).long()).unbind(
        dim=1
    )
    within = row * sizes[:, 0] + column
    pixels = pictures.starts[images] + within

    counted = pictures.usable[pixels].float() if len(pictures.usable) else torch.ones(len(rays))
    rgba = pictures.rgba[pixels].float() / 255
    # Unless it was blended on white, a colour may be brighter than its alpha allows.
    alpha = rgba[:, 3:] if pictures.background else rgba.amax(dim=1, keepdim=True)
    shift = draw.tint * (random[:, 3:6] - pictures.background)
    shots = Shots(*pixel_rays(cameras, within), random[:, 6:], pictures.background + shift)
    return shots, Targets(rgba[:, :3] + shift * (1 - alpha), tiles, pixels, counted)


def steady_shots(rays: Rays, background: float) -> Shots:
    """For a picture, which leaves nothing to chance."""
    return Shots(*rays, torch.full_like(rays.origins[:, :2], 0.5), torch.full_like(rays.origins, background))


def record_errors(deck: Deck, tiles: Tensor, errors: Tensor) -> float:
    """Take note of a batch's [R] squared errors, and return the mean that they imply for all the pixels."""
    last = torch.cat([tiles.diff() != 0, torch.ones(1, dtype=torch.bool)])  # the tiles come in order
    deck.errors[tiles[last]] = deck.errors[tiles[last]].lerp(errors[last], TILE_MEMORY)
    return float((deck.worth[tiles] * errors).mean())
