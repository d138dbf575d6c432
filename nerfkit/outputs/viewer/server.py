"""The viewer's server records what browsers request. The thread that owns the model does the rendering."""

import collections
import contextlib
import functools
import io
import logging
import math
import socket
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nerfkit.data.scene import Frame, subsample
from nerfkit.errors import InputError
from nerfkit.outputs.evaluate import scene_of
from nerfkit.outputs.renderer import Renderer
from nerfkit.outputs.viewer.browser import RED, ViewedRun, browser_fov, paragraph
from nerfkit.outputs.viewer.first_view import first_view
from nerfkit.outputs.viewer.panel import MAX_CAMERAS, ControlPanel
from nerfkit.outputs.viewer.progressive import ProgressiveView
from nerfkit.rays.camera_range import CameraRange
from nerfkit.runs.checkpoint import Checkpoint
from nerfkit.text import quoted
from nerfkit.watch.findings import INFO, Finding

log = logging.getLogger(__name__)

_STATUS_EVERY_S, _REFRESH_AFTER_S, _LONGEST_TURN_S, _FLUSH_S = 1.0, 2.0, 0.5, 0.3
RELOAD_S = 30  # for which a page that has gone may be on its way back
_FILES_EVERY_S = 0.5
_STILL_SHARE = 0.25  # of a training run's time, for a view whose camera is at rest
_PORTS = 100
_PHOTO_WIDTH = 160


class _Browser(NamedTuple):
    client: Any
    panel: ControlPanel
    view: ProgressiveView


