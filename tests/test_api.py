"""The public Python API."""

import dataclasses
import json
import re
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import nerfkit as api
from tests.helpers import SMALL_VALUES, checkpoint_of, relative_error

BACKENDS = pytest.mark.parametrize(
    ("model", "settings"),
    [
        (model, {"backend": backend, "precision": "fp32"})
        for model in ("nerf", "hash")
        for backend in ("auto", "reference")
    ]
    + [("nerf", {"precision": "bf16"})]
    + [pytest.param(model, {"device": "cuda"}, marks=pytest.mark.gpu) for model in ("nerf", "hash")],
    ids=str,
)


def test_the_public_names_and_a_lazy_import():
    names = (
        "Camera InputError Model RayBatch RayOutput Run RunError Scene Sight composite fit importance_depths"
    )
    assert sorted(api.__all__) == [
        *names.split(),
        "load_run",
        "load_scene",
        "render_field",
        "stratified_depths",
    ]
    assert all(getattr(api, name).__doc__ for name in api.__all__)
    subprocess.run(
        [sys.executable, "-c", "import sys, nerfkit; sys.exit('torch' in sys.modules)"], check=True
    )


@pytest.mark.slow
def test_fit_resumes_and_its_run_opens_again(scene_folder):
    scene = api.load_scene(scene_folder, half_res=True)
    settings = {key: value for key, value in SMALL_VALUES.items() if key != "datadir"}
    assert (scene.near, scene.far, scene.image(0, "val").shape) == (2, 6, (16, 16, 3))
    assert api.fit(scene, **settings).step == 4
    with torch.no_grad():
        run = api.fit(scene, **settings | {"N_iters": 6})
    again, camera = api.load_run(checkpoint_of(), device="cpu", precision="fp32"), scene.cameras("val")[0]
    assert again.step == 6 and torch.equal(
        run.render(camera).colour, again.render(again.cameras("val")[0]).colour
    )


@BACKENDS
@pytest.mark.slow
def test_gradients_reach_the_field_and_the_pose_and_change_no_value(trained, model, settings):
    run = api.load_run(trained(model), **settings)
    exact = api.load_run(trained(model), backend="reference", device="cpu")
    results, upstream = [], torch.rand(16, 16, 5, generator=torch.Generator().manual_seed(0))
    for each in (run, exact):
        camera = each.cameras("test")[1].resized(16, 16)
        plain = each.render(camera)
        each.field.requires_grad_()
        for_field = torch.autograd.grad(
            (torch.dstack(each.render(camera)) * upstream).sum(),
            list(each.field.parameters()),
            allow_unused=True,
        )
        each.field.requires_grad_(False)
        sight = each.render(dataclasses.replace(camera, pose=camera.pose.requires_grad_()))
        (torch.dstack(sight) * upstream).sum().backward()
        assert not plain.colour.requires_grad and relative_error(sight.colour, plain.colour) < (
            1e-4 if "backend" in settings else 0.01
        )
        results.append(
            (torch.dstack(plain), camera.pose.grad, torch.cat([part.flatten().cpu() for part in for_field]))
        )
    errors = [relative_error(*pair) for pair in zip(*results, strict=True)]
    assert max(errors) < 0.02 if "backend" in settings else errors[0] < 0.05 and max(errors) < 0.6, errors


@pytest.mark.parametrize("model", ["nerf", "hash"])
@pytest.mark.slow
def test_the_gradient_for_rays_is_the_slope_of_the_picture(trained, model):
    run = api.load_run(trained(model), precision="fp32")
    rays = [part.clone().requires_grad_() for part in run.cameras("test")[0].rays()]
    run.render_rays(*rays).colour.sum().backward()
    for index, step in enumerate((2e-3, 5e-4)):
        way = F.normalize(torch.randn(32, 32, 3, generator=torch.Generator().manual_seed(index)), dim=2)
        with torch.no_grad():
            ahead, behind = (
                run.render_rays(
                    *(part + sign * step * way * (n == index) for n, part in enumerate(rays))
                ).colour.sum(dim=2)
                for sign in (1, -1)
            )
        slopes, expected = (rays[index].grad * way).sum(dim=2), (ahead - behind) / (2 * step)
        steep = expected.abs() > 0.3
        # A sample that crosses into an empty cell, or that importance sampling moves, is a jump that has no slope.
        assert steep.sum() > 50 and ((slopes - expected) / expected)[steep].abs().median() < 0.15


