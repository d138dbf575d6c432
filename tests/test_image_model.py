"""A model that renders whole images gets all that a ray model has, through the same trainer and outputs."""

import json
from dataclasses import replace
from pathlib import Path

import imageio.v3 as iio
import numpy as np
import pytest
import torch
from torch import nn

import nerfkit as api
from nerfkit.data.pixels import PixelStore
from nerfkit.models.image_model import ImageModel
from nerfkit.outputs.scores import psnr
from nerfkit.rays.output import Sight
from nerfkit.runs.history import open_run
from tests.browser import needs_browser, new_page
from tests.helpers import flat_weights, metrics, relative_error, same_weights, tiny, until
from tests.ranks import on_ranks
from tests.test_viewer import served, uncovered


class Blobs(ImageModel):
    """Round Gaussians, which are projected and then blended from front to back."""

    def __init__(self, count=64):
        super().__init__()
        self.means = nn.Parameter(torch.rand(count, 3) * 1.6 - 0.8)
        self.log_radii = nn.Parameter(torch.full((count,), -2.0))
        self.opacity_logits = nn.Parameter(torch.zeros(count))
        self.colour_logits = nn.Parameter(torch.zeros(count, 3))

    def render(self, camera, options):
        x, y, depths = camera.project(self.means)
        is_shown = depths > 0.1 * self.near
        if options.crop:
            local = options.crop.to_local(self.means.detach().numpy())
            is_shown &= torch.from_numpy((abs(local) < options.crop.size / 2).all(axis=1))
        order = depths.argsort()
        order = order[is_shown[order]]

        radii = camera.fx * self.log_radii[order].exp() / depths[order]
        across = (torch.arange(camera.width)[None, :, None] + 0.5 - x[order]) / radii
        down = (torch.arange(camera.height)[:, None, None] + 0.5 - y[order]) / radii
        peaks = 0.99 * self.opacity_logits[order].sigmoid()
        alpha = peaks * torch.exp(-0.5 * across**2) * torch.exp(-0.5 * down**2)  # [height, width, blobs]
        weights = alpha * torch.cumprod(1 - alpha, dim=2) / (1 - alpha)

        opacity = weights.sum(dim=2)
        colour = weights @ self.colour_logits[order].sigmoid() + (1 - opacity[..., None]) * self.background
        return Sight(colour, opacity, weights @ depths[order] / opacity.clamp(min=1e-6))


MODEL = "--model", f"{__file__}:Blobs"
SETTINGS = {"model": Blobs, "device": "cpu", "lrate": 0.03, "i_img": 0}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("blobs")
    return api.fit("builtin:tiny", basedir=folder, N_iters=300, **SETTINGS | {"model": MODEL[1]})


def test_it_trains_and_scores(run, nerfkit):
    scores = json.loads(nerfkit("eval", run.path, *MODEL, "--out", "scores", "--json").out)
    photos = [frame.pixels(True)[..., :3] for frame in tiny().splits["val"]]
    blank = np.mean([psnr(np.full_like(photo, 255), photo) for photo in photos])
    assert scores["model"] == "Blobs" and scores["psnr"] > blank + 8
    assert metrics(run.path)[-1]["loss"] < metrics(run.path)[0]["loss"] / 1.5
    assert json.loads((run.path / "result.json").read_text())["psnr"] == pytest.approx(scores["psnr"], abs=2)


def test_it_resumes_to_the_bit(nerfkit):
    flags = "--datadir", "builtin:tiny", *MODEL, "--device", "cpu", "--exposure", "--accumulate", 3
    nerfkit("train", *flags, "--expname", "straight", "--N_iters", 20)
    nerfkit("train", *flags, "--expname", "resumed", "--N_iters", 9)
    assert "Resuming" in nerfkit("train", *flags, "--expname", "resumed", "--N_iters", 20).out
    straight, resumed = (open_run(Path("logs", name), Blobs) for name in ("straight", "resumed"))
    assert resumed.step == 20 and same_weights(straight.model, resumed.model)


