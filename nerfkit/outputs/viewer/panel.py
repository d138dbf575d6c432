"""One browser's controls. Their callbacks run on the server's threads."""

import threading
from collections.abc import Callable
from typing import Any

from nerfkit.data.scene import subsample
from nerfkit.outputs.splat_files.opening import is_splat_file
from nerfkit.outputs.viewer.browser import ViewedRun, camera_of, paragraph
from nerfkit.outputs.viewer.crop_controls import CropControls
from nerfkit.outputs.viewer.markers import CameraMarkers
from nerfkit.outputs.viewer.path_controls import PathControls
from nerfkit.outputs.viewer.progressive import ViewRequest

MAX_CAMERAS = 300
_ORANGE = 230, 120, 20


class ControlPanel:
    def __init__(self, client: Any, shown: ViewedRun, changed: Callable[[], None]) -> None:
        """Add the controls. `changed` is called whenever `request` may have changed."""
        self._client = client
        self._shown = shown
        self._changed = changed
        self._cameras = CameraMarkers(client, shown, "/cameras", _ORANGE)
        self._has_photos: bool | None = None  # unknown until the cameras are first drawn
        self._drawing = threading.Lock()
        self._layer = client.gui.add_dropdown("Show", ("colour", "depth", "normals", "opacity"))
        # The cameras of a file of splats are made up.
        self._has_cameras = client.gui.add_checkbox(
            "Cameras", False, hint="Click one to look through it", visible=not is_splat_file(shown.run)
        )
        self._note = client.gui.add_html("")
        self._crop = CropControls(client, shown, changed)
        self.path = PathControls(client, shown)
        self._has_cameras.on_update(lambda _: self._switch_cameras())
        self._layer.on_update(lambda _: changed())
        client.camera.on_update(lambda _: self._on_move())

    def request(self) -> ViewRequest | None:
        camera = camera_of(self._client)
        return ViewRequest(camera, self._layer.value, self._crop.applied) if camera else None

    def follow_files(self) -> None:
        """Show the changes that other tabs, other viewers and the user have made to the crop and the keyframes."""
        self._crop.follow()
        self.path.follow()

    def _on_move(self) -> None:
        self._changed()
        self.path.markers.update()
        self._update_cameras()

    def _switch_cameras(self) -> None:
        with self._drawing:
            if self._has_cameras.value and self._has_photos is None:
                photos = self._shown.photos()
                self._has_photos = photos is not None
                self._cameras.draw(subsample(self._shown.checkpoint.training_cameras, MAX_CAMERAS), photos)
            self._cameras.switch(self._has_cameras.value)
        self._update_cameras()

    def _update_cameras(self) -> None:
        note = ""
        if self._has_photos is False:
            note += paragraph("The scene cannot be read, so the cameras have no photos.")
        if self._cameras.update():
            note += paragraph("The nearest are hidden. Move back to see them.")
        self._note.content = note
