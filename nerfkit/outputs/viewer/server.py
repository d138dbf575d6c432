"""The viewer's server. It only notes what browsers want. Whoever owns the model does the rendering, in turns."""

import contextlib
import io
import logging
import math
import socket
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.paths import PATHS, suitable
from nerfkit.cameras.poses import from_axes, from_quaternion
from nerfkit.cameras.rig import subject, up_direction
from nerfkit.errors import InputError
from nerfkit.outputs.viewer.painter import Painter, ViewRequest
from nerfkit.outputs.viewer.panel import Panel
from nerfkit.rendering.images import CameraRange, Renderer
from nerfkit.runs.checkpoint import Checkpoint
from nerfkit.watch.findings import Finding

log = logging.getLogger(__name__)

_STATUS_EVERY_S, _REPAINT_AFTER_S, _LONGEST_TURN_S = 1.0, 2.0, 0.5
_STILL_SHARE = 0.25  # of a training run's time, for a picture whose camera is at rest
_PORTS = 100


class Viewer:
    def __init__(
        self, renderer: Renderer, checkpoint: Checkpoint, folder: Path, host: str, port: int
    ) -> None:
        """`folder` is for saved paths."""
        self._renderer, self._clients = renderer, dict[int, tuple[Any, Painter]]()
        self._stirred, self._next_status, self._next_still = threading.Event(), 0.0, 0.0
        self._cameras = checkpoint.cameras
        self._server = server = _start(host, port)
        cameras = checkpoint.training_cameras
        first = PATHS[suitable(cameras)[0]](cameras, 1)[0]
        # Without the data, only the model knows how far away its subject is.
        glimpse = (
            renderer.picture(first.shrunk(first.width / 16), depth=True).depth
            if checkpoint.step
            else np.zeros(1)
        )
        found = subject(cameras)
        distance = np.median(
            found[1]
            if found
            else glimpse[glimpse > 0]
            if glimpse.any()
            else checkpoint.model.subject.distance
        )

        server.gui.configure_theme(show_logo=False, show_share_button=False)
        server.scene.set_up_direction(up_direction(cameras))
        start = server.initial_camera
        start.position, start.look_at = first.position, first.position + distance * first.forward
        start.fov = 2 * math.atan(first.height / 2 / first.fy)
        start.near = distance / 100
        start.far = distance * 1000
        self.panel = Panel(server, cameras, 0.04 * distance, folder, _camera_of)
        self.panel.layer.on_update(self._note_all)
        server.on_client_connect(self._greet)
        server.on_client_disconnect(lambda client: self._clients.pop(client.client_id, None))
        log.info("Viewer: http://%s:%d", f"[{host}]" if ":" in host else host, server.get_port())

    def wants_to_render(self) -> bool:
        """For a training run, after each step. With no browser it costs one test."""
        if not self._clients:
            return False
        now, painters = time.monotonic(), self._painters()
        for painter in painters:
            if painter.sharp_since and now > painter.sharp_since + _REPAINT_AFTER_S:
                painter.repaint()
        sharpens = now > self._next_still and any(painter.can_sharpen for painter in painters)
        return sharpens or now > self._next_status or any(painter.has_moved for painter in painters)

    def render_pending(self, status: str, findings: Sequence[Finding]) -> None:
        """A moving camera has the device for as long as it moves, but for a step now and then."""
        start = time.monotonic()
        if start > self._next_status:
            self._next_status = start + _STATUS_EVERY_S
            self.panel.show(status, findings)
        while self._paint(moving=True) and time.monotonic() < start + _LONGEST_TURN_S:
            pass
        if (start := time.monotonic()) > self._next_still and self._paint(moving=False):
            self._next_still = start + (time.monotonic() - start) / _STILL_SHARE

    def serve(self) -> None:
        """Until interrupted, for a model that does not change."""
        while True:
            self._stirred.clear()
            if not (self._paint(moving=True) or self._paint(moving=False)):
                self._stirred.wait(0.05 if self._clients else 0.5)

    def close(self) -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            self._server.stop()

    def _painters(self) -> list[Painter]:
        return [painter for _, painter in list(self._clients.values())]

    def _paint(self, moving: bool) -> bool:
        """Returns whether there was anything to do."""
        due = [
            pair
            for pair in list(self._clients.values())
            if (pair[1].has_moved if moving else pair[1].can_sharpen)
        ]
        for client, painter in due:
            if (image := painter.advance()) is not None:
                client.scene.set_background_image(image, "jpeg", jpeg_quality=80 if moving else 95)
                client.flush()
        return bool(due)

    def _greet(self, client: Any) -> None:
        self._clients[client.client_id] = (
            client,
            Painter(
                replace(self._renderer, camera_range=CameraRange.of(self._renderer.model, self._cameras))
            ),
        )
        client.camera.on_update(lambda _: self._note(client))
        self._note(client)

    def _note_all(self, event: object) -> None:
        for client, _ in list(self._clients.values()):
            self._note(client)

    def _note(self, client: Any) -> None:
        if (camera := _camera_of(client)) and (known := self._clients.get(client.client_id)):
            wish, before = ViewRequest(camera, self.panel.layer.value == "depth"), known[1].wish
            if (
                not before
                or before.shows_depth != wish.shows_depth
                or not np.allclose(before.camera.row(), camera.row())
            ):
                known[1].wish = wish
                self._stirred.set()


def _camera_of(client: Any) -> Camera | None:
    """None for a window of no size."""
    seen = client.camera
    width, height = int(seen.image_width), int(seen.image_height)
    if (
        min(width, height) < 1
        or not 0 < seen.fov < math.pi
        or not np.isfinite([*seen.wxyz, *seen.position]).all()
    ):
        return None
    pose = from_axes(np.column_stack([from_quaternion(seen.wxyz), seen.position]), "RDF")
    focal = height / 2 / math.tan(seen.fov / 2)
    return Camera(pose, focal, focal, width / 2, height / 2, width, height)


def _start(host: str, port: int) -> Any:
    import viser

    class Private(viser.ViserServer):
        def request_share_url(self, verbose: bool = True) -> None:
            """viser would open a public tunnel for any page that asked."""

    # viser tries port after port for ever, whatever the fault is.
    for tried in range(port, min(port + _PORTS, 65_536)):
        try:
            socket.create_server(
                (host, tried), family=socket.AF_INET6 if ":" in host else socket.AF_INET
            ).close()
        except OSError as error:
            fault = error.strerror
            continue
        with contextlib.redirect_stdout(io.StringIO()):
            return Private(host, tried, "nerfkit", verbose=False)
    raise InputError(f"the viewer cannot listen on {host} at port {port} or the next ones ({fault})")
