"""Meshes, point clouds, and weights for nerf-pytorch."""

import importlib.util
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from nerfkit.data.builtin import true_surface
from nerfkit.outputs.renderer import RenderedImage
from nerfkit.outputs.surface import fusion
from nerfkit.outputs.surface.depth_maps import render_depth_maps
from nerfkit.runs.checkpoint import save_checkpoint
from nerfkit.runs.history import open_run
from tests.helpers import checkpoint_of, tiny

MESHES = [pytest.mark.extra("trimesh"), pytest.mark.extra("skimage")]


def with_meshes(test):
    return MESHES[0](MESHES[1](test))


def off_the_surface(points):
    from scipy.spatial import KDTree

    truth = np.concatenate(
        [true_surface("tiny", camera.resized(64, 64)) for camera in tiny().cameras("train")]
    )
    return KDTree(truth[~np.isnan(truth[:, 0])]).query(points)[0]


@with_meshes
@pytest.mark.extra("xatlas")
@pytest.mark.slow
def test_a_glb_is_the_textured_subject_unless_there_is_none_or_a_flag_says_otherwise(
    trained, nerfkit, monkeypatch
):
    import trimesh

    def exported(*flags):
        """Return what was printed, whether the mesh is textured, and whether it stands on the origin."""
        said = nerfkit("export", trained("hash"), "--out", "a.glb", "--resolution", 24, "--views", 8, *flags)
        scene = trimesh.load_scene("a.glb")
        (mesh,) = scene.geometry.values()
        return (
            "".join(said),
            mesh.visual.material.baseColorTexture is not None,
            abs(scene.bounds[0, 1]) < 1e-4,
        )

    said, *facts = exported()
    assert "subject alone" in said and facts == [True, True] and not (trained("hash") / "crop.json").exists()
    assert exported("--texture", "off")[1:] == (False, True)
    assert exported("--crop", "off")[1:] == (False, False)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "xatlas", None)
        said, *facts = exported()
        assert "xatlas" in said and facts == [False, True]
    monkeypatch.setattr("nerfkit.outputs.cropping.find_subject", lambda *arguments: None)
    said, *facts = exported()
    assert "no one subject" in said and facts == [False, False]


@with_meshes
@pytest.mark.parametrize(("model", "suffix"), [("hash", "glb"), ("hash", "obj"), ("nerf", "PLY")])
@pytest.mark.slow
def test_a_mesh_and_a_cloud_lie_on_the_surface_and_have_its_colours(trained, nerfkit, model, suffix):
    import trimesh

    whole = "--resolution", 48, "--crop", "off"
    said = json.loads(nerfkit("export", trained(model), "--out", f"a.{suffix}", *whole, "--json").out)
    (mesh,) = trimesh.load_scene(f"a.{suffix}", process=False).geometry.values()
    colours = mesh.visual.vertex_attributes["color"] if suffix == "glb" else mesh.visual.vertex_colors
    assert (len(mesh.faces), len(mesh.vertices)) == (said["faces"], said["vertices"])
    assert np.median(off_the_surface(mesh.vertices)) < 0.12 and colours[:, :3].std(axis=0).min() > 15
    nerfkit(
        "export",
        trained(model),
        "--out",
        f"b.{suffix}",
        "--resolution",
        48,
        "--points",
        500,
        "--bounds",
        -2,
        -2,
        0.1,
        2,
        2,
        2,
    )
    (cloud,) = trimesh.load_scene(f"b.{suffix}").geometry.values()
    assert (
        cloud.vertices.shape == cloud.colors[:, :3].shape == (500, 3) and cloud.vertices[:, 2].min() >= 0.099
    )
    assert np.median(off_the_surface(cloud.vertices)) < 0.12


@with_meshes
def test_true_depths_give_one_outward_surface_without_the_floaters_that_some_views_see():
    import trimesh

    class Sphere:
        def render(self, camera, depth, cut_out):
            from nerfkit.cameras.rays import camera_rays

            origins, directions = (part.numpy() for part in camera_rays(camera))
            a, b = (directions**2).sum(axis=1), (origins * directions).sum(axis=1)
            square = b * b - a * ((origins**2).sum(axis=1) - 1)
            depths = np.where(square > 0, (-b - np.sqrt(square.clip(0))) / a, 0).astype(np.float32)
            if camera.position[0] > 3:
                depths.reshape(96, 96)[40:50, 40:50] = 2.7
            return RenderedImage(np.full((len(depths), 4), 77, np.uint8), depths)

    cameras = [camera.resized(96, 96) for camera in tiny().cameras("train")]
    views = render_depth_maps(Sphere(), cameras, 96 * 96)
    found = fusion.fused_volume(views, fusion.near_surfaces(views), 64).mesh()
    mesh = trimesh.Trimesh(found.vertices, found.faces)
    assert np.abs(np.linalg.norm(found.vertices, axis=1) - 1).max() < 0.07 and (found.colours == 77).all()
    assert (
        0.75 < mesh.area / (4 * np.pi) < 1.15
        and ((mesh.face_normals * mesh.triangles_center).sum(axis=1) > 0).mean() > 0.995
    )


@with_meshes
@pytest.mark.slow
def test_a_normalised_scene_is_exported_in_the_datas_coordinates(train, nerfkit):
    import trimesh

    train(
        "--model",
        "hash",
        "--lrate",
        0.03,
        "--N_iters",
        400,
        "--hash_bits",
        14,
        "--do_pose_normalization",
        "--target_radius",
        0.5,
    )
    nerfkit("export", "logs/run", "--out", "a.ply", "--resolution", 48)
    assert np.median(off_the_surface(trimesh.load_mesh("a.ply").vertices)) < 0.12
    assert (
        "no surface within"
        in nerfkit("export", "logs/run", "--out", "a.ply", "--bounds", 5, 5, 5, 6, 6, 6, status=1).err
    )


