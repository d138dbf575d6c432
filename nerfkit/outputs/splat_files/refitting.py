"""Closing the gaps that pruning leaves, by fitting the remaining Gaussians to the whole model's images."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from nerfkit.cameras.camera import Camera
from nerfkit.data.scene import subsample
from nerfkit.host.progress import progress_bar
from nerfkit.models.base import RenderOptions
from nerfkit.outputs.renderer import Renderer
from nerfkit.outputs.splat_files.splats import Splats

_STEPS = 300
_VIEWS, _VIEW_PIXELS = 100, 700_000  # at most
# A mean's learning rate is a share of its Gaussian's size. Fitting the higher harmonics too would gain little.
_RATES = {"means": 0.08, "log_scales": 0.04, "quaternions": 0.01, "opacity_logits": 0.1, "sh_dc": 0.015}
_LAST_RATE = 0.05  # the share of them that is left at the end


def with_splats(renderer: Renderer, splats: Splats) -> Renderer:
    """Return a renderer of these Gaussians, in place of its model's own and without its crop."""
    model = copy.deepcopy(renderer.model)
    model.field_module.load_state_dict(
        {name: torch.from_numpy(part) for name, part in splats.arrays().items()}
    )
    model.use_backend(renderer.backend)
    return replace(renderer, model=model, crop=None)


def refitted(splats: Splats, renderer: Renderer, cameras: Sequence[Camera]) -> Splats:
    """Return some of the renderer's Gaussians, changed so that they look more like all of them from these cameras."""
    cameras = [camera.shrunk_to(_VIEW_PIXELS) for camera in subsample(cameras, _VIEWS)]
    targets = [torch.from_numpy(renderer.render(camera).rgb) for camera in cameras]
    model = with_splats(renderer, splats).model
    parameters = {name: model.field_module.get_parameter(name).requires_grad_() for name in _RATES}
    means = parameters["means"].detach()
    sizes = parameters["log_scales"].detach().amax(dim=1, keepdim=True).exp()
    groups = [{"params": parameters[name], "lr": rate} for name, rate in _RATES.items()]
    adam = torch.optim.Adam(groups, betas=(0.75, 0.99), eps=1e-15)
    order = np.resize(np.random.default_rng(0).permutation(len(cameras)), _STEPS)
    decay = torch.optim.lr_scheduler.LinearLR(adam, 1, _LAST_RATE, _STEPS)
    options = RenderOptions(depth=False, check_interrupt=renderer.check_interrupt)
    for index in progress_bar(order, "Refitting", _STEPS):
        with torch.enable_grad():
            colour = model.render(cameras[index], options).colour
            (colour - targets[index].to(colour) / 255).square().mean().backward()
        before = means.clone()
        adam.step()
        means.copy_(before.lerp_(means, sizes))
        model.zero_grad()
        decay.step()
    fitted: dict[str, Any] = {name: part.detach().cpu().numpy() for name, part in parameters.items()}
    return replace(splats, **fitted)
