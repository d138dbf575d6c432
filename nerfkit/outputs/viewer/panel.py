"""The viewer's controls, and what it draws over the image. Its callbacks run on the server's threads."""

import itertools
import math
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.poses import from_axes, from_quaternion
from nerfkit.outputs.camera_path import camera_path_text
from nerfkit.outputs.layers import write_bytes
from nerfkit.watch.findings import INFO, Finding

_FPS, _PATH_HEIGHT = 30, 720
_CORNERS = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
# The frustum's edges. Vertex 4 is the camera's position.
_EDGES = np.array([[4, 0], [4, 1], [4, 2], [4, 3], [0, 1], [1, 2], [2, 3], [3, 0]])


class Panel:
    def __init__(self, server: Any, cameras: Sequence[Camera], size: float, folder: Path) -> None:
        """Add the controls. `size` is the depth of the drawn frustums, and `folder` is for saved paths."""
        gui, self._scene, self._size, self._folder = server.gui, server.scene, size, folder
        self._keys: list[Camera] = []
        self._status = gui.add_html("")
        self.layer = gui.add_dropdown("Show", ("colour", "depth"))
        drawn, switch = self._draw("/cameras", cameras, (230, 120, 20)), gui.add_checkbox("Cameras", False)
        drawn.visible = False
        switch.on_update(lambda _: setattr(drawn, "visible", switch.value))
        with gui.add_folder("Camera path"):
            gui.add_button("Add keyframe").on_click(self._add)
            gui.add_button("Remove the last").on_click(lambda _: self._set_keys(self._keys[:-1]))
            self._seconds = gui.add_number("Seconds", 4.0, min=0.1, max=600.0, step=0.1)
            gui.add_button("Save path").on_click(lambda _: self._save())
            self._note = gui.add_html("")
        self._drawn_keys: Any = None

    def show(self, status: str, findings: Sequence[Finding]) -> None:
        lasting = [found for found in findings if found.until_s is None]
        lines = [_line(str(found), "inherit" if found.severity == INFO else "#c22f2f") for found in lasting]
        if (content := _line(status) + "".join(lines)) != self._status.content:
            self._status.content = content

    def _draw(self, name: str, cameras: Sequence[Camera], colour: tuple[int, int, int]) -> Any:
        segments = []
        for camera in cameras:
            corners = _CORNERS * (camera.width, camera.height)
            across = (corners - (camera.cx, camera.cy)) / (camera.fx, -camera.fy)
            local = np.vstack([np.column_stack([across, -np.ones(4)]), np.zeros(3)]) * self._size
            segments.append((local @ camera.pose[:, :3].T + camera.position)[_EDGES])
        lines = np.concatenate(segments)
        return self._scene.add_line_segments(name, lines, colour, thickness=1.5, thickness_units="screen")

    def _add(self, event: Any) -> None:
        if camera := camera_of(event.client):
            width = 2 * max(1, round(_PATH_HEIGHT * camera.width / camera.height / 2))
            self._set_keys([*self._keys, camera.resized(width, _PATH_HEIGHT)])

    def _set_keys(self, keys: list[Camera]) -> None:
        if self._drawn_keys:
            self._drawn_keys.remove()
        self._keys, self._drawn_keys = keys, keys and self._draw("/keyframes", keys, (30, 110, 220))
        self._note.content = _line(f"{len(keys)} keyframe{'s' * (len(keys) != 1)}")

    def _save(self) -> None:
        if len(self._keys) < 2:
            self._note.content = _line("A path needs at least two keyframes.")
            return
        paths = (self._folder / f"camera_path{f'_{n}' * (n > 1)}.json" for n in itertools.count(1))
        path = next(path for path in paths if not path.exists())
        try:
            seconds = min(max(self._seconds.value, 0.1), 600)
            write_bytes(path, camera_path_text(self._keys, seconds, _FPS).encode())
            self._note.content = _line(f"Saved {path}. Give it to `nerfkit render` as --path.")
        except OSError as error:
            self._note.content = _line(f"{path} cannot be written ({error.strerror}).")


def camera_of(client: Any) -> Camera | None:
    """Return the camera of a browser, or None if its window has no size or its numbers are not usable."""
    seen = client.camera
    width, height = int(seen.image_width), int(seen.image_height)
    is_finite = np.isfinite([*seen.wxyz, *seen.position]).all()
    if min(width, height) < 1 or not 0 < seen.fov < math.pi or not is_finite:
        return None
    pose = from_axes(np.column_stack([from_quaternion(seen.wxyz), seen.position]), "RDF")
    focal = height / 2 / math.tan(seen.fov / 2)
    return Camera(pose, focal, focal, width / 2, height / 2, width, height)


def _line(text: str, colour: str = "inherit") -> str:
    return f'<p style="margin:0 .75em .5em;font-size:.85em;overflow-wrap:anywhere;color:{colour}">{escape(text)}</p>'
