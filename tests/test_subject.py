"""Finding the subject, and its mesh and texture, in a scene whose true surfaces stand in for a model."""

import json
import struct
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from nerfkit.cameras.poses import from_quaternion, look_at
from nerfkit.models.ray_model import RayModel
from nerfkit.outputs.export.geometry import MeshOptions, standing, surface_of, write_geometry
from nerfkit.outputs.renderer import Renderer
from nerfkit.outputs.surface.subject import find_subject
from nerfkit.rays.output import Sight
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