@with_meshes
@pytest.mark.slow
def test_the_ships_mesh_is_within_a_hundredth_of_its_size(nerfkit):
    spec = importlib.util.spec_from_file_location(
        "quality", Path(__file__).parents[1] / "scripts" / "mesh_quality.py"
    )
    spec.loader.exec_module(quality := importlib.util.module_from_spec(spec))
    nerfkit(
        "train",
        "--model",
        "hash",
        "--datadir",
        "builtin:ship",
        "--half_res",
        "--N_iters",
        1500,
        "--hash_bits",
        17,
    )
    nerfkit("export", "logs/ship-hash", "--out", "ship.ply", "--resolution", 160, "--views", 40)
    for shares in quality.distances(Path("ship.ply"), "ship", side=100).values():
        assert shares.mean() < 0.006 and np.quantile(shares, 0.75) < 0.01


@pytest.mark.slow
def test_the_tar_needs_no_grid(trained, nerfkit, train):
    def export(steps):
        return json.loads(
            nerfkit("export", "cut.safetensors", "--out", "a.tar", "--steps", steps, "--json").out
        )

    cut = open_run(trained("nerf"))
    cells = cut.model.occupancy.cells
    cells[: int(cells.nonzero()[:, 0].median())] = False  # hides half of the object
    save_checkpoint(cut, Path("cut.safetensors"))
    raw, cleared = export(0), export(200)
    assert raw["psnr"] > 22 and cleared["agreement"] > raw["agreement"] + 6, (raw, cleared)
    assert cleared["psnr"] == pytest.approx(cleared["psnr_before"], abs=1)
    train("--ft_path", "a.tar", "--skip_empty", "off", "--render_only", "--render_test")
    assert open_run(Path("logs/run")).model.occupancy is None and open_run(Path("logs/run")).step == 300


@pytest.mark.parametrize("views", [True, False])
def test_the_tar_has_the_names_and_shapes_of_nerf_pytorch(train, nerfkit, views):
    train("--use_viewdirs", views, "--skip_empty", "off", "--far", 7)
    said = nerfkit("export", "logs/run", "--out", "a.tar")
    assert ("--use_viewdirs" in said.out) == views and "from depth 2 to 7" in said.err
    saved = torch.load("a.tar", weights_only=True)
    heads = (
        {"alpha_linear": (1, 32), "feature_linear": (32, 32), "rgb_linear": (3, 16)}
        if views
        else {"output_linear": (5, 32)}
    )
    layers = {
        "pts_linears.0": (32, 27),
        "pts_linears.1": (32, 32),
        "views_linears.0": (16, 32 + 9 * views),
        **heads,
    }
    expected = {
        f"{name}.{part}": shape[:size]
        for name, shape in layers.items()
        for part, size in (("weight", 2), ("bias", 1))
    }
    assert {name: tuple(tensor.shape) for name, tensor in saved["network_fn_state_dict"].items()} == expected
    parameters = [*saved["network_fn_state_dict"].values(), *saved["network_fine_state_dict"].values()]
    torch.optim.Adam(parameters).load_state_dict(saved["optimizer_state_dict"])


@pytest.mark.parametrize(
    ("changes", "arguments", "words"),
    [
        (("--model", "hash"), ("--out", "a.tar"), "only the classic model"),
        (("--embed_depth",), ("--out", "a.tar"), "embed_depth"),
        ((), ("--out", "a.stl"), "ends in .glb"),
        ((), ("--out", "a.tar", "--points"), "no --points"),
        ((), ("--out", "a.ply", "--texture"), "for a mesh in a .glb"),
        ((), ("--out", "a.ply", "--bounds", 0, 0, 0, 1, 1, 0), "lowest x"),
    ],
)
def test_what_cannot_be_exported(train, nerfkit, changes, arguments, words):
    train(*changes)
    assert words in nerfkit("export", "logs/run", *arguments, status=2).err


@pytest.mark.parametrize("model", ["hash", "nerf"])
def test_a_compact_checkpoint_is_small_scores_alike_and_trains_on(trained, nerfkit, train, model):
    def psnr(run):
        return json.loads(nerfkit("eval", run, "--out", "views", "--json").out)["psnr"]

    whole = checkpoint_of(trained(model))
    for _ in range(2):  # the second replaces the first
        said = json.loads(nerfkit("export", whole, "--out", "small.safetensors", "--json").out)
    assert said["bytes"] == Path("small.safetensors").stat().st_size < 0.5 * whole.stat().st_size
    assert psnr("small.safetensors") == pytest.approx(psnr(whole), abs=0.02)

    flags = {"hash": ("--hash_bits", 14, "--N_iters", 720), "nerf": ("--lrate_decay", 0.5, "--N_iters", 320)}
    train("--model", model, *flags[model], "--ft_path", "small.safetensors")
    assert psnr("logs/run") > psnr(whole) - 1.5


def test_a_compact_checkpoint_replaces_no_other_file(trained, nerfkit):
    whole = checkpoint_of(trained("hash"))
    shutil.copy(whole, "whole.safetensors")
    Path("other.safetensors").write_text("mine")
    for out in map(Path, ("whole.safetensors", "other.safetensors")):
        before = out.read_bytes()
        assert "not an earlier output" in nerfkit("export", whole, "--out", out, status=2).err
        assert out.read_bytes() == before
