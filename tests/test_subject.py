"""Finding the subject, and its mesh and texture, in a scene whose true surfaces stand in for a model."""

import json
import struct
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from nerfkit.cameras.box import Box
from nerfkit.cameras.poses import from_quaternion, look_at
from nerfkit.models.ray_model import RayModel
from nerfkit.outputs.export.geometry import MeshOptions, standing, surface_of, write_geometry
from nerfkit.outputs.renderer import Renderer
from nerfkit.outputs.surface.depth_maps import render_depth_maps
from nerfkit.outputs.surface.fusion import depth_noise, near_surfaces
from nerfkit.outputs.surface.subject import find_subject
from nerfkit.rays.output import Sight
from nerfkit.runs.crop import Crop
from tests.blocks import Blocks, circling, looking, renderer_of_blocks
from tests.captures import ring
from tests.helpers import small_settings

pytestmark = [pytest.mark.extra(name) for name in ("skimage", "trimesh")]

WORLD = from_quaternion(np.array([0.2, 0.9, -0.3, 0.4]))  # so that up is no axis of the data's
RADIUS, CENTRE, FLOOR = 0.7, np.array([0.1, 0.0, 0.0]), -0.55


def true_colour(points):
    return 0.5 + np.sin(5 * points) * (0.3, 0.3, 0.1) + (0, 0, 0.35)


class Exact(RayModel):
    """Renders a striped ball that has sunk a little into a brown floor, beside a brown wall."""

    def _render_without_jitter(self, rays, options, span):
        origins, directions = (part.double().numpy() @ WORLD for part in rays)
        a, b = (directions**2).sum(axis=1), ((origins - CENTRE) * directions).sum(axis=1)
        square = b * b - a * (((origins - CENTRE) ** 2).sum(axis=1) - RADIUS**2)
        ball = np.where(square > 0, (-b - np.sqrt(square.clip(0))) / a, np.inf)
        depths = np.stack(
            [ball, (FLOOR - origins[:, 2]) / directions[:, 2], (-5.5 - origins[:, 0]) / directions[:, 0]]
        )
        depths = np.where(depths > (0 if span is None else span[:, 0].numpy()), depths, np.inf)
        nearest = depths.min(axis=0).clip(max=50)
        on_ball = true_colour(origins + nearest[:, None] * directions)
        colours = np.where(depths.argmin(axis=0)[:, None] == 0, on_ball, (0.5, 0.4, 0.3))
        return Sight(torch.tensor(colours).float(), torch.ones(len(a)), torch.tensor(nearest).float())


@pytest.fixture(scope="module")
def scene():
    cameras = [replace(camera, pose=WORLD @ camera.pose) for camera in ring(24, 64, 48)]
    model = Exact()
    model.configure(small_settings(near=1.0))
    model.prepare(model.settings.compute)
    renderer = Renderer(model)
    checkpoint = SimpleNamespace(training_cameras=cameras, normalisation=(0, 0, 0, 1), origin=np.zeros(3))
    return checkpoint, renderer, find_subject(renderer, cameras)


def glb_tree(path):
    content = Path(path).read_bytes()
    return json.loads(content[20 : 20 + struct.unpack_from("<I", content, 12)[0]])


def test_the_box_is_upright_round_the_subject_and_stands_on_the_ground(scene):
    box = scene[2].crop.box
    assert box.rotation[:, 1] @ WORLD[:, 2] > np.cos(np.radians(1)) and np.linalg.det(
        box.rotation
    ) == pytest.approx(1)
    assert (box.corners @ WORLD)[:, 2].min() == pytest.approx(FLOOR + 0.05, abs=0.12)
    assert np.abs(box.to_local(WORLD @ CENTRE)).max() < 0.25 and (box.size[[0, 2]] > 2 * RADIUS).all()
    assert box.size.max() < 2 * RADIUS + 0.4


def test_cameras_that_look_outward_have_no_subject(scene):
    up = np.array([0.0, 0, 1])
    cameras = [replace(each, pose=look_at(each.position, 2 * each.position, up)) for each in ring(12)]
    assert find_subject(scene[1], cameras) is None


