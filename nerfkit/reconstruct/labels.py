"""Naming a capture's images as its owner knows them: a photo by its name, and a video's frame by its time."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nerfkit.data.images import image_stem, list_images, natural_key
from nerfkit.data.prepare.video import frame_times
from nerfkit.data.scene import Scene
from nerfkit.reconstruct.capture import Capture

_MAX_STRETCHES = 4


class Labels(NamedTuple):
    names: Sequence[str]  # of all the images in the order of their capture, with any that could not be placed
    times: Sequence[float] | None = None  # of each, in seconds, if they are a video's frames

    def of(self, name: str) -> str:
        return name if self.times is None else f"the frame at {self._label(self.names.index(name))}"

    def where(self, names: Collection[str]) -> str:
        """Say where some images are, such as "at 0:03 to 0:05 and 0:12 in the clip". The longest stretches count."""
        indices = np.flatnonzero([name in names for name in self.names])
        stretches = np.split(indices, 1 + np.flatnonzero(np.diff(indices) > 1))
        longest = sorted(sorted(stretches, key=len, reverse=True)[:_MAX_STRETCHES], key=min)
        texts = list(dict.fromkeys(map(self._span, longest)))
        if len(stretches) > len(longest):
            texts.append("elsewhere")
        listed = " and ".join(filter(None, [", ".join(texts[:-1]), texts[-1]]))
        return f"at {listed}" if self.times is None else f"at {listed} in the clip"

    def _span(self, indices: np.ndarray) -> str:
        first, last = self._label(indices[0]), self._label(indices[-1])
        return first if first == last else f"{first} to {last}"

    def _label(self, index: int) -> str:
        return self.names[index] if self.times is None else clock(self.times[index])


def labels_of(capture: Capture, own: Path, scene: Scene) -> Labels:
    """`own` is the reconstruction's folder for its scene, which has every image if COLMAP was run."""
    names = {frame.name for frames in scene.splits.values() for frame in frames if frame.read}
    if (own / "sparse").exists():
        names |= {image_stem(path.name) for path in list_images(own / "images")}
    source = Path(capture.source)
    times = frame_times(source, len(names)) if source.is_file() else None
    return Labels(sorted(names, key=natural_key), times)


def clock(seconds: float) -> str:
    """Return a time as a video player shows it."""
    return f"{int(seconds // 60)}:{int(seconds % 60):02d}"
