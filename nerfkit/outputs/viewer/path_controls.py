"""The viewer's controls for `keyframes.json`: its keyframes, their preview, and saving and loading paths."""

import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.paths import interpolate
from nerfkit.data.limits import check_frames
from nerfkit.errors import InputError
from nerfkit.outputs.camera_path import Keyframes, camera_path_text, read_keyframes
from nerfkit.outputs.dataparser import place_path
from nerfkit.outputs.viewer.browser import ViewedRun, camera_of, go_to
from nerfkit.outputs.viewer.file_controls import FileControls, is_same_json, save_numbered
from nerfkit.outputs.viewer.markers import CameraMarkers
from nerfkit.runs.folder import companion

_PREVIEW_FPS = 15
_PATH_HEIGHT = 720
_CURVE_POINTS = 100
_MIN_S, _MAX_S = 0.1, 600.0
_COLOUR = 30, 110, 220
_NO_FILE = "(choose)"
_TOO_FEW = "A path needs at least two keyframes."


class PathControls(FileControls):
    def __init__(self, client: Any, shown: ViewedRun) -> None:
        super().__init__(client, companion(shown.run, "keyframes.json"))
        self._shown = shown
        self._folder = self._path.parent
        self._keyframes = Keyframes()  # in the run's coordinates
        self._known_seconds = self._keyframes.seconds  # the last that was shown or typed
        self._drawn: Keyframes | None = None
        self.markers = CameraMarkers(client, shown, "/keyframes", _COLOUR)
        self._curve: Any = None
        self._flight: object | None = None  # stands for the preview that is playing
        gui = client.gui
        with gui.add_folder("Camera path"):
            gui.add_button("Add keyframe").on_click(lambda _: self._on_add())
            remove = gui.add_button("Remove the last")
            self._seconds = gui.add_number("Seconds", self._keyframes.seconds, step=0.1)
            self._play = gui.add_button("Preview")
            gui.add_button("Save path").on_click(lambda _: self._act(self._save))
            self._files = gui.add_dropdown("Load", self._saved_names())
            upload = gui.add_upload_button("Load another file", mime_type=".json")
            self._finish_adding()
        remove.on_click(lambda _: self._act(self._remove_last, removes=True))
        self._seconds.on_update(self._on_seconds)
        self._play.on_click(lambda _: self._preview())
        self._files.on_update(lambda _: self._on_choice())
        upload.on_upload(lambda _: self._act(lambda: self._load_upload(upload.value)))

    def follow(self) -> None:
        super().follow()
        if (names := self._saved_names()) != self._files.options:
            self._files.options = names

    def stop_preview(self) -> None:
        self._flight = None

    def _read(self) -> None:
        self._keyframes = Keyframes() if self._content is None else self._opened(self._path)[0]
        # Storing one digit must not wipe out the next, which the user may have typed by now.
        if (seconds := round(self._keyframes.seconds, 1)) != self._known_seconds:
            self._seconds.value = self._known_seconds = seconds

    def _show(self) -> str:
        keys = self._keyframes.cameras
        if self._drawn is not self._keyframes:
            self._drawn = self._keyframes
            self.markers.draw(keys)
            self._draw_curve()
        if not keys:
            return f"There are no keyframes. Each one is saved in {self._path.name}."
        count = "1 keyframe" if len(keys) == 1 else f"{len(keys)} keyframes"
        return f"{count}, in {self._path.name}."

    def _draw_curve(self) -> None:
        if self._curve:
            self._curve.remove()
            self._curve = None
        if len(keys := self._keyframes.cameras) > 1 and not self._flight:
            curve = np.array([camera.position for camera in interpolate(keys, _CURVE_POINTS)])
            segments = np.stack([curve[:-1], curve[1:]], axis=1)
            self._curve = self._client.scene.add_line_segments(
                "/path", segments, _COLOUR, thickness=1.5, thickness_units="screen"
            )

    def _opened(self, path: Path) -> tuple[Keyframes, str]:
        """Return a file's keyframes in the run's coordinates, and for another program's file how they were placed."""
        keyframes = read_keyframes(path)
        check_frames(round(keyframes.seconds * keyframes.fps), path)
        # An uploaded file has no folder of its own, so the run's is searched.
        placement = place_path(path, self._shown.checkpoint, folder=self._folder)
        cameras = [key.transformed(placement.to_run) for key in keyframes.cameras]
        return keyframes._replace(cameras=cameras), placement.reason

    def _text(self, keyframes: Keyframes) -> bytes:
        check_frames(round(keyframes.seconds * keyframes.fps), self._path)
        keys = [key.moved(self._shown.checkpoint.origin) for key in keyframes.cameras]
        return camera_path_text(keys, keyframes.seconds, keyframes.fps, keyframes.other_fields).encode()

    def _store(self, keyframes: Keyframes) -> str:
        """Write the file. If it has hand edits that writing would undo, such as to its frames, a copy is kept."""
        remark = ""
        if (
            self._content
            and not self._is_own
            and not is_same_json(self._content, self._text(self._keyframes))
        ):
            remark = f"The file as it was is kept as {self._keep(self._content).name}."
        self._write(self._text(keyframes))
        return remark

    def _keep(self, content: bytes) -> Path:
        return save_numbered(content, self._folder / "camera_path.json")

    def _on_add(self) -> None:
        if camera := camera_of(self._client):
            self._act(lambda: self._add(camera))

    def _add(self, camera: Camera) -> str:
        keys = self._keyframes.cameras
        # A path has one size, and each keyframe keeps its vertical field of view.
        width = keys[0].width if keys else 2 * max(1, round(_PATH_HEIGHT * camera.width / camera.height / 2))
        height = keys[0].height if keys else _PATH_HEIGHT
        focal = camera.fy * height / camera.height
        key = Camera(camera.pose, focal, focal, width / 2, height / 2, width, height)
        return self._store(self._keyframes._replace(cameras=[*keys, key]))

    def _remove_last(self) -> str:
        keys = self._keyframes.cameras
        return self._store(self._keyframes._replace(cameras=keys[:-1])) if keys else ""

    def _on_seconds(self, event: Any) -> None:
        if event.client is None:  # `_read` has set it
            return
        with self._lock:
            seconds = self._known_seconds = self._seconds.value
            if _MIN_S <= seconds <= _MAX_S:
                self._act(lambda: self._store(self._keyframes._replace(seconds=seconds)))
            else:
                limits = f"from {_MIN_S:g} to {_MAX_S:g} seconds"
                self._tell(f"A path takes {limits}, so this one still takes {self._keyframes.seconds:g}.")

    def _preview(self) -> None:
        """Fly along the path, or stop if that is already happening."""
        with self._lock:
            self.follow()
            keys, seconds, *_ = self._keyframes
            if self._flight:
                self.stop_preview()
                return
            if len(keys) < 2:
                self._tell(_TOO_FEW)
                return
            flight = self._flight = object()
            self._show_flight()
        for camera in interpolate(keys, max(2, round(min(seconds, _MAX_S) * _PREVIEW_FPS))):
            go_to(self._client, camera, self._shown, rolls=True)
            time.sleep(1 / _PREVIEW_FPS)
            if self._flight is not flight:
                break
        with self._lock:
            if self._flight in (flight, None):  # otherwise another has begun
                self.stop_preview()
                go_to(self._client, camera, self._shown)
                self._show_flight()

    def _show_flight(self) -> None:
        self._play.label = "Stop" if self._flight else "Preview"
        self.markers.switch(not self._flight)
        self._draw_curve()

    def _save(self) -> str:
        if len(self._keyframes.cameras) < 2:
            return _TOO_FEW
        # A crop among the other fields would override the one that the page shows.
        path = self._keep(self._text(self._keyframes._replace(other_fields=None)))
        return f"Saved {path}. Give it to `nerfkit render` as --path."

    def _saved_names(self) -> Sequence[str]:
        return _NO_FILE, *sorted(path.name for path in self._folder.glob("camera_path*.json"))

    def _on_choice(self) -> None:
        if (name := self._files.value) in self._saved_names()[1:]:
            self._files.value = _NO_FILE
            self._act(lambda: self._load(self._folder / name, name))

    def _load_upload(self, upload: Any) -> str:
        with tempfile.TemporaryDirectory(prefix="nerfkit-") as scratch:
            (path := Path(scratch, "upload.json")).write_bytes(upload.content)
            try:
                return self._load(path, upload.name)
            except InputError as error:
                raise InputError(str(error).replace(str(path), upload.name)) from None

    def _load(self, path: Path, name: str) -> str:
        """Replace the keyframes with a file's. Those that were there are saved as a path first."""
        keyframes, placed = self._opened(path)
        remarks = [f"Loaded {name}.", placed]
        if self._content and self._keyframes.cameras:
            remarks.append(f"The earlier keyframes are in {self._keep(self._content).name}.")
            self._write(self._text(keyframes))
        else:
            remarks.append(self._store(keyframes))
        return " ".join(filter(None, remarks))
