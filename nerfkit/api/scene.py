"""The public scene, and settings that are given as keywords."""

import functools
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from nerfkit.api.camera import Camera, in_data, wrapped
from nerfkit.config.files import BUILTIN_PREFIX
from nerfkit.config.options import ConfigError
from nerfkit.config.settings import DataSettings
from nerfkit.data import load
from nerfkit.data.builtin import surface_points
from nerfkit.data.scene import SPLITS, origin_of
from nerfkit.errors import InputError
from nerfkit.models.registry import OPTIONS
from nerfkit.runs.config_file import suggestion
from nerfkit.runs.resolve import resolve
from nerfkit.training.start import scene_range


class Scene:
    """Cameras and their images, from `load_scene`.

    Attributes:
        near, far: Depths between which everything lies.
        origin: [3] float64, and 0 unless the scene is too far out for float32, as in surveyed coordinates. Then
            poses and points are float64, and your own model or loss is given positions less `origin`.
    """

    def __init__(self, keywords: dict[str, Any]) -> None:
        self._keywords = keywords
        settings = resolve(None, keywords)
        self._scene = load.load_scene(settings.data)[0]
        self._white = settings.data.white_bkgd
        self.near, self.far = map(float, scene_range(self._scene))
        self._datadir = settings.data.datadir
        self._origin = origin_of(self._scene.normalisation, settings.data)
        self.origin = torch.tensor(self._origin)

    @functools.cached_property
    def points(self) -> Tensor:
        """[N, 3] sparse points on the surfaces: COLMAP's, or else the matches that calibration found. N may be 0."""
        points = self._scene.points
        *centre, scale = self._scene.normalisation
        if self._datadir.startswith(BUILTIN_PREFIX):
            points = (surface_points(self._datadir.removeprefix(BUILTIN_PREFIX)) - centre) * scale
        return torch.zeros(0, 3) if points is None else in_data(points + self._origin, self._origin)

    def cameras(self, split: str = "train") -> list[Camera]:
        """Return the cameras of "train", "val" or "test"."""
        named = zip(self._scene.cameras(split_named(split)), self._scene.photo_names(split), strict=True)
        return [wrapped(camera, self._origin, name) for camera, name in named]

    def image(self, index: int, split: str = "train") -> Tensor:
        """Return an image as [height, width, 3] from 0 to 1, at its camera's size and over the background."""
        frame = self._scene.splits[split_named(split)][index]
        if frame.read is None:
            raise InputError(f"{split} view {frame.name} is a pose without an image")
        return torch.tensor(frame.pixels(self._white)[..., :3]) / 255


def load_scene(datadir: str | os.PathLike[str], **settings: Any) -> Scene:
    """Read and calibrate a capture in any format, or "builtin:ship", as `nerfkit train --datadir` does.

    `settings` are its keys for the scene, such as `half_res=True`.
    """
    return Scene(checked({"datadir": os.fspath(datadir), **settings}, DataSettings))


def checked(keywords: Mapping[str, Any], group: type | None = None) -> dict[str, Any]:
    """Parse settings that were given as keywords, which must all be of `group` if there is one."""
    for key in keywords:
        if key not in OPTIONS:
            raise InputError(f"unknown setting {key!r}.{suggestion(key, '')}")
        if group and OPTIONS[key].group is not group:
            raise InputError(f"{key} has no effect here. It is a setting for `fit`")
    try:
        return {key: OPTIONS[key].parse(str(value), "keyword") for key, value in keywords.items()}
    except ConfigError as error:
        raise InputError(str(error)) from None


def split_named(split: str) -> str:
    if split not in SPLITS:
        raise InputError(f"no split is called {split!r}. There are {', '.join(SPLITS)}")
    return split
