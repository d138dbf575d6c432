"""Putting the training pictures on the card, if they fit."""

import logging
from typing import Any

import torch

from nerfkit.kernels.room import free_bytes

log = logging.getLogger(__name__)

_MOST = 0.4  # of the free memory


def moved_in(pictures: Any, device: torch.device) -> Any:
    """The same named tuple with its tensors copied to the device, or None."""
    size = sum(part.nbytes for part in pictures if isinstance(part, torch.Tensor))
    if size > _MOST * (free := free_bytes(device)):
        log.info(
            "The images need %.3g GB, and the card has %.3g GB free, so batches are drawn on the host, more slowly.",
            size / 1e9,
            free / 1e9,
        )
        return None
    return pictures._make(
        part.to(device, copy=True).contiguous() if isinstance(part, torch.Tensor) else part
        for part in pictures
    )
