"""Splat runs for the tests of the scene's page. They are built, not trained, so their surfaces are known."""

import base64
import json
import math
import re

import numpy as np
import torch

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.poses import look_at
from nerfkit.models.registry import new_model, new_settings
from nerfkit.outputs.renderer import renderer_of
from nerfkit.outputs.scene_page import write_scene_page
from nerfkit.outputs.splat_files.from_run import upright_transform
from nerfkit.runs.checkpoint import Checkpoint

UP = np.array([0.0, 0, 1])  # so that the page has to turn the scene, and its harmonics
ROOM = np.array([4.0, 3, 1.3])  # half its sides. A partition at x = 0 runs from its wall at -y to y = 1.


def _camera(position, target, width=64, height=48):
    return Camera.with_fov(look_at(np.array(position, float), np.array(target, float), UP), 60, width, height)


def _checkpoint(means, size, cameras, degree, harmonics):
    random = np.random.default_rng(1)
    count = len(means)
    arrays = {
        "means": means,
        "log_scales": math.log(size) + 0.5 * random.normal(size=(count, 3)),
        "quaternions": random.normal(size=(count, 4)),
        "opacity_logits": 2 + 2 * random.normal(size=count),
        "sh_dc": random.normal(size=(count, 3)).clip(-2, 2),
        "sh_rest": (harmonics * random.normal(size=(count, (degree + 1) ** 2 - 1, 3))).clip(-0.95, 0.95),
    }
    values = {"model": "splat", "sh_degree": degree, "device": "cpu", "near": 0.5, "far": 20.0}
    settings = new_settings(values | {"datadir": "/home/private/statue", "expname": "private"})
    model = new_model(settings)
    model.load_checkpoint_tensors(
        {"model": {name: torch.tensor(part).float() for name, part in arrays.items()}}
    )
    return Checkpoint(settings, model, {"train": cameras, "val": [], "test": []}, photo_names={})


def statue(count=600, degree=3, turn=math.tau, size=0.1):
    """A ball whose colours change strongly with the view, and cameras 4 away on two arcs above it."""
    means = np.random.default_rng(0).normal(size=(count, 3))
    means /= np.linalg.norm(means, axis=1, keepdims=True)
    cameras = []
    for index, azimuth in enumerate(np.linspace(0, turn, 24, endpoint=False)):
        elevation = (0.2, 0.6)[index % 2]
        level = math.cos(elevation) * np.array([math.cos(azimuth), math.sin(azimuth), 0])
        cameras.append(_camera(4 * (level + math.sin(elevation) * UP), [0, 0, 0], 96, 96))
    return _checkpoint(means, size, cameras, degree, harmonics=0.4)


def rooms():
    """Two rooms, and cameras that walk from one to the other round the partition, looking about."""
    random = np.random.default_rng(0)
    walls = random.uniform(-1, 1, (5000, 3))
    walls[np.arange(5000), random.integers(3, size=5000)] = random.choice([-1, 1], 5000)
    partition = random.uniform([0, -1, -1], [0, 1 / 3, 1], (600, 3))
    corners = np.array([[-1.5, -2, 0], [-1.5, 2, 0], [1.5, 2, 0], [1.5, -2, 0]])
    places = np.column_stack([np.interp(np.linspace(0, 3, 60), range(4), axis) for axis in corners.T])
    headings = np.linspace(0, 3 * math.tau, len(places))
    cameras = [
        _camera(place, place + np.array([math.cos(heading), math.sin(heading), -0.2]))
        for place, heading in zip(places, headings, strict=True)
    ]
    return _checkpoint(ROOM * np.concatenate([walls, partition]), 0.1, cameras, degree=1, harmonics=0.1)


class WrittenPage:
    """A checkpoint's page, and what it holds."""

    def __init__(self, path, checkpoint, title="Statue", crop=None, **options):
        self.checkpoint = checkpoint
        self.renderer = renderer_of(checkpoint, checkpoint.settings.compute)
        write_scene_page(path, checkpoint, self.renderer, crop, title, **options)
        self.path = path
        self.text = path.read_text("utf-8")
        self.data = json.loads(re.search('id="scene-data">(.*?)<', self.text)[1])
        self.spz = base64.b64decode(re.search('id="scene-spz">(.*?)<', self.text)[1])
        self.to_run = np.linalg.inv(upright_transform(checkpoint, crop))

    def in_run(self, points):
        return np.asarray(points) @ self.to_run[:3, :3].T + self.to_run[:3, 3]
