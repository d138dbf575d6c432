"""The viewer's crop box, whose handles move its faces or the whole of it. Each change is saved."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from nerfkit.cameras.box import Box
from nerfkit.cameras.poses import from_quaternion, to_quaternion
from nerfkit.errors import InputError, RunError
from nerfkit.outputs.cropping import required_subject
from nerfkit.outputs.renderer import Renderer
from nerfkit.outputs.viewer.browser import ViewedRun, paragraph
from nerfkit.runs.crop import Crop, crop_path, write_crop

_FACES = list(itertools.product(range(3), (-1, 1)))  # an axis, and a side of it
_EDGES = np.array([(a, b) for a, b in itertools.combinations(range(8), 2) if (a ^ b).bit_count() == 1])
_HANDLE_PIXELS = 45
_MIN_SIZE = 0.01  # as a share of the cameras' distance
_NO_LIMITS = ((-1e30, 1e30),) * 3
_GREEN = 20, 160, 90


def with_face_at(box: Box, axis: int, side: int, point: np.ndarray, min_size: float) -> Box:
    """Return the box with one face moved as far as `point`, and the opposite one where it was."""
    size = box.size.copy()
    size[axis] = max(side * box.to_local(point)[axis] + size[axis] / 2, min_size)
    return Box(box.centre + side * box.rotation @ (size - box.size) / 2, size, box.rotation)


class CropControls:
    def __init__(self, client: Any, shown: ViewedRun, changed: Callable[[], None]) -> None:
        self._client = client
        self._shown = shown
        self._changed = changed
        self._box = shown.crop.box
        self._handles: dict[tuple[int, int] | None, Any] = {}  # by face, and None for the whole box
        gui = client.gui
        with gui.add_folder("Crop"):
            has_crop = crop_path(shown.run).exists() or shown.checkpoint.crop is not None
            self._is_applied = gui.add_checkbox("Apply", has_crop)
            self._is_edited = gui.add_checkbox("Edit the box", False)
            hint = "Whether an exported mesh leaves out the ground and the walls that are within the box"
            self._subject_only = gui.add_checkbox("Subject only", shown.crop.subject_only, hint=hint)
            gui.add_button("Find the subject").on_click(lambda _: self._ask_for_subject())
            self._note = gui.add_html("")
        self._is_applied.on_update(lambda _: changed())
        self._is_edited.on_update(lambda _: self._draw())
        self._subject_only.on_update(lambda _: self._save())
        self._outline = client.scene.add_line_segments(
            "/crop", self._box.corners[_EDGES], _GREEN, thickness=2, thickness_units="screen", visible=False
        )

    @property
    def applied(self) -> Box | None:
        return self._box if self._is_applied.value else None

    def _draw(self, dragged: Any = None) -> None:
        box = self._box
        if self._is_edited.value and not self._handles:
            self._handles = {face: self._add_handle(face) for face in (None, *_FACES)}
        self._outline.points = box.corners[_EDGES].astype(np.float32)
        self._outline.visible = self._is_edited.value
        for face, handle in self._handles.items():
            handle.visible = self._is_edited.value
            if handle is dragged:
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
        if not np.isfinite([*handle.position, *handle.wxyz]).all():
            return
        if face:
            self._box = with_face_at(self._box, *face, handle.position, _MIN_SIZE * self._shown.distance)
        else:
            self._box = Box(handle.position.copy(), self._box.size, from_quaternion(handle.wxyz))
        self._draw(None if event.phase == "end" else handle)
        self._changed()
        if event.phase == "end":
            self._save()

    def _ask_for_subject(self) -> None:
        self._note.content = paragraph("Looking for the subject.")
        self._shown.defer(self._find_subject)

    def _find_subject(self, renderer: Renderer) -> None:
        try:
            self._box = required_subject(self._shown.checkpoint, renderer).crop.box
        except (InputError, RunError) as error:
            self._note.content = paragraph(f"The box is unchanged: {error}.")
            return
        self._is_applied.value = self._subject_only.value = True
        self._draw()
        self._changed()
        self._save()

    def _save(self) -> None:
        path = crop_path(self._shown.run)
        self._shown.crop = Crop(self._box, self._subject_only.value)
        try:
            write_crop(path, self._shown.crop, self._shown.checkpoint)
            self._note.content = paragraph(f"Saved {path}, which render and export apply.")
        except OSError as error:
            self._note.content = paragraph(f"{error}.")
