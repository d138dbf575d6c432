"""Comparing a backend's kernels with their plain twins. The GPU's self-test and the CPU's tests both run these."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from nerfkit.cameras.box import Box
from nerfkit.cameras.camera import Camera
from nerfkit.cameras.lens import Lens
from nerfkit.cameras.poses import from_quaternion
from nerfkit.compute.self_test.checks import CheckSetup, agree
from nerfkit.compute.work import Work
from nerfkit.host.process_group import ProcessGroup

from . import types as t
from .packing import blank, parameter_views, zeros_like
from .rasteriser import Rasteriser
from .reference import TorchRasteriser
from .types import GaussianRows, Images, View

LENSES = Lens(), Lens(0.1, -0.05, 0.01, 0.002, 0.01, -0.02), Lens(0.05, -0.01, fisheye=1)
_COUNT = 90


def random_gaussians(count: int) -> GaussianRows:
    """Return Gaussians round the origin: needles and discs, faint and opaque, some with colours below 0."""
    gaussians = blank(count, torch.device("cpu"))
    parameters = parameter_views(gaussians, count, 15)
    for view in parameters.values():
        view.copy_(torch.randn(view.shape))
    parameters["log_scales"].mul_(0.6).sub_(1.6)
    parameters["opacity_logits"].mul_(3)
    parameters["sh_rest"].mul_(0.3)
    return gaussians


def random_view(lens: Lens, width: int, height: int, crop: Box | None = None) -> View:
    """Return a view from among those Gaussians, so that some are beside it and some behind."""
    rotation = from_quaternion(torch.randn(1, 4).double().numpy())[0]
    pose = np.column_stack([rotation, 2 * rotation[:, 2]])
    camera = Camera(pose, 0.7 * width, 0.8 * width, 0.52 * width, 0.45 * height, width, height, lens)
    return View(t.view_numbers(camera, 0.3, crop), width, height, (1.0, 0.5, 0.0))


def check_rasterising(kind: Callable[[Work], Rasteriser], setup: CheckSetup, width: int, height: int) -> None:
    """Compare images and gradients through each kind of lens. One view has a crop, and one no higher harmonics."""
    crop = Box(np.zeros(3), np.array([3.0, 2, 4]), from_quaternion(np.array([[1.0, 0.2, 0.3, 0]]))[0])
    for index, lens in enumerate(LENSES):
        gaussians = random_gaussians(_COUNT)
        view = random_view(lens, width, height, crop if index == 1 else None)._replace(has_rest=index < 2)
        upstream = (
            Images(torch.randn(height, width, 3), *torch.randn(2, height, width)),
            torch.rand(height, width),
        )
        ours = _results(kind(Work()), setup.to_device(gaussians), view, *setup.to_device(upstream))
        theirs = _results(TorchRasteriser(Work()), gaussians, view, *upstream)
        for name in theirs:
            agree(name, ours[name], theirs[name], 2e-3, outliers=0.03)


def _results(
    rasteriser: Rasteriser, gaussians: GaussianRows, view: View, upstream: Images, errors: Tensor
) -> dict[str, Tensor]:
    images, saved = rasteriser.forward(gaussians, view)
    medians = rasteriser.forward(gaussians, view._replace(median_depth=True))[0].inverse_depth
    gradient = zeros_like(gaussians)
    rasteriser.backward(gaussians, view, saved, upstream, errors, gradient)
    results = {f"the {name}": image.flatten(0, 1) for name, image in images._asdict().items()}
    results |= {
        f"the gradient of {name}": part for name, part in parameter_views(gradient, _COUNT, 15).items()
    }
    if not view.has_rest:
        del results["the gradient of sh_rest"]
    return results | {"the median depth": medians.flatten(), "the sums": gradient.rows[:, t.PARAMETERS :]}


def check_adam(kind: Callable[[Work], Rasteriser], setup: CheckSetup) -> None:
    """Compare four steps. The second is not finite, and must only clear the gradient."""
    start = random_gaussians(_COUNT)
    ours = kind(Work()).new_optimizer(setup.to_device(start), ProcessGroup())
    theirs = TorchRasteriser(Work()).new_optimizer(
        GaussianRows._make(part.clone() for part in start), ProcessGroup()
    )
    rates, pixels = torch.rand(t.ROW + t.REST), torch.rand(len(start.rows))
    for step in range(4):
        is_seen = torch.rand(2, len(start.rows), 1) < 0.5
        gradients = [torch.randn(part.shape) * seen for part, seen in zip(start, is_seen, strict=True)]
        for each in ours, theirs:
            each.rates.copy_(rates)
            each.moments[:, t.ROW + t.PIXEL].copy_(pixels)
            for total, gradient in zip(each.gradients, gradients, strict=True):
                total.add_(gradient.to(total.device))
            rate, factor, is_finite = each.values.new_tensor([[0.1], [0.5], [step != 1]])
            each.step(rate, factor, is_finite > 0)
    for name, a, b, before in zip(GaussianRows._fields, ours.gaussians, theirs.gaussians, start, strict=True):
        agree(f"the change in the {name}", a - before.to(a.device), b - before, 1e-4)
    agree("the moments", ours.moments, theirs.moments, 1e-5)