def test_the_subjects_mesh_is_closed_and_has_no_floor_unless_that_is_asked_for(scene):
    import trimesh

    checkpoint, renderer, subject = scene
    mesh = surface_of(checkpoint, renderer, MeshOptions(48), subject.crop, subject).mesh
    solid = trimesh.Trimesh(mesh.vertices, mesh.faces)
    assert solid.is_watertight and solid.volume == pytest.approx(4 / 3 * np.pi * RADIUS**3, rel=0.12)
    assert np.linalg.norm(mesh.vertices @ WORLD - CENTRE, axis=1).max() < RADIUS + 0.1
    wider = subject.crop._replace(box=subject.crop.box.grown(0.5), subject_only=False)
    floor = surface_of(checkpoint, renderer, MeshOptions(32), wider).mesh.vertices @ WORLD
    assert (np.abs(floor[:, 2] - FLOOR) < 0.05).mean() > 0.3


@pytest.mark.extra("xatlas")
@pytest.mark.extra("fast_simplification")
def test_a_textured_glb_is_upright_matt_and_true_to_the_scenes_colours(scene):
    import trimesh

    checkpoint, renderer, subject = scene
    surface = surface_of(
        checkpoint, renderer, MeshOptions(48, faces=1500, texture=256), subject.crop, subject
    )
    write_geometry(Path("a.glb"), standing(surface, subject.crop.box))
    loaded = trimesh.load_scene("a.glb")
    ((low, high), (mesh,)) = loaded.bounds, loaded.geometry.values()
    assert low[1] == pytest.approx(0, abs=1e-5) and (low + high)[[0, 2]] == pytest.approx(0, abs=1e-5)
    assert high[1] == pytest.approx(RADIUS - FLOOR, abs=0.2) and 1400 <= len(mesh.faces) <= 1500
    (material,) = glb_tree("a.glb")["materials"]
    assert material["pbrMetallicRoughness"]["metallicFactor"] == 0
    assert material["pbrMetallicRoughness"].get("baseColorFactor", [1] * 4) == [1] * 4

    # The vertices are still in the data's coordinates.
    points, uv = mesh.triangles_center @ WORLD, mesh.visual.uv[mesh.faces].mean(axis=1)
    colours = trimesh.visual.uv_to_color(uv, mesh.visual.material.baseColorTexture)[:, :3] / 255
    is_seen = points[:, 2] > -0.1
    assert np.quantile(np.abs(colours - true_colour(points))[is_seen], 0.95) < 0.06


@pytest.mark.parametrize("points", [None, 50])
def test_every_glb_is_y_up_and_matt(scene, points):
    checkpoint, renderer, subject = scene
    surface = surface_of(checkpoint, renderer, MeshOptions(16, 8), subject.crop._replace(subject_only=False))
    write_geometry(Path("a.glb"), surface, points)
    tree = glb_tree("a.glb")
    (node,), (primitive,) = tree["nodes"], tree["meshes"][0]["primitives"]
    assert np.reshape(node["matrix"], (4, 4)).T[:3, :3] @ WORLD[:, 2] == pytest.approx([0, 1, 0], abs=1e-6)
    assert "COLOR_0" in primitive["attributes"]
    assert tree["materials"][primitive["material"]]["pbrMetallicRoughness"]["metallicFactor"] == 0


def box_round(blocks, cameras):
    """Return the low and high corners, along the world's axes, of the subject's box among these blocks."""
    corners = find_subject(renderer_of_blocks(*blocks), cameras).crop.box.corners
    return np.array([corners.min(axis=0), corners.max(axis=0)])


def test_a_kerb_of_the_same_stone_behind_a_statue_is_left_out():
    statue, kerb = ((-0.5, -0.5, 0), (0.5, 0.5, 2)), ((-1.85, -2.5, 0), (-1.5, 2.5, 0.35))
    cameras = circling(np.linspace(-80, 80, 12), 4.5, 3.5, side=40)
    assert box_round([statue, kerb], cameras) == pytest.approx(np.array(statue), abs=0.45)


