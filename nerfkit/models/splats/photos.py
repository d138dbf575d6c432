"""The photo of a training step, at that step's resolution and over its background."""

import cv2
import numpy as np
import torch
from torch import Tensor

from nerfkit.cameras.camera import Camera
from nerfkit.data.pixels import PixelStore
from nerfkit.data.scene import resized_mask
from nerfkit.rays.batch import ImageBatch

from .kernels.rasteriser import Photo


def photo_for(store: PixelStore, index: int, camera: Camera) -> Photo:
    """Return a photo at the camera's size."""
    rgba, usable = store.image(index), store.mask(index)
    size = camera.width, camera.height
    if size != rgba.shape[1::-1]:
        rgba = cv2.resize(rgba, size, interpolation=cv2.INTER_AREA)
        if usable is not None:
            usable = resized_mask(usable, size)
    usable = np.zeros((0, 0), bool) if usable is None else usable
    return Photo(torch.from_numpy(rgba), torch.from_numpy(usable), store.white)


def batch_of(store: PixelStore, index: int, camera: Camera, background: Tensor) -> ImageBatch:
    """Return a photo as a batch over a [3] `background`, on that one's device.

    The colours lie in memory channel by channel, on which torch's operations are several times as fast.
    """
    photo = photo_for(store, index, camera)
    rgba = photo.rgba.to(background.device).flatten(0, 1).T.contiguous() / 255
    # Over black, colour under zero alpha is trained on.
    alpha = rgba[3] if photo.is_on_white else rgba.amax(dim=0)
    colour = (rgba[:3] + (background[:, None] - float(photo.is_on_white)) * (1 - alpha)).T
    weight = photo.usable.to(rgba).flatten() if len(photo.usable) else torch.ones_like(alpha)
    images = torch.full((), index, device=background.device).expand(len(colour))
    size = store.cameras[index].width, store.cameras[index].height
    return ImageBatch(camera, colour, background.expand_as(colour), weight, images, size)
