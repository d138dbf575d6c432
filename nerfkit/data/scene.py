"""What every reader returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nerfkit.cameras.camera import Camera
from nerfkit.data.images import flatten

SPLITS = ("train", "val", "test")


@dataclass(frozen=True)
class Frame:
    name: str  # the image's stem, unique within its split
    camera: Camera
    # Gives 8-bit RGBA of at least the camera's width and height. None for a pose without an image.
    read: Callable[[int, int], np.ndarray] | None
    source: Path | None = None  # the image's file

    def pixels(self, white: bool) -> np.ndarray:
        """[height, width, 4] uint8 at the camera's size: the colour to match, and the alpha."""
        assert self.read is not None, f"{self.name} has no image"
        size = self.camera.width, self.camera.height
        return flatten(self.read(*size), size, white)

    def shrunk(self, factor: float) -> "Frame":
        return replace(self, camera=self.camera.shrunk(factor))


@dataclass(frozen=True)
class Scene:
    """Cameras in nerfkit's convention. Images are read when asked for."""

    format: str
    splits: Mapping[str, Sequence[Frame]]  # every one of SPLITS; each training frame has an image
    axes: str = "RUB"  # of the poses in the files

    def cameras(self, split: str) -> list[Camera]:
        return [frame.camera for frame in self.splits[split]]

    def with_cameras(self, change: Callable[[Camera], Camera]) -> "Scene":
        splits = {
            split: [replace(frame, camera=change(frame.camera)) for frame in frames]
            for split, frames in self.splits.items()
        }
        return replace(self, splits=splits)

    def held_out(self, skip: int = 1) -> tuple[str, list[Frame]]:
        """The split to score on and every `skip`-th of its images: val, else test, else train."""
        pictured = {split: [frame for frame in self.splits[split] if frame.read] for split in SPLITS}
        split = next(split for split in ("val", "test", "train") if pictured[split])
        return split, pictured[split][:: max(1, skip)]


def spread(count: int, most: int) -> list[int]:
    """At most `most` evenly spaced indices below `count`."""
    chosen = min(count, most)
    return [index * count // chosen for index in range(chosen)]