def test_a_head_and_a_tail_at_the_frames_edge_belong_to_a_statue_whose_box_lies_along_it():
    body, tail = ((-0.6, -0.3, 0), (0.6, 0.3, 1.3)), ((0.6, -0.15, 1), (2.9, 0.15, 1.3))
    neck, head = ((-0.5, -0.15, 1.3), (-0.2, 0.15, 2.2)), ((-1.2, -0.3, 2.2), (-0.1, 0.3, 2.7))
    cameras = circling(range(24, 384, 24), 4.2, 1.6, target=(0, 0, 0.7))
    expected = np.array([[-1.2, -0.3, 0], [2.9, 0.3, 2.7]])
    assert box_round([body, tail, neck, head], cameras) == pytest.approx(expected, abs=0.45)


def test_a_table_keeps_its_legs():
    top, vase = ((-1.1, -1.1, 1.3), (1.1, 1.1, 1.45)), ((-0.2, -0.2, 1.45), (0.2, 0.2, 2))
    legs = [((x, y, 0), (x + 0.25, y + 0.25, 1.3)) for x in (-0.85, 0.6) for y in (-0.85, 0.6)]
    cameras = circling(range(0, 360, 24), 3.5, 3, target=(0, 0, 1.5), side=40)
    expected = np.array([[-1.1, -1.1, 0], [1.1, 1.1, 2]])
    assert box_round([top, vase, *legs], cameras) == pytest.approx(expected, abs=0.35)


@pytest.mark.extra("xatlas")
@pytest.mark.extra("fast_simplification")
def test_a_model_without_rays_gets_a_texture_in_which_no_block_shows_on_another():
    class Striped(Blocks):
        def colours(self, points, is_floor):
            return 0.5 + 0.4 * torch.sin(4 * points)

    model = Striped([((-1, -0.6, 0), (0, 0.6, 1.5)), ((0.6, -0.2, 0), (1, 0.2, 1.5))])
    cameras = circling(range(0, 360, 30), 4, 3, side=96)
    checkpoint = SimpleNamespace(training_cameras=cameras, normalisation=(0, 0, 0, 1), origin=np.zeros(3))
    crop = Crop(Box.between(np.array([-1.3, -1, 0.2]), np.array([1.3, 1, 1.8])))
    mesh, _, uv, image = surface_of(
        checkpoint, Renderer(model), MeshOptions(48, None, 3000, 256), crop
    ).texture
    columns, rows = (256 * uv[mesh.faces].mean(axis=1)).astype(int).T
    truth = model.colours(torch.tensor(mesh.vertices[mesh.faces].mean(axis=1)), None).numpy()
    assert np.quantile(np.abs(image[rows, columns] / 255 - truth).max(axis=1), 0.95) < 0.1


def test_the_mesh_of_a_walk_reaches_both_its_ends():
    renderer = renderer_of_blocks(((-20, 2, 0), (20, 3, 9)))
    cameras = [looking((x, 0, 1.5), (x, 2, 1.5), side=8) for x in range(-12, 13, 2)]
    box = near_surfaces(render_depth_maps(renderer, cameras, 64))
    assert box.corners[:, 0].min() < -12 and box.corners[:, 0].max() > 12


def test_a_plinth_is_whole_though_its_sides_have_the_colour_of_the_kerb_beside_it():
    class Mossy(Blocks):
        def colours(self, points, is_floor):
            return super().colours(points, points[:, 2] < 1.15)

    blocks = (
        ((-0.35, -0.35, 1.2), (0.35, 0.35, 2.7)),
        ((-0.7, -0.7, 0), (0.7, 0.7, 1.2)),
        ((-6, 0.7, 0), (6, 1, 0.3)),
    )
    found = find_subject(Renderer(Mossy(blocks)), circling(range(0, 360, 24), 3.5, 4, (0, 0, 1.9), side=40))
    points = found.mesh.vertices[found.chosen]
    assert (points[:, 2] < 0.6).mean() > 0.1 and np.abs(points[:, :2]).max() < 1.1


@pytest.mark.parametrize("noise", [0.0, 0.03])
def test_the_noise_in_depths_is_measured(noise):
    views = render_depth_maps(renderer_of_blocks(), circling(range(0, 360, 30), 1, 6, (0, 0, 0)), 48**2)
    random = torch.Generator().manual_seed(0)
    views = [view._replace(depths=torch.normal(view.depths, noise, generator=random)) for view in views]
    # The median of the difference of two normal errors is 0.95 of their standard deviation.
    assert depth_noise(views, Box(np.zeros(3), np.full(3, 4.0), np.eye(3))) == pytest.approx(noise, abs=0.008)
