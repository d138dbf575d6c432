"""One browser's controls. Their callbacks run on the server's threads."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nerfkit.cameras.camera import Camera
from nerfkit.data.scene import spaced_indices
from nerfkit.outputs.viewer.browser import ViewedRun, add_frustum, camera_of, go_to, paragraph
from nerfkit.outputs.viewer.crop_controls import CropControls
from nerfkit.outputs.viewer.path_controls import PathControls
from nerfkit.outputs.viewer.progressive import ViewRequest

MAX_CAMERAS = 300
_HIDE_WITHIN = 4  # frustum sizes from a clicked camera, where others would block its view


class ControlPanel:
    def __init__(self, client: Any, shown: ViewedRun, changed: Callable[[], None]) -> None:
        """Add the controls. `changed` is called whenever `request` may have changed."""
        self._client = client
        self._shown = shown
        self._frustums: list[Any] = []
        self._layer = client.gui.add_dropdown("Show", ("colour", "depth", "normals", "opacity"))
        self._has_cameras = client.gui.add_checkbox("Cameras", False, hint="Click one to look through it")
        self._note = client.gui.add_html("")
        self._crop = CropControls(client, shown, changed)
        self.path = PathControls(client, shown)
        self._has_cameras.on_update(lambda _: self._show_cameras())
        self._layer.on_update(lambda _: changed())
        client.camera.on_update(lambda _: changed())

    def request(self) -> ViewRequest | None:
        camera = camera_of(self._client)
        return ViewRequest(camera, self._layer.value, self._crop.applied) if camera else None

    def _show_cameras(self) -> None:
        if self._has_cameras.value and not self._frustums:
            cameras = self._shown.checkpoint.training_cameras
            if (photos := self._shown.photos()) is None:
                self._note.content = paragraph("The scene cannot be read, so the cameras have no photos.")
            self._frustums = [
                self._add_camera(index, cameras[index], photos[place] if photos else None)
                for place, index in enumerate(spaced_indices(len(cameras), MAX_CAMERAS))
            ]
        for frustum in self._frustums:
            frustum.visible = self._has_cameras.value

    def _add_camera(self, index: int, camera: Camera, photo: np.ndarray | None) -> Any:
        size = self._shown.marker_size
        # A wireframe would take a click only on its lines.
        look = {"color": (230, 120, 20), "variant": "filled", "image": photo, "format": "jpeg"}
        frustum = add_frustum(self._client, f"/cameras/{index}", camera, size, **look)

        def look_through(event: object) -> None:
            go_to(self._client, camera, self._shown)
            for other in self._frustums:
                other.visible = bool(np.linalg.norm(other.position - camera.position) > _HIDE_WITHIN * size)

        frustum.on_click(look_through)
        return frustum
