"""The public scene."""

import os
from typing import Any

import torch
from torch import Tensor

from nerfkit.api.camera import Camera, wrapped
from nerfkit.api.keywords import checked, split_named
from nerfkit.config.resolve import resolve
from nerfkit.data import load
from nerfkit.errors import InputError
from nerfkit.train.placing import depth_range


class Scene:
    """Cameras and their images, from `load_scene`.

    Attributes:
        near, far: Depths between which everything lies.
    """

    def __init__(self, keywords: dict[str, Any]) -> None:
        self._keywords, settings = keywords, resolve(None, keywords)
        self._scene, self._white = load.load_scene(settings.data)[0], settings.data.white_bkgd
        self.near, self.far = depth_range(settings, self._scene, None)

    def cameras(self, split: str = "train") -> list[Camera]:
        """Of "train", "val" or "test"."""
        return list(map(wrapped, self._scene.cameras(split_named(split))))

    def image(self, index: int, split: str = "train") -> Tensor:
        """[height, width, 3] from 0 to 1, at its camera's size and over the background."""
        frame = self._scene.splits[split_named(split)][index]
        if frame.read is None:
            raise InputError(f"{split} view {frame.name} is a pose without an image")
        return torch.tensor(frame.pixels(self._white)[..., :3]) / 255


def load_scene(datadir: str | os.PathLike[str], **settings: Any) -> Scene:
    """Read and calibrate a capture in any format, or "builtin:ship", as `nerfkit train --datadir` does.

    `settings` are its keys for the scene, such as `half_res=True`.
    """
    return Scene(checked({"datadir": os.fspath(datadir), **settings}, ["data"]))
