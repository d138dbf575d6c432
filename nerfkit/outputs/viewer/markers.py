"""Cameras drawn in the scene, which a click looks through."""

import math
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.poses import from_axes, to_quaternion
from nerfkit.outputs.viewer.browser import ViewedRun, browser_fov, camera_of, go_to

_SIZE = 0.04  # of a frustum, as a share of the cameras' distance from the subject
_MAX_SHARE = 0.25  # of the view's height, that a frustum may span


class _Marker(NamedTuple):
    camera: Camera
    frustum: Any


class CameraMarkers:
    """One browser's frustums. Those near its camera are hidden, or they would fill the view and take every click."""

    def __init__(self, client: Any, shown: ViewedRun, name: str, colour: tuple[int, int, int]) -> None:
        self._client = client
        self._shown = shown
        self._name = name
        self._colour = colour
        self._size = _SIZE * shown.distance
        self._markers: list[_Marker] = []
        self._is_on = True
        self._lock = threading.Lock()

    def draw(self, cameras: Sequence[Camera], photos: Sequence[np.ndarray] | None = None) -> None:
        """Replace the markers."""
        with self._lock:
            for marker in self._markers:
                marker.frustum.remove()
            self._markers = [
                self._add(f"{self._name}/{index}", camera, photos[index] if photos else None)
                for index, camera in enumerate(cameras)
            ]
        self.update()

    def switch(self, is_on: bool) -> None:
        self._is_on = is_on
        self.update()

    def update(self) -> int:
        """Show the markers that are far enough from the browser's camera. Returns how many are too near."""
        with self._lock:
            eye = camera_of(self._client)
            if eye is None:
                return 0
            hidden = 0
            for camera, frustum in self._markers:
                is_visible = self._is_on and not self._is_near(camera, eye)
                hidden += self._is_on and not is_visible
                frustum.visible = is_visible
            return hidden

    def _is_near(self, camera: Camera, eye: Camera) -> bool:
        slopes = camera.width / camera.fy / 2, camera.height / camera.fy / 2
        depth = self._size / math.cbrt(slopes[0] * slopes[1] / 3)  # as viser scales a frustum
        reach = depth * math.hypot(1, *slopes)
        view_slope = eye.height / eye.fy / 2
        least = max(depth * slopes[1] / (_MAX_SHARE * view_slope), 2 * reach)
        return math.dist(camera.position, eye.position) < least

    def _add(self, name: str, camera: Camera, photo: np.ndarray | None) -> _Marker:
        frustum = self._client.scene.add_camera_frustum(
            name,
            browser_fov(camera),
            camera.width / camera.height,
            scale=self._size,
            color=self._colour,
            variant="filled",  # a wireframe would take a click only on its lines
            image=photo,
            format="jpeg",
            thickness=1.5,
            thickness_units="screen",
            wxyz=to_quaternion(from_axes(camera.pose, "RDF")[:, :3]),
            position=camera.position,
            cast_shadow=False,
            receive_shadow=False,
            visible=False,
        )
        frustum.on_click(lambda _: go_to(self._client, camera, self._shown))
        return _Marker(camera, frustum)
