"""The viewer's camera path: its keyframes, which are saved at each change, its preview, and its files."""

import itertools
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import numpy as np

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.paths import interpolate
from nerfkit.errors import InputError
from nerfkit.files import write_file
from nerfkit.outputs.camera_path import camera_path_text, read_keyframes
from nerfkit.outputs.dataparser import place_path
from nerfkit.outputs.viewer.browser import ViewedRun, add_frustum, camera_of, go_to, paragraph
from nerfkit.runs.folder import RunFolder, companion

_FPS, _PREVIEW_FPS = 30, 15
_PATH_HEIGHT = 720
_CURVE_POINTS = 100
_MIN_S, _MAX_S = 0.1, 600.0
_COLOUR = 30, 110, 220
_NO_FILE = "(choose)"


class PathControls:
    def __init__(self, client: Any, shown: ViewedRun) -> None:
        self._client = client
        self._shown = shown
        self._autosave = companion(shown.run, "keyframes.json")
        self._folder = folder.path if (folder := RunFolder.holding(shown.run)) else shown.run.parent
        self._keys: list[Camera] = []
        self._drawn: list[Any] = []
        self._lock = threading.Lock()
        self.is_playing = False
        gui = client.gui
        with gui.add_folder("Camera path"):
            gui.add_button("Add keyframe").on_click(lambda _: self._add())
            gui.add_button("Remove the last").on_click(lambda _: self._change(self._keys[:-1]))
            self._seconds = gui.add_number("Seconds", 4.0, min=_MIN_S, max=_MAX_S, step=0.1)
            self._play = gui.add_button("Preview")
            gui.add_button("Save path").on_click(lambda _: self._save())
            self._files = gui.add_dropdown("Load", self._saved_names())
            upload = gui.add_upload_button("Load another file", mime_type=".json")
            self._note = gui.add_html("")
        self._play.on_click(lambda _: self._preview())
        self._files.on_update(lambda _: self._load_chosen())
        upload.on_upload(lambda _: self._load_upload(upload.value))
        if self._autosave.exists():
            self._load(self._autosave, "from last time")

    def _add(self) -> None:
        if camera := camera_of(self._client):
            width = 2 * max(1, round(_PATH_HEIGHT * camera.width / camera.height / 2))
            self._change([*self._keys, camera.resized(width, _PATH_HEIGHT)])

    def _change(self, keys: list[Camera], origin: str = "") -> None:
        with self._lock:
            self._keys = keys
            self._draw()
            try:
                if keys:
                    write_file(self._autosave, self._text())
                else:
                    self._autosave.unlink(missing_ok=True)
            except OSError as error:
                origin += f" ({error})"
            count = "1 keyframe" if len(keys) == 1 else f"{len(keys)} keyframes"
            self._note.content = paragraph(f"{count} {origin}".strip())

    def _draw(self) -> None:
        while self._drawn:
            self._drawn.pop(0).remove()
        size = self._shown.marker_size
        for index, key in enumerate(self._keys):
            frustum = add_frustum(self._client, f"/path/{index}", key, size, color=_COLOUR)
            # Lines are hard to click, and a filled frustum would tint the view from its own keyframe.
            ball = self._client.scene.add_icosphere(
                f"/path/ball_{index}", size / 3, _COLOUR, position=key.position, cast_shadow=False
            )
            for marker in frustum, ball:
                marker.on_click(lambda _, key=key: go_to(self._client, key, self._shown))
                self._drawn.append(marker)
        if len(self._keys) > 1:
            curve = np.array([camera.position for camera in interpolate(self._keys, _CURVE_POINTS)])
            segments = np.stack([curve[:-1], curve[1:]], axis=1)
            look = {"thickness": 1.5, "thickness_units": "screen"}
            self._drawn.append(self._client.scene.add_line_segments("/path/curve", segments, _COLOUR, **look))

    def _duration(self) -> float:
        return min(max(self._seconds.value, _MIN_S), _MAX_S)

    def _text(self) -> bytes:
        keys = [key.moved(self._shown.checkpoint.origin) for key in self._keys]
        return camera_path_text(keys, self._duration(), _FPS).encode()

    def _is_path(self) -> bool:
        if len(self._keys) < 2:
            self._note.content = paragraph("A path needs at least two keyframes.")
        return len(self._keys) >= 2

    def _preview(self) -> None:
        """Fly along the path, or stop if that is already happening."""
        self.is_playing = not self.is_playing and self._is_path()
        if not self.is_playing:
            return
        self._play.label = "Stop"
        for each in list(self._drawn):
            each.visible = False
        for camera in interpolate(self._keys, max(2, round(self._duration() * _PREVIEW_FPS))):
            if self.is_playing:
                go_to(self._client, camera, self._shown)
                time.sleep(1 / _PREVIEW_FPS)
        self._play.label = "Preview"
        self.is_playing = False
        with self._lock:
            self._draw()

    def _save(self) -> None:
        if not self._is_path():
            return
        names = ("camera_path.json" if n == 1 else f"camera_path_{n}.json" for n in itertools.count(1))
        path = next(self._folder / name for name in names if not (self._folder / name).exists())
        try:
            write_file(path, self._text())
            self._note.content = paragraph(f"Saved {path}. Give it to `nerfkit render` as --path.")
            self._files.options = self._saved_names()
        except OSError as error:
            self._note.content = paragraph(f"{error}.")

    def _saved_names(self) -> list[str]:
        return [_NO_FILE, *sorted(path.name for path in self._folder.glob("camera_path*.json"))]

    def _load_chosen(self) -> None:
        if (name := self._files.value) in self._saved_names()[1:]:
            self._files.value = _NO_FILE
            self._load(self._folder / name, f"from {name}")

    def _load_upload(self, upload: Any) -> None:
        with tempfile.TemporaryDirectory(prefix="nerfkit-") as scratch:
            (path := Path(scratch, "upload.json")).write_bytes(upload.content)
            self._load(path, f"from {upload.name}")

    def _load(self, path: Path, origin: str) -> None:
        try:
            keys, seconds = read_keyframes(path)
            # An uploaded file has no folder of its own, so the run's is searched.
            placement = place_path(path, self._shown.checkpoint, folder=self._folder)
        except InputError as error:
            self._note.content = paragraph(f"Nothing was loaded {origin}. {error}")
            return
        self._seconds.value = min(max(seconds, _MIN_S), _MAX_S)
        if placement.reason:
            origin = f"{origin}. {placement.reason}"
        self._change([key.transformed(placement.to_run) for key in keys], origin)