class Viewer:
    def __init__(
        self,
        renderer: Renderer,
        checkpoint: Checkpoint,
        run: Path,
        address: tuple[str, int],
        frames: Sequence[Frame] | None = None,
    ) -> None:
        """Start the server, and log its address. `frames` are the training frames, in a run that is training."""
        self._renderer = renderer
        self._frames = frames
        self._browsers: dict[int, _Browser] = {}
        self._changed = threading.Event()
        self._next_status = self._next_still = self._next_files = 0.0
        self._left_at = -math.inf  # when a browser last went
        self._jobs = collections.deque[Callable[[Renderer], None]]()
        first, up, distance, crop = first_view(renderer, checkpoint, run, is_training=bool(frames))
        photos = functools.cache(self._photos)
        self._shown = ViewedRun(run, checkpoint, crop, up, distance, photos, self._defer)

        self._server = server = _start(*address)
        server.gui.configure_theme(show_logo=False, show_share_button=False)
        server.scene.set_up_direction(up)
        start = server.initial_camera
        start.position = first.position
        start.look_at = first.position + distance * first.forward
        start.fov = browser_fov(first)
        start.near, start.far = distance / 100, distance * 1000
        # viser has no setting for the tab's title, but its Markdown puts one in the page's head.
        name = "".join(f"&#{ord(letter)};" for letter in checkpoint.settings.run.expname)
        server.gui.add_markdown(f"<title>{name}</title>")
        self._status = server.gui.add_html("")
        server.on_client_connect(self._on_connect)
        server.on_client_disconnect(self._on_disconnect)
        host = address[0]
        log.info("Viewer: http://%s:%d", f"[{host}]" if ":" in host else host, server.get_port())

    @property
    def has_browsers(self) -> bool:
        return bool(self._browsers)

    @property
    def is_in_use(self) -> bool:
        """Whether a page is open, or went so lately that it may be reloading."""
        return self.has_browsers or time.monotonic() < self._left_at + RELOAD_S

    def show_status(self, status: str, findings: Sequence[Finding] = ()) -> None:
        lasting = [found for found in findings if found.until_s is None]
        lines = [paragraph(str(found), "inherit" if found.severity == INFO else RED) for found in lasting]
        if (content := paragraph(status) + "".join(lines)) != self._status.content:
            self._status.content = content

    def show_model(self, renderer: Renderer, checkpoint: Checkpoint) -> None:
        """Render every view again, because the model has changed or been replaced."""
        self._renderer = renderer
        self._shown.checkpoint = checkpoint
        for browser in list(self._browsers.values()):
            browser.view.renderer = self._free_renderer()
            browser.view.refresh()

    def wants_to_render(self) -> bool:
        """Return whether `render_pending` has work. Training asks after each step, so this is cheap."""
        if not self._browsers:
            return False
        now = time.monotonic()
        views = [browser.view for browser in list(self._browsers.values())]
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
            self.show_status(status, findings)
        while self._advance(moving=True) and time.monotonic() < start + _LONGEST_TURN_S:
            pass
        if (start := time.monotonic()) > self._next_still and self._advance(moving=False):
            self._next_still = start + (time.monotonic() - start) / _STILL_SHARE

    def serve(self, keep_going: Callable[[], bool]) -> None:
        """Serve until `keep_going` returns False. It is called between pieces of work."""
        while keep_going():
            self._changed.clear()
            if not (self._advance(moving=True) or self._advance(moving=False)):
                self._changed.wait(0.05 if self._browsers else 0.5)

    def close(self, reason: str = "The viewer has been stopped.") -> None:
        """Stop the server, and show the reason on the open pages."""
        for browser in list(self._browsers.values()):
            browser.panel.path.stop_preview()
        if self._browsers:
            command = f"nerfkit view {quoted(self._shown.run)}"
            self.show_status(f"{reason} The keyframes and the crop are kept: continue with `{command}`.")
            self._server.flush()
            time.sleep(_FLUSH_S)
        with contextlib.redirect_stdout(io.StringIO()):
            self._server.stop()

    def _advance(self, moving: bool) -> bool:
        """Advance the views that are moving, or else those at rest, and return whether there were any."""
        while self._jobs:
            self._jobs.popleft()(self._renderer)
        browsers = list(self._browsers.values())
        if time.monotonic() > self._next_files:
            self._next_files = time.monotonic() + _FILES_EVERY_S
            for browser in browsers:
                browser.panel.follow_files()
        due = [each for each in browsers if (each.view.has_moved if moving else each.view.can_refine)]
        for client, _, view in due:
            if (image := view.advance()) is not None:
                client.scene.set_background_image(image, "jpeg", jpeg_quality=80 if moving else 95)
                client.flush()
        return bool(due)

    def _free_renderer(self) -> Renderer:
        """Return the renderer for cameras that may be anywhere."""
        return replace(self._renderer, camera_range=CameraRange.of(self._shown.checkpoint.cameras))

    def _defer(self, job: Callable[[Renderer], None]) -> None:
        self._jobs.append(job)
        self._changed.set()

    def _photos(self) -> list[np.ndarray] | None:
        try:
            frames = subsample(self._frames or scene_of(self._shown.checkpoint).splits["train"], MAX_CAMERAS)
            small = (frame.shrunk(frame.camera.width / _PHOTO_WIDTH) for frame in frames)
            return [frame.pixels(white=True)[..., :3] for frame in small]
        except InputError as error:
            log.warning("The cameras have no photos: %s", str(error).partition("\n")[0])
            return None

    def _on_connect(self, client: Any) -> None:
        request = functools.partial(self._request, client.client_id)
        panel = ControlPanel(client, self._shown, request)
        self._browsers[client.client_id] = _Browser(client, panel, ProgressiveView(self._free_renderer()))
        request()
        if client.client_id not in self._server.get_clients():  # it went while its controls were being added
            self._on_disconnect(client)

    def _on_disconnect(self, client: Any) -> None:
        self._left_at = time.monotonic()
        if browser := self._browsers.pop(client.client_id, None):
            browser.panel.path.stop_preview()

    def _request(self, client_id: int) -> None:
        browser = self._browsers.get(client_id)
        if browser and (wanted := browser.panel.request()) and not wanted.is_like(browser.view.request):
            browser.view.request = wanted
            self._changed.set()


def _start(host: str, port: int) -> Any:
    import viser

    class Private(viser.ViserServer):
        def request_share_url(self, verbose: bool = True) -> None:
            """Do nothing, because viser would open a public tunnel for any page that asked."""

    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # viser would try ports for ever, whatever the error, so a free one is found first.
    for tried in range(port, min(port + _PORTS, 65_536)):
        try:
            socket.create_server((host, tried), family=family).close()
        except OSError as error:
            reason = error.strerror
            continue
        with contextlib.redirect_stdout(io.StringIO()):
            return Private(host, tried, "nerfkit", verbose=False)
    raise InputError(f"the viewer cannot listen on {host} at port {port} or the next ones ({reason})")
