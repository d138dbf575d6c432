"""Exporting a run as splats."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import nerfkit as api
from nerfkit.config.settings import ComputeSettings
from nerfkit.models.splats.dome import DOME_COUNT
from nerfkit.outputs.renderer import renderer_of
from nerfkit.outputs.scores import psnr
from nerfkit.outputs.splat_files.from_run import chosen_splats, upright_splats
from nerfkit.outputs.splat_files.opening import open_splat_file
from nerfkit.outputs.splat_files.ply import encode_ply
from nerfkit.runs.checkpoint import save_checkpoint
from nerfkit.runs.history import open_run
from tests.helpers import contents, tiny

CPU = ComputeSettings(device="cpu")


@pytest.fixture(scope="module")
def stored(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("splats")
    settings = {"ft_path": trained("hash"), "N_iters": 300, "max_splats": 1000, "device": "cpu"}
    return api.fit("builtin:tiny", model="splat", basedir=folder, **settings).path


@pytest.fixture
def run(stored):
    return shutil.copytree(stored, Path("run"))


@pytest.fixture
def export(nerfkit):
    return lambda run, out, *flags: json.loads(nerfkit("export", run, "--out", out, *flags, "--json").out)


def means_in(name):
    checkpoint = open_splat_file(Path(name), "-y")
    return checkpoint.model.field_module.means.detach().numpy() + checkpoint.origin


def held_out_images(checkpoint, transform=None):
    renderer = renderer_of(checkpoint, CPU)
    matrix = np.eye(4) if transform is None else np.array(transform)
    return np.array([renderer.render(camera.transformed(matrix)).rgb for camera in tiny().cameras("test")])


def images_of(result):
    checkpoint = open_splat_file(Path(result["out"]), "-y")
    checkpoint.model.background = 1.0
    return held_out_images(checkpoint, result["transform"])


def photos():
    return np.array([frame.pixels(True)[..., :3] for frame in tiny().splits["test"]])


def test_a_ply_is_upright_and_centred_and_looks_as_the_run_does(run, export):
    result = export(run, "a.ply")
    matrix = np.array(result["transform"])
    np.testing.assert_allclose(matrix[:3, :3] @ (0, 0, 1), (0, -1, 0), atol=1e-4)  # the tiny scene has +Z up
    assert np.abs(means_in("a.ply").mean(axis=0)).max() < 0.5 and result["splats"] == len(means_in("a.ply"))
    assert psnr(images_of(result), held_out_images(open_run(run))) > 55
    in_gltf = np.array(export(run, "a.glb", "--splats")["transform"])
    np.testing.assert_allclose(in_gltf[:3, :3] @ (0, 0, 1), (0, 1, 0), atol=1e-4)


def test_an_spz_is_a_tenth_of_the_ply_and_scores_the_same(run, export):
    ply, spz = export(run, "a.ply"), export(run, "a.spz")
    assert spz["bytes"] == Path("a.spz").stat().st_size <= ply["bytes"] / 10
    assert abs(psnr(images_of(ply), photos()) - psnr(images_of(spz), photos())) < 0.3


@pytest.mark.parametrize(
    ("normalisation", "normalised"),
    [((0, 0, 0, 1), False), ((1, 2, 3, 0.001), True), ((5e5, 4e6, 90, 1), False)],
)
def test_the_datas_coordinates_are_kept_on_request(run, nerfkit, export, normalisation, normalised):
    checkpoint = open_run(run)
    checkpoint.normalisation = normalisation
    checkpoint.settings = checkpoint.settings.changed(do_pose_normalization=normalised)
    save_checkpoint(checkpoint, Path("moved.safetensors"))
    *centre, scale = normalisation
    expected = checkpoint.model.field_module.means.detach().double().numpy() / scale + centre
    result = export("moved.safetensors", "data.ply", "--coordinates", "data")
    np.testing.assert_allclose(result["transform"], np.eye(4), atol=1e-6)
    np.testing.assert_allclose(means_in("data.ply"), expected, atol=1e-5 / scale, rtol=0)
    matrix = np.array(export("moved.safetensors", "upright.spz")["transform"])
    np.testing.assert_allclose(
        means_in("upright.spz"), expected @ matrix[:3, :3].T + matrix[:3, 3], atol=0.02
    )
    assert np.abs(means_in("upright.spz")).max() < 5
    if centre[0] > 1000:
        printed = nerfkit(
            "export", "moved.safetensors", "--out", "a.spz", "--coordinates", "data", status=2
        ).err
        assert "SPZ cannot hold" in printed and not Path("a.spz").exists()


def test_the_crop_applies_unless_it_is_off(run, export):
    means = open_run(run).model.field_module.means.detach().numpy()
    crop = {"centre": [0.5, 0, 0], "size": [1, 4, 4], "up": [0, 0, 1], "front": [0, 1, 0]}
    (run / "crop.json").write_text(json.dumps(crop))
    inside = ((means[:, 0] > 0) & (means[:, 0] < 1) & (np.abs(means[:, 1:]) < 2).all(axis=1)).sum()
    assert (
        0
        < export(run, "a.ply")["splats"]
        == inside
        < export(run, "b.ply", "--crop", "off")["splats"]
        == len(means)
    )
    assert np.abs(means_in("a.ply")[:, 0]).max() < 0.5
    bounded = export(run, "c.ply", "--bounds", 0, -2, -2, 1, 2, 2)
    assert bounded["splats"] == inside and bounded["transform"][1][2] == pytest.approx(-1)


def test_max_splats_keeps_those_that_matter_most_and_refits_them(run, export):
    whole = held_out_images(checkpoint := open_run(run))
    half = len(checkpoint.model.field_module) // 2
    result = export(run, "a.ply", "--max_splats", half)
    assert result["splats"] == len(means_in("a.ply")) == half

    def agreement(splats):
        Path("b.ply").write_bytes(encode_ply(splats))
        return psnr(images_of({"out": "b.ply", "transform": np.eye(4)}), whole)

    inputs = checkpoint, renderer_of(checkpoint, CPU), None
    every_other = chosen_splats(*inputs, None).take(np.arange(half) * 2)
    assert (
        psnr(images_of(result), whole) - 2
        > agreement(chosen_splats(*inputs, half))
        > agreement(every_other) + 1
    )


def test_pruning_keeps_the_dome_which_no_photo_shows(run):
    checkpoint = open_run(run)
    state = checkpoint.model.field_module.state_dict()
    state = {name: part[torch.arange(12_000) % len(part)] for name, part in state.items()}
    state["means"][:DOME_COUNT] = torch.tensor([0.0, 0, 360])
    state["log_scales"][:DOME_COUNT] = 0
    state["opacity_logits"][:DOME_COUNT] = 4
    checkpoint.model.field_module.load_state_dict(state)
    kept = upright_splats(checkpoint, renderer_of(checkpoint, CPU), max_splats=4 * DOME_COUNT).splats
    assert (np.linalg.norm(kept.means, axis=1) > 300).sum() == DOME_COUNT


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("a.spz", "--faces", 100), "--faces is for a mesh"),
        (("a.spz", "--splats", "off"), "only splats"),
        (("a.obj", "--splats"), "splats go into"),
        (("a.glb", "--max_splats", 9), "--max_splats is for splats"),
        (("a.ply", "--splats", "--points"), "--points is for a mesh"),
        (("a.html", "--coordinates", "data"), "always upright"),
        (("a.safetensors", "--max_splats", 9), "takes no --max_splats"),
        (("a.spz", "--bounds", 50, 50, 50, 51, 51, 51), "no Gaussian in the box"),
        (("a.spz", "--up", "z"), "--up is for"),
    ],
)
def test_flags_that_do_not_suit_the_file_are_refused(stored, nerfkit, flags, words):
    assert words in nerfkit("export", stored, "--out", *flags, status=2).err and not Path(flags[0]).exists()


@pytest.mark.parametrize(
    "flags",
    [("a.spz",), ("a.ply",), ("a.glb", "--splats"), pytest.param(("a.html",), marks=pytest.mark.slow)],
)
def test_an_export_replaces_only_an_earlier_one_and_holds_no_path(stored, nerfkit, flags):
    for _ in range(2):
        nerfkit("export", stored, "--out", *flags)
    content = Path(flags[0]).read_bytes()
    assert str(stored.parent).encode() not in content
    Path(flags[0]).write_bytes(content.replace(b"nerfkit", b"another"))
    assert "not an earlier output" in nerfkit("export", stored, "--out", *flags, status=2).err


@pytest.mark.slow
@pytest.mark.extra("skimage")
@pytest.mark.extra("trimesh")
def test_a_splat_runs_ply_is_a_mesh_or_points_on_request(stored, export):
    assert export(stored, "a.ply", "--splats", "off", "--resolution", 16, "--views", 6)["faces"] > 0
    assert export(stored, "a.ply", "--points", 50, "--resolution", 16, "--views", 6)["vertices"] == 50


def test_a_nerf_is_fitted_with_splats_once_for_each_state_of_its_weights(trained, nerfkit, caplog):
    folder = shutil.copytree(trained("hash"), Path("nerf"))
    before = contents(folder)
    Path("mine.spz").write_text("mine")
    nerfkit("export", folder, "--out", "mine.spz", status=2)
    assert contents(folder) == before

    assert (
        "splats are fitted to it first" in nerfkit("export", folder, "--out", "a.spz", "--max_time", 0.3).out
    )
    (fitted,) = folder.glob("splats_*")
    after = contents(folder)
    assert before.items() <= after.items() and len(means_in("a.spz")) == len(
        open_run(fitted).model.field_module
    )
    assert "splats that were fitted" in nerfkit("export", folder, "--out", "a.ply", "--splats").out
    run = api.load_run(folder, device="cpu")
    assert run.export("b.spz").read_bytes() == Path("a.spz").read_bytes() and contents(folder) == after

    with torch.no_grad():
        next(run.field.parameters()).mul_(0.99)
        run.export("b.spz", max_time=0.1)
    assert len(list(folder.glob("splats_*"))) == 2


def test_a_nerf_whose_photos_have_moved_needs_datadir(trained, nerfkit):
    checkpoint = open_run(trained("hash"))
    checkpoint.settings = checkpoint.settings.changed(datadir=str(Path("gone").absolute()))
    save_checkpoint(checkpoint, Path("a.safetensors"))
    printed = nerfkit("export", "a.safetensors", "--out", "a.spz", status=2).err
    assert "needs its photos" in printed and "--datadir" in printed and not list(Path().glob("*splats_*"))

    nerfkit("export", "a.safetensors", "--out", "a.spz", "--datadir", "builtin:tiny", "--max_time", 0.1)
    assert Path("a.spz").exists()


def test_a_nerf_in_a_folder_that_cannot_be_written_is_still_exported(trained, nerfkit, monkeypatch):
    def refuse(folder):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr("nerfkit.training.splats_for_export.probe", refuse)
    before = contents(folder := shutil.copytree(trained("hash"), Path("nerf")))
    assert "cannot be kept" in nerfkit("export", folder, "--out", "a.spz", "--max_time", 0.1).err
    assert len(means_in("a.spz")) and contents(folder) == before


def test_python_exports_unsaved_edits(stored):
    run = api.load_run(stored, device="cpu")
    run.field.means[:, 0] += 7
    run.export("a.ply", coordinates="data", max_splats=10**6)
    assert (means_in("a.ply") == run.field.means.numpy()).all()
    with pytest.raises(api.InputError, match="coordinates must be upright or data"):
        run.export("a.ply", coordinates="world")
