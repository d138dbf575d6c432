"""What every reader returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np

from nerfkit.cameras.camera import Camera
from nerfkit.data.findings import Finding
from nerfkit.data.images import flatten

SPLITS = ("train", "val", "test")
AS_GIVEN = 0.0, 0.0, 0.0, 1.0
"""A normalisation: the point of the files that was moved to the origin, and the scale that followed."""


@dataclass(frozen=True)
class Frame:
    name: str  # the image's stem, unique within its split
    camera: Camera
    # Gives 8-bit RGBA of at least the camera's width and height. None for a pose without an image.
    read: Callable[[int, int], np.ndarray] | None
    source: Path | None = None  # the image's file
    usable: Callable[[], np.ndarray] | None = (
        None  # gives a mask of any size: True for the pixels to train on
    )

    def pixels(self, white: bool) -> np.ndarray:
        """[height, width, 4] uint8 at the camera's size: the colour to match, and the alpha."""
        assert self.read is not None, f"{self.name} has no image"
        size = self.camera.width, self.camera.height
        return flatten(self.read(*size), size, white)

    def usable_pixels(self) -> np.ndarray:
        """[height, width] bool at the camera's size. A pixel that is partly masked is masked."""
        size = self.camera.width, self.camera.height
        if self.usable is None:
            return np.ones(size[::-1], bool)
        return cv2.resize((~self.usable()).astype(np.float32), size, interpolation=cv2.INTER_AREA) == 0

    def shrunk(self, factor: float) -> "Frame":
        return replace(self, camera=self.camera.shrunk(factor))


@dataclass(frozen=True)
class Scene:
    """Cameras in nerfkit's convention. Images are read when asked for."""

    format: str
    splits: Mapping[str, Sequence[Frame]]  # every one of SPLITS; each training frame has an image
    axes: str = "RUB"  # of the poses in the files
    points: np.ndarray | None = None  # [N, 3] on the scene's surfaces
    depths: tuple[float, float] | None = None  # of its nearest and farthest parts, if the files say
    shrunk_by: int = 1  # how much smaller than the full size the image files are
    findings: tuple[Finding, ...] = ()
    normalisation: tuple[float, ...] = AS_GIVEN

    @property
    def is_capture(self) -> bool:
        """Whether it is in a format for real photos."""
        return self.format in ("transforms", "colmap", "llff")

    def is_transparent(self) -> bool:
        """Whether the pictures have a transparent background, going by a few of them."""
        frames = self.splits["train"]
        return any(
            (frames[index].shrunk(4).pixels(False)[..., 3] == 0).any() for index in spread(len(frames), 3)
        )

    def with_unique_names(self) -> "Scene":
        """Images from different folders may share a name, and their renders share one folder."""
        splits: dict[str, list[Frame]] = {}
        for split, frames in self.splits.items():
            taken, splits[split] = set[str](), []
            for index, frame in enumerate(frames):
                name = frame.name or f"{index:03d}"
                while name.casefold() in taken:
                    name += f"_{index}"
                taken.add(name.casefold())
                splits[split].append(replace(frame, name=name))
        return replace(self, splits=splits)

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
