"""The splat model's plain twins against finite differences and outside facts, and the CPU's kernels against them."""

import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.lens import Lens
from nerfkit.cameras.poses import from_quaternion
from nerfkit.compute.self_test.checks import CheckSetup
from nerfkit.compute.work import Work
from nerfkit.models.splats.kernels import checks, formulas
from nerfkit.models.splats.kernels import types as t
from nerfkit.models.splats.kernels.cpu import rasteriser as cpu
from nerfkit.models.splats.kernels.packing import blank, parameter_views, zeros_like
from nerfkit.models.splats.kernels.reference import Projected, TorchRasteriser, project, rasterise
from nerfkit.models.splats.kernels.types import GaussianRows, Images, View
from nerfkit.models.splats.neighbours import neighbour_distances
from tests.helpers import relative_error

SETUP = CheckSetup(torch.device("cpu"), torch.float32, 0)
LENSES = pytest.mark.parametrize("lens", checks.LENSES, ids=["pinhole", "distorted", "fisheye"])
BOTH = pytest.mark.parametrize("kind", [TorchRasteriser, cpu.CpuRasteriser])
AHEAD = Camera(np.eye(3, 4), 20, 20, 16.5, 12.5, 33, 25)  # it looks along -z


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def round_gaussians(*rows):
    """Each row is a mean, a scale, an opacity and a colour."""
    gaussians = blank(len(rows), torch.device("cpu"))
    for row, (mean, scale, opacity, colour) in zip(gaussians.rows, rows, strict=False):
        dc = [(value - 0.5) / t.SH_DC for value in colour]
        row[:14] = torch.tensor(
            [*mean, *[math.log(scale)] * 3, 2, 0, 0, 0, math.log(opacity / (1 - opacity)), *dc]
        )
    return gaussians


def view_of(camera, **changes):
    return View(t.view_numbers(camera, 0.2), camera.width, camera.height, (0.0, 0.0, 0.0), **changes)


@LENSES
def test_the_projections_gradient_is_its_finite_difference(lens):
    rows, rest = (part[:12].double().requires_grad_() for part in checks.random_gaussians(12))
    view = checks.random_view(lens, 20, 15)
    assert len(project(GaussianRows(rows, rest), view).centres) > 6
    assert torch.autograd.gradcheck(
        lambda *parts: project(GaussianRows(*parts), view), (rows, rest), fast_mode=True
    )


def test_the_blendings_gradient_is_its_finite_difference():
    view = checks.random_view(Lens(), 8, 6)
    projected = [part.double().requires_grad_() for part in project(checks.random_gaussians(30), view)]
    pixels = torch.rand(40, 2).double() * torch.tensor([8, 6])
    assert rasterise(Projected(*projected), pixels, view)[:, 6].mean() > 0.3
    assert torch.autograd.gradcheck(
        lambda *parts: rasterise(Projected(*parts), pixels, view), projected, fast_mode=True
    )


@LENSES
def test_a_small_gaussian_is_projected_as_the_cameras_own_lens_projects_its_points(lens):
    camera = Camera(np.eye(3, 4), 900, 800, 500, 400, 1000, 800, lens)
    gaussians = checks.random_gaussians(16)
    parameters = parameter_views(gaussians, 16, 15)
    depths = torch.linspace(2, 5, 16)
    parameters["means"].copy_(camera.unproject(1000 * torch.rand(16), 800 * torch.rand(16), depths))
    parameters["log_scales"].sub_(3)
    parameters["opacity_logits"].zero_()
    projected = project(gaussians, view_of(camera))
    for index, (mean, scales, quaternion) in enumerate(zip(*list(parameters.values())[:3], strict=True)):
        axes = torch.from_numpy(from_quaternion(quaternion.double().numpy())) * scales.exp()
        x, y, _ = camera.project(mean + 1e-3 * torch.cat([0 * axes[:1], axes.T]))
        places = torch.column_stack([x, y])
        spread = 1e3 * (places[1:] - places[0])
        assert relative_error(projected.centres[index], places[0]) < 1e-5
        assert relative_error(projected.covariances[index], spread.T @ spread + 0.3 * torch.eye(2)) < 1e-3
    assert relative_error(projected.features[:, 3], 1 / depths) < 1e-5


def test_the_harmonics_are_orthonormal_with_inrias_signs():
    directions = torch.nn.functional.normalize(torch.randn(200_000, 3).double())
    basis = torch.stack([torch.full((len(directions),), t.SH_DC), *formulas.harmonics(directions.unbind(1))])
    assert (4 * math.pi * basis @ basis.T / len(directions) - torch.eye(16)).abs().max() < 0.02
    signs = np.sign(formulas.harmonics((0.48, 0.36, 0.8)))
    assert signs.tolist() == [-1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, 1]


