"""LPIPS (Zhang and others, 2018) with the VGG-16 backbone, in version 0.1, as the NeRF papers report it."""

import importlib.metadata
import logging
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

from nerfkit.errors import InputError
from nerfkit.host.extras import require

log = logging.getLogger(__name__)

BACKBONE = "timm/vgg16.tv_in1k"
# The indices of each block's convolutions in VGG's `features`.
_BLOCKS = (0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28)
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # of ImageNet
_MIN_SIDE = 16  # which four poolings bring to 1


@dataclass(eq=False, repr=False)
class Lpips:
    weights: Mapping[str, Tensor]  # of the backbone and the linear layers, named as in their files

    @classmethod
    def pretrained(cls) -> "Lpips":
        require("--lpips", "lpips", "huggingface_hub")
        from huggingface_hub import hf_hub_download

        log.info("LPIPS uses %s from Hugging Face, which is downloaded once, and is 550 MB.", BACKBONE)
        try:
            path = hf_hub_download(BACKBONE, "model.safetensors")
        except OSError as error:
            cause = " ".join(str(error).split())
            raise InputError(f"--lpips: {BACKBONE} cannot be downloaded ({cause})") from None
        backbone = {key: part for key, part in safetensors.torch.load_file(path).items() if "features" in key}
        # The package is not imported, since that needs a torchvision that fits this torch.
        linear = importlib.metadata.distribution("lpips").locate_file("lpips/weights/v0.1/vgg.pth")
        return cls(backbone | torch.load(str(linear), "cpu", weights_only=True))

    @torch.no_grad()
    def __call__(
        self, render: np.ndarray, photo: np.ndarray, device: torch.device, mask: np.ndarray | None = None
    ) -> float | None:
        """Return the distance between two [height, width, 3] uint8 images, or None if they are too small.

        Outside the mask both images are made grey, and each layer's mean is weighted by it.
        """
        if min(render.shape[:2]) < _MIN_SIDE:
            return None
        mask = np.ones(render.shape[:2], bool) if mask is None else mask
        images = (np.stack([render, photo]) / 255 - _MEAN) / _STD * mask[..., None]
        features = torch.from_numpy(images).float().permute(0, 3, 1, 2).to(device)
        valid = torch.from_numpy(mask)[None].float().to(device)
        total = 0.0
        for block, layers in enumerate(_BLOCKS):
            if block:
                features = F.max_pool2d(features, 2)
                valid = F.avg_pool2d(valid, 2)
            for layer in layers:
                weight, bias = (self.weights[f"features.{layer}.{k}"].to(device) for k in ("weight", "bias"))
                features = F.conv2d(features, weight, bias, padding=1).relu_()
            a, b = F.normalize(features, dim=1, eps=1e-10)
            linear = self.weights[f"lin{block}.model.1.weight"].to(device).flatten()
            total += float(((a - b).square() * valid).sum(dim=(1, 2)) @ linear / valid.sum().clamp(min=1e-9))
        return total