def test_it_renders_with_depth_in_strips_and_in_a_crop(run, nerfkit, monkeypatch):
    flags = "render", run.path, *MODEL, "--path", "val", "--layers", "colour,depth"
    nerfkit(*flags, "--out", "whole.png")
    colour, opacity, depth = run.render(run.cameras("val")[0])
    assert np.abs(iio.imread("whole.png") - 255 * colour.numpy()).max() < 0.6
    np.testing.assert_allclose(np.load("whole_depth.npy"), depth * (opacity >= 0.5), atol=1e-3)
    assert 3 < depth[opacity > 0.5].median() < 4.5

    monkeypatch.setattr(ImageModel, "strip_pixels", 5 * 32)
    nerfkit(*flags, "--out", "strips.png")
    assert psnr(iio.imread("strips.png"), iio.imread("whole.png")) > 60

    run.save("copy.safetensors")
    empty = {"centre": [0, 0, 3], "size": [0.1, 0.1, 0.1], "up": [0, 0, 1], "front": [1, 0, 0]}
    Path("copy.crop.json").write_text(json.dumps(empty))
    nerfkit("render", "copy.safetensors", *MODEL, "--path", "val", "--crop", "on", "--out", "cropped.png")
    assert iio.imread("cropped.png").min() == 255


@needs_browser
@pytest.mark.extra("viser")
@pytest.mark.slow
def test_it_shows_in_the_viewer(run, nerfkit):
    run.save("copy.safetensors")
    crop = {"centre": [0, 0, 0], "size": [3, 3, 3], "up": [0, 0, 1], "front": [1, 0, 0]}
    Path("copy.crop.json").write_text(json.dumps(crop))
    nerfkit("render", "copy.safetensors", *MODEL, "--out", "first.png", "--size", "800x480")
    first = uncovered(iio.imread("first.png"))
    assert psnr(first, np.full_like(first, 255)) < 20
    with (
        served("view", "copy.safetensors", *MODEL, "--port", 18_700) as (_, address),
        new_page(800, 480) as page,
    ):
        page.goto(address)
        until(lambda: psnr(uncovered(iio.imread(page.screenshot())), first) > 28, seconds=90)


def test_an_extra_loss_gets_each_photo_once_in_an_epoch_with_a_ray_batchs_members():
    scene, seen = api.load_scene("builtin:tiny"), []

    def check(output, batch):
        index, (column, row) = int(batch.image[0]), batch.pixel.T
        torch.testing.assert_close(batch.colour, scene.image(index)[row, column])
        torch.testing.assert_close(batch.directions, scene.cameras()[index].rays()[1][row, column])
        assert output.depth.shape == batch.weight.shape == (32 * 32,) and (batch.background == 1).all()
        seen.append(index)
        return {"thin": 1e-3 * output.opacity.mean()}

    run = api.fit(scene, extra_loss=check, N_iters=48, **SETTINGS)
    assert sorted(seen[:24]) == sorted(seen[24:]) == list(range(24)) and seen[:24] != seen[24:]
    assert run.metrics[-1]["losses"].keys() == {"rgb", "thin"}


def test_masked_pixels_have_no_weight(run):
    mask = np.arange(32 * 32).reshape(32, 32) % 3 > 0
    frames = [replace(frame, usable=lambda: mask) for frame in tiny().splits["train"]]
    model = open_run(run.path, Blobs).model
    model.prepare(model.settings.compute, training=True)
    schedule = model.new_schedule(PixelStore(frames, white=True), {})
    (batch,) = schedule.batches(schedule.plan(0, 0))
    assert batch.mse(batch.colour + torch.from_numpy(~mask).view(-1, 1)) == 0 < batch.mse(batch.colour + 1)


def test_what_needs_rays_is_refused(run):
    with pytest.raises(api.InputError, match="refine_poses needs gradients for rays"):
        api.fit("builtin:tiny", refine_poses=True, **SETTINGS)
    assert not any(Path("logs").rglob("*.txt"))
    with pytest.raises(api.InputError, match="renders whole images"):
        run.render_rays(torch.zeros(1, 3), torch.ones(1, 3))


@pytest.mark.slow
def test_two_ranks_each_take_one_of_a_steps_photos(nerfkit):
    flags = "train", "--datadir", "builtin:tiny", *MODEL, "--device", "cpu", "--N_iters", 5
    on_ranks([(*flags, "--expname", "two")])
    nerfkit(*flags, "--expname", "one", "--accumulate", 2)
    one, two = (flat_weights(open_run(Path("logs", name), Blobs).model) for name in ("one", "two"))
    assert relative_error(two, one) < 1e-5
