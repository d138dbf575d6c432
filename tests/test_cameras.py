import itertools

import numpy as np
import pytest
import torch

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.paths import orbit
from nerfkit.cameras.poses import from_axes, look_at
from nerfkit.cameras.rays import camera_rays
from nerfkit.cameras.rig import depth_range, subject, up_direction
from tests.helpers import tiny

IDENTITY = np.eye(4)[:3]


def test_rays_go_through_pixel_centres():
    rays = camera_rays(Camera.with_fov(IDENTITY, 90, 2, 2))
    expected = [[-0.5, 0.5, -1], [0.5, 0.5, -1], [-0.5, -0.5, -1], [0.5, -0.5, -1]]
    torch.testing.assert_close(rays.directions, torch.tensor(expected))


@pytest.mark.parametrize("seed", range(5))
def test_a_ray_projects_back_to_its_pixel_at_its_depth(seed):
    random = np.random.default_rng(seed)
    camera = Camera(look_at(*random.normal(size=(3, 3))), *random.uniform(5, 20, 4), 7, 5).resized(11, 4)
    camera = Camera.from_row(camera.row())
    projection = camera.project(camera_rays(camera).at(torch.full((44, 1), 2.5))[:, 0])
    expected = [(x + 0.5, y + 0.5, 2.5) for y, x in itertools.product(range(4), range(11))]
    np.testing.assert_allclose(torch.column_stack(projection), expected, atol=1e-4)


def test_a_shrunk_pixel_looks_through_the_middle_of_those_it_replaces():
    camera = Camera(IDENTITY, 9, 8, 2.2, 3.1, 6, 4)
    blocks = camera_rays(camera).directions.view(2, 2, 3, 2, 3).mean(dim=(1, 3))
    torch.testing.assert_close(camera_rays(camera.shrunk(2)).directions, blocks.view(-1, 3))


@pytest.mark.parametrize(
    ("axes", "right", "up", "forward"),
    [
        ("RUB", "+x", "+y", "-z"),
        ("LUF", "-x", "+y", "+z"),
        ("RDF", "+x", "-y", "+z"),
        ("drb", "+y", "-x", "-z"),
    ],
)
def test_axes(axes, right, up, forward):
    def vector(name):
        return np.eye(3)["xyz".index(name[1])] * float(name[0] + "1")

    np.testing.assert_array_equal(
        from_axes(IDENTITY, axes)[:, :3].T, [vector(right), vector(up), -vector(forward)]
    )


def test_the_rig_follows_the_scene_when_it_is_moved_turned_and_scaled():
    cameras = tiny().cameras("train")
    assert depth_range(cameras) == (2, 6)
    turn, shift = look_at(np.ones(3), np.zeros(3), np.array([1.0, 0, 0]))[:, :3], np.array([50.0, -20, 7])
    poses = [np.column_stack([turn @ c.pose[:, :3], 100 * turn @ c.position + shift]) for c in cameras]
    moved = [Camera.with_fov(pose, 40, 8, 8) for pose in poses]
    assert depth_range(moved) == (200, 600)
    np.testing.assert_allclose(up_direction(moved), turn[:, 2], atol=1e-9)
    path = orbit(moved, 12)
    np.testing.assert_allclose(subject(path)[0], shift, atol=1e-6)
    np.testing.assert_allclose(subject(path)[1], 400)
    np.testing.assert_allclose(up_direction(path), turn[:, 2], atol=1e-9)


def test_parallel_cameras_have_no_subject():
    cameras = [Camera.with_fov(np.column_stack([np.eye(3), [x, 0, 0]]), 40, 8, 8) for x in range(5)]
    assert depth_range(cameras) is None
    assert len(orbit(cameras, 7)) == 7
