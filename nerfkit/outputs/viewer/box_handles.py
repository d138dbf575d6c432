"""A box drawn in the scene, with handles that move its faces or the whole of it."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from nerfkit.cameras.box import Box
from nerfkit.cameras.poses import from_quaternion, to_quaternion

_FACES = list(itertools.product(range(3), (-1, 1)))  # an axis, and a side of it
_EDGES = np.array([(a, b) for a, b in itertools.combinations(range(8), 2) if (a ^ b).bit_count() == 1])
_HANDLE_PIXELS = 45
_NO_LIMITS = ((-1e30, 1e30),) * 3
_GREEN = 20, 160, 90


def with_face_at(box: Box, axis: int, side: int, point: np.ndarray, min_size: float) -> Box:
    """Return the box with one face moved as far as `point`, and the opposite one where it was."""
    size = box.size.copy()
    size[axis] = max(side * box.to_local(point)[axis] + size[axis] / 2, min_size)
    return Box(box.centre + side * box.rotation @ (size - box.size) / 2, size, box.rotation)


class BoxHandles:
    def __init__(self, client: Any, box: Box, min_size: float, dragged: Callable[[Box, bool], None]) -> None:
        """`dragged` is given the box at each event of a drag, and whether the handle has been let go."""
        self._client = client
        self._box = box
        self._min_size = min_size
        self._dragged = dragged
        self._handles: dict[tuple[int, int] | None, Any] = {}  # by face, and None for the whole box
        self._held: Any = None
        self._outline = client.scene.add_line_segments(
            "/crop", box.corners[_EDGES], _GREEN, thickness=2, thickness_units="screen", visible=False
        )

    def draw(self, box: Box, is_visible: bool) -> None:
        self._box = box
        if is_visible and not self._handles:
            self._handles = {face: self._add_handle(face) for face in (None, *_FACES)}
        self._outline.points = box.corners[_EDGES].astype(np.float32)
        self._outline.visible = is_visible
        for face, handle in self._handles.items():
            handle.visible = is_visible
            if handle is self._held:
                continue
            if face:  # its one arrow, along x, points out of the face
                axis, side = face
                outward, along = side * box.rotation[:, axis], box.rotation[:, axis - 1]
                handle.position = box.centre + outward * box.size[axis] / 2
                handle.wxyz = to_quaternion(np.column_stack([outward, along, np.cross(outward, along)]))
            else:
                handle.position = box.centre
                handle.wxyz = to_quaternion(box.rotation)

    def _add_handle(self, face: tuple[int, int] | None) -> Any:
        handle = self._client.scene.add_transform_controls(
            f"/handle {face}",
            _HANDLE_PIXELS,
            line_width=5 if face else 2.5,
            fixed=True,
            active_axes=(True, not face, not face),
            disable_sliders=True,
            disable_rotations=bool(face),
            translation_limits=_NO_LIMITS,
            depth_test=False,
        )
        handle.on_update(functools.partial(self._drag, face))
        return handle

    async def _drag(self, face: tuple[int, int] | None, event: Any) -> None:
        """Follow a dragged handle. This is a coroutine so that viser delivers the events in order."""
        handle = event.target
        is_over = event.phase == "end"
        self._held = None if is_over else handle
        box = self._box
        if np.isfinite([*handle.position, *handle.wxyz]).all():
            if face:
                box = with_face_at(box, *face, handle.position, self._min_size)
            else:
                box = Box(handle.position.copy(), box.size, from_quaternion(handle.wxyz))
        self._dragged(box, is_over)