@BOTH
def test_gaussians_are_drawn_as_other_viewers_draw_them(kind):
    red, blue = ((0, 0, -2), 0.2, 0.6, (1, 0, -1)), ((0, 0, -4), 8.0, 0.9999, (0, 0, 1))
    behind = ((0, 0, 2), 0.2, 0.9, (0, 1, 0))
    gaussians = round_gaussians(blue, behind, red)
    colour, opacity, depth = kind(Work()).forward(gaussians, view_of(AHEAD))[0]
    alpha = 0.6 * torch.exp(-0.5 * torch.arange(17.0) ** 2 / (2**2 + 0.3))
    torch.testing.assert_close(colour[12, 16:, 0], alpha * (alpha > 1 / 255), atol=1e-4, rtol=0)
    assert colour[12, 16].tolist() == pytest.approx([0.6, 0, 0.4 * 0.99], abs=1e-4)
    assert [opacity[12, 16], depth[12, 16]] == pytest.approx([0.996, 0.6 / 2 + 0.396 / 4], abs=3e-4)
    medians = kind(Work()).forward(gaussians, view_of(AHEAD, median_depth=True))[0].inverse_depth
    assert medians[12, 16:19].tolist() == [1 / 2, 1 / 2, 1 / 4]


@BOTH
def test_no_lens_folds_what_is_far_to_the_side_into_the_frame(kind):
    """Large ones, like the dome's, would come back as haze."""
    angles, turns = torch.linspace(1.25, 2.5, 3000).tolist(), (7 * torch.rand(3000)).tolist()
    places = [
        (math.sin(a) * math.cos(b), math.sin(a) * math.sin(b), -math.cos(a))
        for a, b in zip(angles, turns, strict=True)
    ]
    gaussians = round_gaussians(*((100 * np.array(place), 9.0, 0.98, (1, 1, 1)) for place in places))
    for terms in np.random.default_rng(0).uniform(-1, 1, (40, 6)) * [0.2, 0.1, 0.1, 0.02, 0.03, 0.03]:
        camera = Camera(np.eye(3, 4), 20, 20, 8, 8, 16, 16, Lens(*terms))
        assert not kind(Work()).forward(gaussians, view_of(camera))[0].opacity.any(), terms


@pytest.mark.parametrize("size", [(70, 45), (1, 1), (32, 64)], ids=str)
def test_the_cpu_rasterises_as_the_twin_does(size):
    checks.check_rasterising(cpu.CpuRasteriser, SETUP, *size)


def test_the_cpu_updates_as_the_twin_does():
    checks.check_adam(cpu.CpuRasteriser, SETUP)


def gradient_of(rasteriser, gaussians, view):
    images, saved = rasteriser.forward(gaussians, view)
    rasteriser.backward(gaussians, view, saved, images, images.opacity, gradient := zeros_like(gaussians))
    return torch.cat([images.colour.flatten(), gradient.rows.flatten()])


def test_a_crowded_tile_grows_the_buffers_and_no_bit_depends_on_the_threads(monkeypatch):
    gaussians, view = checks.random_gaussians(3000), checks.random_view(Lens(), 40, 33)
    gaussians.rows[:3000, t.LOGIT] = -4
    gaussians.rows[:3000, t.LOG_SCALE : t.QUATERNION] += 1
    results = []
    for threads in 1, 3:
        monkeypatch.setattr(cpu, "thread_count", lambda threads=threads: threads)
        results.append(gradient_of(rasteriser := cpu.CpuRasteriser(Work()), gaussians, view))
        assert len(rasteriser._scratch[0].pairs) > len(cpu.layout.new_scratch().pairs)
    assert torch.equal(*results)
    assert relative_error(results[0], gradient_of(TorchRasteriser(Work()), gaussians, view)) < 2e-3


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 1e30, 60.0, 0.0])
def test_a_degenerate_gaussian_spoils_no_memory_and_no_other_gaussian(value):
    view = checks.random_view(Lens(), 40, 33)
    for columns in (slice(0, 3), slice(3, 4), slice(3, 6), slice(6, 10), slice(10, 11)):
        gaussians = checks.random_gaussians(40)
        gaussians.rows[:8, columns] = value
        rasteriser = cpu.CpuRasteriser(Work())
        images, saved = rasteriser.forward(gaussians, view)
        upstream = Images._make(map(torch.ones_like, images))
        rasteriser.backward(
            gaussians, view, saved, upstream, images.opacity, gradient := zeros_like(gaussians)
        )
        assert images.colour.isfinite().all() and gradient.rows[8:].isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "features", "lanes"), [("generic", "", 4), ("haswell", "+avx,+avx2,+fma", 8)]
)
def test_the_kernels_of_processors_with_narrower_vectors(tmp_path, name, features, lanes):
    script = (
        "from tests.test_splat_kernels import *\n"
        "from tests.test_splats import assert_the_fused_step_is_the_general_one as fused\n"
        "torch.manual_seed(0); test_the_cpu_rasterises_as_the_twin_does((70, 45)); fused(True, True, True)\n"
        "print(cpu.layout.NATIVE)"
    )
    processor = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features, "NERFKIT_CACHE": str(tmp_path)}
    command, root = [sys.executable, "-c", script], Path(__file__).parents[1]
    done = subprocess.run(command, cwd=root, env=os.environ | processor, capture_output=True, text=True)
    assert done.stdout.strip() == str(lanes), done.stderr


def test_neighbours_along_the_morton_curve_are_nearly_the_nearest():
    points = torch.nn.functional.normalize(torch.randn(2000, 3))
    true = torch.cdist(points.double(), points.double()).sort().values[:, 3]
    ratios = neighbour_distances(points, 3) / true
    assert ratios.min() > 0.999 and ratios.median() < 1.01 and ratios.quantile(0.99) < 2
    assert neighbour_distances(points[:2], 3).isinf().all()
