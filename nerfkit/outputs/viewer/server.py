"""The viewer's server records what browsers request. The thread that owns the model does the rendering."""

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

from nerfkit.cameras.paths import PATHS, suitable
from nerfkit.cameras.rig import subject, up_direction
from nerfkit.errors import InputError
from nerfkit.outputs.viewer.panel import Panel, camera_of
from nerfkit.outputs.viewer.progressive import ProgressiveView, ViewRequest
from nerfkit.rendering.images import CameraRange, Renderer
from nerfkit.runs.checkpoint import Checkpoint
from nerfkit.watch.findings import Finding

log = logging.getLogger(__name__)

_STATUS_EVERY_S, _REFRESH_AFTER_S, _LONGEST_TURN_S = 1.0, 2.0, 0.5
_STILL_SHARE = 0.25  # of a training run's time, for a view whose camera is at rest
_PORTS = 100


class Viewer:
    def __init__(
        self, renderer: Renderer, checkpoint: Checkpoint, folder: Path, host: str, port: int
    ) -> None:
        """Start the server, and log its address. `folder` is for saved paths."""
        self._renderer, self._clients = renderer, dict[int, tuple[Any, ProgressiveView]]()
        self._changed, self._next_status, self._next_still = threading.Event(), 0.0, 0.0
        self._cameras = checkpoint.cameras
        self._server = server = _start(host, port)
        cameras = checkpoint.training_cameras
        first = PATHS[suitable(cameras)[0]](cameras, 1)[0]
        # Without the data, only the model knows how far away its subject is.
        small = first.shrunk(first.width / 16)
        depth = renderer.picture(small, depth=True).depth if checkpoint.step else np.zeros(1)
        if found := subject(cameras):
            distance = np.median(found[1])
        else:
            distance = np.median(depth[depth > 0] if depth.any() else checkpoint.model.subject.distance)

        server.gui.configure_theme(show_logo=False, show_share_button=False)
        server.scene.set_up_direction(up_direction(cameras))
        start = server.initial_camera
        start.position, start.look_at = first.position, first.position + distance * first.forward
        start.fov = 2 * math.atan(first.height / 2 / first.fy)
        start.near, start.far = distance / 100, distance * 1000
        self.panel = Panel(server, cameras, 0.04 * distance, folder)
        self.panel.layer.on_update(self._request_all)
        server.on_client_connect(self._on_connect)
        server.on_client_disconnect(lambda client: self._clients.pop(client.client_id, None))
        log.info("Viewer: http://%s:%d", f"[{host}]" if ":" in host else host, server.get_port())

    def wants_to_render(self) -> bool:
        """Tell a training run, after each step, whether to call `render_pending`. With no browser it is free."""
        if not self._clients:
            return False
        now, views = time.monotonic(), [view for _, view in list(self._clients.values())]
        for view in views:
            if view.sharp_since and now > view.sharp_since + _REFRESH_AFTER_S:
                view.refresh()
        refines = now > self._next_still and any(view.can_refine for view in views)
        return refines or now > self._next_status or any(view.has_moved for view in views)

    def render_pending(self, status: str, findings: Sequence[Finding]) -> None:
        """Render what browsers wait for. While a camera moves, training gets only a step now and then."""
        start = time.monotonic()
        if start > self._next_status:
            self._next_status = start + _STATUS_EVERY_S
            self.panel.show(status, findings)
        while self._advance(moving=True) and time.monotonic() < start + _LONGEST_TURN_S:
            pass
        if (start := time.monotonic()) > self._next_still and self._advance(moving=False):
            self._next_still = start + (time.monotonic() - start) / _STILL_SHARE

    def serve(self) -> None:
        """Serve a model that does not change, until interrupted."""
        while True:
            self._changed.clear()
            if not (self._advance(moving=True) or self._advance(moving=False)):
                self._changed.wait(0.05 if self._clients else 0.5)

    def close(self) -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            self._server.stop()

    def _advance(self, moving: bool) -> bool:
        """Advance the views that are moving, or else those at rest, and return whether there were any."""
        clients = list(self._clients.values())
        due = [(client, view) for client, view in clients if (view.has_moved if moving else view.can_refine)]
        for client, view in due:
            if (image := view.advance()) is not None:
                client.scene.set_background_image(image, "jpeg", jpeg_quality=80 if moving else 95)
                client.flush()
        return bool(due)

    def _on_connect(self, client: Any) -> None:
        renderer = replace(self._renderer, camera_range=CameraRange.of(self._renderer.model, self._cameras))
        self._clients[client.client_id] = client, ProgressiveView(renderer)
        client.camera.on_update(lambda _: self._request(client))
        self._request(client)

    def _request_all(self, event: object) -> None:
        for client, _ in list(self._clients.values()):
            self._request(client)

    def _request(self, client: Any) -> None:
        if (camera := camera_of(client)) and (known := self._clients.get(client.client_id)):
            shows_depth, before = self.panel.layer.value == "depth", known[1].request
            is_still = before and np.allclose(before.camera.row(), camera.row())
            if not before or not is_still or before.shows_depth != shows_depth:
                known[1].request = ViewRequest(camera, shows_depth)
                self._changed.set()


def _start(host: str, port: int) -> Any:
    import viser

    class Private(viser.ViserServer):
        def request_share_url(self, verbose: bool = True) -> None:
            """Do nothing, because viser would open a public tunnel for any page that asked."""

    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # viser tries port after port for ever, whatever the fault is.
    for tried in range(port, min(port + _PORTS, 65_536)):
        try:
            socket.create_server((host, tried), family=family).close()
        except OSError as error:
            fault = error.strerror
            continue
        with contextlib.redirect_stdout(io.StringIO()):
            return Private(host, tried, "nerfkit", verbose=False)
    raise InputError(f"the viewer cannot listen on {host} at port {port} or the next ones ({fault})")
