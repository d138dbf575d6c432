"""Right answers on the public scenes and on the NeRF authors' lego network."""

import json

import numpy as np
import pytest
import torch

from nerfkit.cameras.rays import Rays
from nerfkit.config.resolve import resolve
from nerfkit.config.settings import ComputeSettings
from nerfkit.data import download
from nerfkit.data.pixels import PixelStore
from nerfkit.kernels import choose_backend
from nerfkit.outputs.scores import psnr
from nerfkit.render.classic import Draws
from nerfkit.render.hull import carve
from nerfkit.render.images import Renderer
from nerfkit.train.classic.skipping import apply_hull
from nerfkit.train.start import starting_point
from tests.helpers import relative_error

pytestmark = pytest.mark.real_data


@pytest.fixture(scope="module")
def lego(real_data):
    flags = {"datadir": str(real_data / "lego"), "ft_path": str(real_data / "lego_weights" / "200000.tar")}
    return starting_point(resolve(None, flags | {"half_res": True}), None)


def test_lego_loads_as_it_is(lego):
    start, scene = lego
    assert (scene.axes, start.model.near, start.model.far, start.step) == ("RUB", 2, 6, 200_000)


@pytest.mark.parametrize("backend", ["reference", "auto"])
def test_colours_and_gradients_are_those_of_nerf_pytorch(lego, real_data, backend):
    model = lego[0].model
    expected = {
        key: torch.tensor(value)
        for key, value in np.load(real_data / "lego_weights" / "expected.npz").items()
    }
    colours, opacity = torch.zeros(2, 256, 3), torch.zeros(256)
    model.zero_grad()
    compute = ComputeSettings(device="cpu", backend=backend, precision="fp32")
    for piece in model.pieces(
        Rays(expected["origins"], expected["directions"]), choose_backend(compute), Draws()
    ):
        (((piece.colour - expected["target"][piece.rays]) ** 2).sum() / 768).backward()
        colours[piece.level, piece.rays] = piece.colour.detach()
        opacity[piece.rays] = piece.weights.detach().sum(dim=1)

    torch.testing.assert_close(
        colours, torch.stack([expected["rgb_coarse"], expected["rgb"]]), atol=1e-3, rtol=0
    )
    torch.testing.assert_close(opacity, expected["opacity"], atol=1e-3, rtol=0)
    assert 2 * float(((colours - expected["target"]) ** 2).mean()) == pytest.approx(
        float(expected["loss"]), rel=1e-3
    )
    for field, name in zip(model.fields, ("coarse", "fine"), strict=True):
        assert relative_error(field.trunk[0].weight.grad, expected[f"grad_{name}_first_layer"]) < 0.01


def test_the_default_path_renders_within_a_tenth_of_a_decibel(lego, monkeypatch):
    start, scene = lego
    frames, chosen = scene.splits["test"][::10], torch.arange(0, 160_000, 163)
    truth = np.stack([frame.pixels(True).reshape(-1, 4)[chosen, :3] for frame in frames])

    def score(**compute):
        renderer = Renderer(start.model, choose_backend(ComputeSettings(device="cpu", **compute)))
        return psnr(np.stack([renderer.pixels(frame.camera, chosen) for frame in frames]), truth)

    plain = score(backend="reference")
    assert plain > 31
    monkeypatch.setattr(start.model, "occupancy", None)  # restores it afterwards
    assert apply_hull(
        start.model, PixelStore(scene.splits["train"], True), choose_backend(ComputeSettings("cpu"))
    )
    assert score(precision="fp32") == pytest.approx(plain, abs=0.1)
    assert score(precision="bf16") == pytest.approx(plain, abs=0.1)


@pytest.mark.parametrize(("calibrate", "axes"), [("auto", "auto"), ("off", "LUF")])
def test_easyship_is_luf_and_is_carved_only_at_its_true_field_of_view(real_data, calibrate, axes):
    start, scene = starting_point(
        resolve(
            "easyship", {"datadir": str(real_data / "Easyship"), "calibrate": calibrate, "camera_axes": axes}
        ),
        None,
    )
    assert scene.axes == "LUF"
    assert [len(frames) for frames in scene.splits.values()] == [300, 30, 30]
    hull = carve(PixelStore(scene.splits["train"][::3], True), start.model.near, start.model.far)
    assert hull.agreement == 1 if calibrate == "auto" else hull.agreement < 0.9
    assert scene.cameras("test")[0].fov_x == pytest.approx(45 if calibrate == "auto" else 60, abs=0.3)


@pytest.mark.parametrize(
    ("name", "format", "axes", "frames"),
    [
        ("lego", "blender", "RUB", 125),
        ("fern", "llff", "DRB", 20),
        ("fox", "transforms", "RUB", 50),
        ("can", "colmap", "RDF", 71),
    ],
)
def test_sound_scenes_get_no_correction(real_data, nerfkit, name, format, axes, frames):
    report = json.loads(nerfkit("check", real_data / name, "--json", status=int(name == "fox")).out)
    assert (report["format"], report["axes"], sum(report["frames"].values())) == (format, axes, frames)
    assert {found["cause"] for found in report["findings"]} <= {"missing_images", "image_size"}
    assert report["fov_x"]["used"] == report["fov_x"]["stated"]
    assert report["misfit_pixels"] < 1


def test_the_digest_of_easyship(real_data):
    assert download.scene_digest(real_data / "Easyship") == download.EASYSHIP.digest
