"""A dome of large Gaussians round a scene, so that a new view finds no hole where no photo looked.

Training never draws it. It would stand in for distant walls, and leave those transparent.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nerfkit.cameras.box import Box
from nerfkit.data.extent import Subject

from .gaussians import Gaussians

# These three are multiples of the cameras' distance from the subject.
FARTHEST = 30.0  # from a camera to a Gaussian that is placed on the scene
_TRAINED = 1.6 * FARTHEST  # from the subject to the faces of the cube that is trained
_RADIUS = 3 * FARTHEST  # of the dome, which lies outside that cube
# With fewer, each would be so large that from beside a wide camera it reached into the frame.
DOME_COUNT = 2400
_SIZE = 0.6  # of the distance between neighbours
_LOGIT = 4.0
_POINTS, _NEAREST = 8000, 24  # among which, and from which, a colour is taken


def trained_space(subject: Subject) -> Box:
    """Return a box that holds all the Gaussians but the dome's."""
    return Box(subject.centre, np.full(3, 2 * _TRAINED * subject.distance), np.eye(3))


def is_in_dome(means: Tensor, subject: Subject) -> Tensor:
    return (means - means.new_tensor(subject.centre)).norm(dim=1) > 0.95 * _RADIUS * subject.distance


def is_untrained_dome(gaussians: Gaussians) -> Tensor:
    """Mark the dome in a checkpoint, which has no subject. Its Gaussians alone are still as they were made."""
    is_round = (gaussians.log_scales == gaussians.log_scales[:, :1]).all(dim=1)
    return is_round & (gaussians.opacity_logits == _LOGIT)


def dome(places: Tensor, colours: Tensor, subject: Subject) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the places, colours, sizes and logits of Gaussians on a Fibonacci sphere.

    Each takes the colour of those of the scene's [M, 3] places that lie most nearly in its direction.
    """
    heights = 1 - (2 * torch.arange(DOME_COUNT) + 1) / DOME_COUNT
    turns = torch.arange(DOME_COUNT) * math.pi * (3 - math.sqrt(5))
    across = (1 - heights**2).sqrt()
    directions = torch.column_stack([across * turns.cos(), across * turns.sin(), heights])
    centre, radius = places.new_tensor(subject.centre), _RADIUS * subject.distance
    some = torch.arange(_POINTS) * len(places) // _POINTS
    nearest = (directions @ F.normalize(places[some] - centre, dim=1).T).topk(_NEAREST).indices
    sizes = torch.full((DOME_COUNT,), _SIZE * radius * math.sqrt(4 * math.pi / DOME_COUNT))
    return (
        centre + radius * directions,
        colours[some[nearest]].mean(dim=1),
        sizes,
        torch.full_like(sizes, _LOGIT),
    )
