"""Scores for a paper: the table, the saved file, colour correction, aligned cameras and LPIPS."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from torch import nn

from nerfkit.cameras.lens import Lens
from nerfkit.cameras.rays import camera_rays
from nerfkit.outputs.alignment import aligned_image
from nerfkit.outputs.perceptual import Lpips
from nerfkit.outputs.renderer import RenderedImage
from nerfkit.outputs.scores import colour_corrected, psnr
from tests.captures import hits, photo, ring
from tests.helpers import edit_json


def test_the_scores_are_saved_with_what_they_are_of(nerfkit, trained):
    printed = json.loads(nerfkit("eval", trained("hash"), "--out", "out", "--json").out)
    assert json.loads(Path("out/scores.json").read_text()) == printed | {"run": "hash"}
    facts = {"version": 1, "scene": "builtin:tiny", "model": "hash", "width": 32, "height": 32, "lpips": None}
    assert printed | facts == printed and printed["elapsed_s"] > 0
    assert printed["protocol"]["background"] == "white" and not printed["protocol"]["aligned_cameras"]
    assert (
        printed["worst_view"]["psnr"] == min(view["psnr"] for view in printed["per_view"]) < printed["psnr"]
    )
    assert printed["psnr"] < printed["cc_psnr"] < printed["psnr"] + 1


def test_several_runs_give_one_table(nerfkit, trained):
    runs = trained("hash"), trained("nerf"), trained("hash")
    lines = nerfkit("eval", *runs, "--out", "out").out.splitlines()
    titles, _, *rows = ([cell.strip() for cell in line.split("|")] for line in lines if line.startswith("|"))
    saved = [json.loads(path.read_text()) for path in sorted(Path("out").glob("*/scores.json"))]
    assert [row[titles.index("Model")] for row in rows] == ["hash", "nerf", "hash"]
    assert [row[titles.index("PSNR")] for row in rows] == [f"{each['psnr']:.2f}" for each in saved]
    whole = [each | {"run": str(run)} for each, run in zip(saved, runs, strict=True)]
    assert json.loads(nerfkit("eval", *runs, "--out", "out", "--json").out) == {"version": 1, "runs": whole}
    assert "absent: no such run" in nerfkit("eval", runs[0], "absent", "--out", "other", status=2).err
    assert not Path("other").exists()


@pytest.mark.parametrize("seed", range(3))
def test_colour_correction_undoes_an_affine_map_and_not_noise(seed):
    random = np.random.default_rng(seed)
    truth = random.integers(60, 190, (20, 30, 3), dtype=np.uint8)
    tinted = (truth @ (np.eye(3) + random.uniform(-0.06, 0.06, (3, 3))) + 12).round().astype(np.uint8)
    noisy = (truth + random.integers(-5, 6, truth.shape)).astype(np.uint8)
    assert psnr(tinted, truth) < 35 and psnr(colour_corrected(tinted, truth), truth) > 55
    assert psnr(colour_corrected(noisy, truth), truth) == pytest.approx(psnr(noisy, truth), abs=0.2)
    assert np.abs(colour_corrected(0 * truth, truth) - truth.mean(axis=(0, 1))).max() <= 0.5


class PerfectRenderer:
    def render(self, camera, depth):
        origins, directions = camera_rays(camera)
        depths = ((hits(camera) - origins).norm(dim=1) / directions.norm(dim=1)).view(camera.height, -1)
        return RenderedImage(np.pad(photo(camera, 3), ((0, 0), (0, 0), (0, 1))), depths.numpy())


@pytest.mark.parametrize("lens", [Lens(), Lens(k1=-0.15, p1=0.01), Lens(k1=0.05, fisheye=1.0)], ids=str)
def test_a_wrong_camera_is_aligned_with_its_photo(lens):
    camera = ring(1, 96, 72, lens=lens)[0]
    turned = camera.pose[:, :3] @ cv2.Rodrigues(np.array([0.015, -0.02, 0.01]))[0]
    wrong = replace(camera, pose=np.column_stack([turned, camera.position + np.array([0.05, -0.04, 0.06])]))
    truth = photo(camera, 3)
    assert (
        psnr(photo(wrong, 3), truth) < 22 and psnr(aligned_image(PerfectRenderer(), wrong, truth), truth) > 32
    )
    assert np.array_equal(aligned_image(PerfectRenderer(), camera, truth), truth)


def test_held_out_cameras_are_aligned_only_with_refined_poses(train, nerfkit, scene_folder):
    def shifted(document):
        for frame in document["frames"]:
            frame["transform_matrix"][2][3] += 0.15

    edit_json(scene_folder, shifted, ["val"])
    hash_model = "--model", "hash", "--hash_bits", 12, "--lrate", 0.03, "--batch_samples", 2048
    train("--datadir", scene_folder, "--calibrate", "off", *hash_model, "--refine_poses", "--N_iters", 250)
    aligned, given = (
        json.loads(nerfkit("eval", "logs/run", "--json", *flags).out) for flags in ((), ("--no_align",))
    )
    assert aligned["protocol"]["aligned_cameras"] and not given["protocol"]["aligned_cameras"]
    assert aligned["psnr"] > given["psnr"] + 3


def small_vgg():
    """Return VGG-16's layers with few channels, and weights for LPIPS under the names of the real ones."""
    torch.manual_seed(0)
    layers, taps = [], []
    for count in (2, 2, 3, 3, 3):
        for _ in range(count):
            layers += [nn.Conv2d(8 if layers else 3, 8, 3, padding=1), nn.ReLU()]
        taps.append(len(layers))
        layers.append(nn.MaxPool2d(2))
    features = nn.Sequential(*layers)
    linear = {f"lin{block}.model.1.weight": torch.rand(1, 8, 1, 1) for block in range(5)}
    return [features[:tap] for tap in taps], features.state_dict(prefix="features.") | linear


def test_lpips_follows_its_definition():
    (stages, weights), cpu = small_vgg(), torch.device("cpu")
    images = np.random.default_rng(0).integers(256, size=(2, 33, 40, 3), dtype=np.uint8)
    # The paper's code takes images from -1 to 1, and has these constants.
    inputs = torch.tensor((images / 127.5 - 1 - [-0.030, -0.088, -0.188]) / [0.458, 0.448, 0.450]).float()
    expected = 0
    for block, stage in enumerate(stages):
        features = stage(inputs.permute(0, 3, 1, 2)).detach()
        first, second = features / (features.norm(dim=1, keepdim=True) + 1e-10)
        expected += float(torch.conv2d((first - second) ** 2, weights[f"lin{block}.model.1.weight"]).mean())
    lpips = Lpips(weights)
    assert lpips(*images, cpu) == pytest.approx(expected, rel=1e-4)
    assert lpips(images[0], images[0], cpu) == 0 and lpips(*images[:, :15], cpu) is None


def test_lpips_is_an_extra(nerfkit, trained, monkeypatch):
    run = shutil.copytree(trained("hash"), "run")
    with monkeypatch.context() as patch:
        patch.setattr("importlib.util.find_spec", lambda name: None)
        assert "pip install lpips huggingface-hub" in nerfkit("eval", run, "--lpips", status=2).err
    monkeypatch.setattr(Lpips, "pretrained", lambda: Lpips(small_vgg()[1]))
    scores = json.loads(nerfkit("eval", run, "--lpips", "--json").out)
    assert 0 < scores["lpips"] == pytest.approx(np.mean([view["lpips"] for view in scores["per_view"]]))
    assert "VGG-16" in scores["protocol"]["lpips"]