@pytest.mark.parametrize("model", ["nerf", "hash"])
def test_any_shape_of_rays_and_rays_that_miss(trained, model):
    run = api.load_run(trained(model))
    origin = torch.tensor([0.0, 0, 9], dtype=torch.float64, requires_grad=True)
    for shape in ((), (0,), (2, 1, 3)):
        sight = run.render_rays(origin, torch.ones(*shape, 3))
        assert (sight.colour.shape, sight.depth.shape) == ((*shape, 3), shape)
        assert (sight.colour == 1).all() and not sight.opacity.any() and not sight.depth.any()
        assert not torch.autograd.grad(sight.colour.sum(), origin)[0].any()


def test_a_field_with_a_known_answer():
    def slab(points, views):
        return thickness * ((points[:, 2] > 1) & (points[:, 2] < 2)), views.abs()

    thickness, directions = torch.tensor(0.7, requires_grad=True), torch.tensor([[0.0, 0, 2], [0.75, 0, 1]])
    sight = api.render_field(
        slab,
        torch.zeros(3),
        directions,
        0.1,
        3,
        samples=500,
        importance=300,
        background=torch.tensor([0.0, 1, 0]),
    )
    opacity = 1 - torch.exp(-thickness * torch.tensor([1, 1.25]))
    torch.testing.assert_close(sight.opacity, opacity, atol=5e-3, rtol=0)
    torch.testing.assert_close(
        sight.colour[1], torch.stack([0.6 * opacity[1], 1 - opacity[1], 0.8 * opacity[1]]), atol=5e-3, rtol=0
    )
    assert sight.depth.tolist() == pytest.approx([0.71, 1.41], abs=0.02)
    assert torch.autograd.grad(sight.opacity[0], thickness)[0].item() == pytest.approx(0.4966, abs=5e-3)


def test_the_compositors_gradients():
    torch.manual_seed(0)
    directions = torch.randn(3, 3).double()
    inputs = (
        torch.rand(3, 6),
        torch.rand(3, 6, 3),
        api.stratified_depths(1, 2, 6, directions, jitter=True),
        directions,
    )
    assert torch.autograd.gradcheck(
        lambda *parts: tuple(api.composite(*parts)[0]), [part.double().requires_grad_() for part in inputs]
    )


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: api.fit("builtin:tiny", N_iter=3), "N_iters"),
        (lambda: api.fit("builtin:tiny", lrate=-1), "above 0"),
        (lambda: api.fit(), "no scene"),
        (lambda: api.load_scene("builtin:tiny", lrate=1), "for `fit`"),
        (lambda: api.load_scene("builtin:tiny").cameras("eval"), "no split"),
        (lambda: api.load_run("nowhere"), "no such run"),
        (lambda: api.Camera(torch.eye(3), 1, 1, 1, 1, 2, 2), "pose"),
        (lambda: api.render_field(None, torch.ones(2, 3), torch.ones(3, 3), 1, 2), "must be"),
        (lambda: api.render_field(None, torch.ones(3), torch.zeros(3), 1, 2), "zero"),
        (
            lambda: api.render_field(
                lambda points, views: (points, views), torch.ones(3), torch.ones(3), 1, 2
            ),
            "densities",
        ),
    ],
)
def test_bad_calls(call, words):
    with pytest.raises(api.InputError, match=words):
        call()


EXAMPLES = Path(__file__).parents[1] / "examples"


def example(name, capsys):
    with mock.patch("sys.argv", [name]):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return list(map(float, re.findall(r"\d+\.\d+", capsys.readouterr().out)))


@pytest.mark.slow
def test_the_example_of_a_pose(capsys):
    before, far, after, near = example("recover_pose.py", capsys)
    assert before > 5 and far > 0.3 and after < 1.5 and near < 0.1


@pytest.mark.slow
def test_the_example_of_a_field(capsys):
    assert example("custom_field.py", capsys)[0] > 24


@pytest.mark.slow
def test_the_example_of_a_depth_loss(capsys):
    without, with_loss = example("depth_loss.py", capsys)
    assert with_loss < 0.8 * without


@pytest.mark.slow
def test_the_example_of_a_model(nerfkit):
    model, sizes = (
        ("--model", f"{EXAMPLES / 'tensorf.py'}:TensoRF"),
        ("--N_samples", 32, "--N_importance", 16),
    )
    nerfkit("train", "--datadir", "builtin:tiny", *model, *sizes, "--lrate", 0.02, "--N_iters", 200)
    assert json.loads(nerfkit("eval", "logs/tiny-TensoRF", *model, "--json").out)["psnr"] > 22
