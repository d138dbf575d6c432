"""Rendering cameras into files. Frames stream through three stages: render, encode and write."""

import contextlib
import io
import itertools
import logging
import queue
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from nerfkit.cameras.camera import Camera
from nerfkit.data.scene import spread
from nerfkit.errors import InputError, RunError
from nerfkit.host.extras import require
from nerfkit.host.files import require_writable
from nerfkit.host.process_group import shared_map
from nerfkit.outputs import layers
from nerfkit.outputs.layers import png_bytes, write_bytes
from nerfkit.outputs.video import VIDEO_SUFFIXES, encoding
from nerfkit.rendering.images import Picture, Renderer

log = logging.getLogger(__name__)

_GLIMPSES, _GLIMPSE_SIDE = 4, 32  # from which the depth's colour scale is set
_END = object()


@dataclass(frozen=True)
class Order:
    """What to write, and where."""

    out: Path
    layers: Sequence[str] = ("colour",)
    alpha: bool = False
    fps: float = 30.0

    @property
    def is_video(self) -> bool:
        return self.out.suffix.lower() in VIDEO_SUFFIXES and not self.out.is_dir()

    @property
    def is_still(self) -> bool:
        return self.out.suffix.lower() == ".png" and not self.out.is_dir()

    def check(self) -> None:
        out, is_file = self.out, self.is_video or self.is_still
        if not is_file and (out.is_file() or (out.suffix[1:].isalpha() and not out.is_dir())):
            raise InputError(f"{out}: --out must be a folder, or a file that ends in .mp4, .gif or .png")
        if self.alpha and self.is_video:
            raise InputError(
                f"{out}: a video has no alpha. Give a folder as --out, or add the layer `opacity`"
            )
        if self.is_video:
            require("writing a video", "imageio_ffmpeg")
        require_writable(out)

    def place(self, layer: str) -> Path:
        """The layer's file or folder. The first has `out` itself."""
        if layer == self.layers[0]:
            return self.out
        return (
            self.out.with_stem(f"{self.out.stem}_{layer}")
            if self.is_video or self.is_still
            else self.out / layer
        )


class _Encoded(NamedTuple):
    files: dict[Path, bytes]
    images: dict[str, np.ndarray]  # for the videos


def make_film(renderer: Renderer, cameras: Sequence[Camera], order: Order) -> None:
    """Every rank must call it."""
    world, has_depth = renderer.backend.world, bool({"depth", "normals"} & set(order.layers))
    pictures = shared_map(world, lambda camera: renderer.picture(camera, has_depth, order.alpha), cameras)
    with contextlib.closing(pictures):
        if not world.is_main:
            list(pictures)
            return
        film = _Film(renderer, cameras, order)
        try:
            with (
                film.encoders() as write,
                tqdm(pictures, "Rendering", len(cameras), False, unit="frame", disable=None) as bar,
            ):
                run_stages(enumerate(bar), [lambda item: film.encode(item[0], Picture(*item[1])), write])
        except BaseException as error:
            kept = (
                f"The {film.written} finished frames are in {film.folder}"
                if film.written
                else "No frame was finished"
            )
            if isinstance(error, OSError | RunError):
                raise RunError(f"{error}. {kept}") from None
            log.info("%s.", kept)
            raise
    if order.is_video:
        shutil.rmtree(film.folder)


class _Film:
    def __init__(self, renderer: Renderer, cameras: Sequence[Camera], order: Order) -> None:
        self._cameras, self._order, self.written, self.folder = cameras, order, 0, order.out
        # A video that is cut short may not play, so its frames are kept until it is whole.
        if order.is_video:
            names = (f"{order.out.stem}_frames{f'_{n}' * (n > 1)}" for n in itertools.count(1))
            self.folder = next(path for name in names if not (path := order.out.with_name(name)).exists())
        if "depth" in order.layers:
            small = (
                cameras[n].shrunk(cameras[n].width / _GLIMPSE_SIDE) for n in spread(len(cameras), _GLIMPSES)
            )
            self._scale = layers.depth_scale(
                np.concatenate([renderer.picture(each, True).depth.ravel() for each in small])
            )
            log.info("Depth is coloured from red at %.4g to blue at %.4g.", *self._scale)

    def encode(self, index: int, picture: Picture) -> _Encoded:
        order, name = self._order, f"{index:0{max(3, len(str(len(self._cameras) - 1)))}d}.png"
        encoded = _Encoded({}, {})
        for layer in order.layers:
            image, place = self._image(layer, picture, self._cameras[index]), order.place(layer)
            frames = Order(self.folder, order.layers).place(layer) if order.is_video else place
            encoded.files[place if order.is_still else frames / name] = png_bytes(image)
            if order.is_video:
                encoded.images[layer] = image if image.ndim == 3 else np.dstack([image] * 3)
            if layer == "depth":
                np.save(floats := io.BytesIO(), picture.depth)
                beside = (
                    place if order.is_still else (place.with_suffix("") if order.is_video else place) / name
                )
                encoded.files[beside.with_suffix(".npy")] = floats.getvalue()
        return encoded

    def _image(self, layer: str, picture: Picture, camera: Camera) -> np.ndarray:
        if layer == "opacity":
            return picture.rgba[..., 3]
        if layer == "colour":
            return picture.rgba[..., : 3 + self._order.alpha]
        depth = picture.depth
        image = (
            layers.coloured_depth(depth, self._scale)
            if layer == "depth"
            else layers.coloured_normals(depth, camera)
        )
        return np.dstack([image, picture.rgba[..., 3] * (depth > 0)]) if self._order.alpha else image

    @contextlib.contextmanager
    def encoders(self) -> Iterator[Callable[[_Encoded], None]]:
        """Yields the last stage."""
        order = self._order
        size = np.max([(camera.width, camera.height) for camera in self._cameras], axis=0).tolist()
        with contextlib.ExitStack() as stack:
            videos = {
                layer: stack.enter_context(encoding(order.place(layer), size[0], size[1], order.fps))
                for layer in order.layers
                if order.is_video
            }

            def write(encoded: _Encoded) -> None:
                for path, content in encoded.files.items():
                    write_bytes(path, content)
                self.written += 1
                for layer, image in encoded.images.items():
                    videos[layer](image)

            yield write


def run_stages(items: Iterable[Any], stages: Sequence[Callable[[Any], Any]]) -> None:
    """Pass each item through the stages, in order. `items` is iterated on this thread.

    When anything fails, the stages before it stop, those after it finish what they have, and the failure is raised.
    """
    queues: list[queue.Queue[Any]] = [queue.Queue(maxsize=1) for _ in stages]
    faults: dict[int, BaseException] = {}

    def work(index: int) -> None:
        # It goes on taking items after a failure, so that no stage is left waiting to hand one over.
        while (item := queues[index].get()) is not _END:
            if all(failed < index for failed in list(faults)):
                try:
                    item = stages[index](item)
                except BaseException as error:
                    faults[index] = error
                    continue
                for later in queues[index + 1 : index + 2]:
                    later.put(item)
            del item
        for later in queues[index + 1 : index + 2]:
            later.put(_END)

    threads = [
        threading.Thread(target=work, args=(n,), name="nerfkit-stage", daemon=True)
        for n in range(len(stages))
    ]
    for thread in threads:
        thread.start()
    try:
        for item in items:
            queues[0].put(item)
            del item
            if faults:
                break
    finally:
        queues[0].put(_END)
        for thread in threads:
            thread.join()
    if faults:
        raise faults[max(faults)]
