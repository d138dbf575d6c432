"""A split's images in memory."""

from collections.abc import Sequence

import numpy as np
from tqdm import tqdm

from nerfkit.data.scene import Frame
from nerfkit.host.threads import parallel_map


class PixelStore:
    """8-bit pixels of all the frames in one array, so that images may differ in size."""

    def __init__(self, frames: Sequence[Frame], white: bool) -> None:
        self.cameras = [frame.camera for frame in frames]
        self.white = white
        self.starts = np.cumsum([0, *(camera.pixels for camera in self.cameras)])
        self.rgba = np.empty((self.starts[-1], 4), np.uint8)

        def load(index: int) -> None:
            self.image(index)[:] = frames[index].pixels(white)

        loading = parallel_map(load, range(len(frames)))
        for _ in tqdm(loading, "Loading", len(frames), leave=False, unit="image", delay=1, disable=None):
            pass

    def image(self, index: int) -> np.ndarray:
        """[height, width, 4], as `Frame.pixels` gives it."""
        camera = self.cameras[index]
        return self.rgba[self.starts[index] : self.starts[index + 1]].reshape(camera.height, camera.width, 4)

    def silhouette(self, index: int) -> np.ndarray:
        """[height, width] uint8: 0 only where the pixel shows nothing but the background."""
        image = self.image(index)
        if self.white:
            return image[..., 3]
        # Colour under zero alpha is trained on when nothing is blended. Faint dither is not a thing.
        brightest = image[..., :3].max(axis=2)
        return np.maximum(image[..., 3], brightest * (brightest > 16))
