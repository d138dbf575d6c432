"""The viewer's controls for `crop.json`. The page applies the crop exactly when `render` would."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nerfkit.cameras.box import Box
from nerfkit.errors import InputError, RunError
from nerfkit.outputs.cropping import required_subject
from nerfkit.outputs.renderer import Renderer
from nerfkit.outputs.viewer.box_handles import BoxHandles
from nerfkit.outputs.viewer.browser import ViewedRun
from nerfkit.outputs.viewer.file_controls import FileControls, save_numbered
from nerfkit.runs.crop import Crop, StoredCrop, crop_document, crop_path, crop_text, read_stored_crop

# These two are shares of the cameras' distance from the subject.
_MIN_SIZE = 0.01
_MIN_DRAG = 1e-5


class _Drag(NamedTuple):
    box: Box  # as it has been dragged so far
    start: bytes | None  # the file's content when the handle was taken


class CropControls(FileControls):
    def __init__(self, client: Any, shown: ViewedRun, changed: Callable[[], None]) -> None:
        super().__init__(client, crop_path(shown.run))
        self._shown = shown
        self._changed = changed
        self._stored: StoredCrop | None = None
        self._crop = shown.first_crop  # the stored one, or else the last that this page had
        self._drag: _Drag | None = None
        self._handles = BoxHandles(client, self._crop.box, _MIN_SIZE * shown.distance, self._on_drag)
        gui = client.gui
        with gui.add_folder("Crop"):
            self._is_applied = gui.add_checkbox("Apply", False, hint="Here, and in render and export")
            self._is_edited = gui.add_checkbox("Edit the box", False)
            hint = "Whether an exported mesh leaves out the ground and the walls that are within the box"
            self._subject_only = gui.add_checkbox("Subject only", False, hint=hint)
            gui.add_button("Find the subject").on_click(lambda _: self._ask_for_subject())
            self._remove_button = gui.add_button("Remove the crop")
            self._finish_adding()
        self._is_applied.on_update(lambda event: self._on_checkbox(event, "apply"))
        self._subject_only.on_update(lambda event: self._on_checkbox(event, "subject_only"))
        self._is_edited.on_update(lambda _: self._draw())
        self._remove_button.on_click(lambda _: self._act(self._remove, removes=True))

    @property
    def applied(self) -> Box | None:
        """The box that the view is cropped to. Dragging it gives a run that has none a crop."""
        stored, drag = self._stored, self._drag
        if drag and (not stored or stored.is_applied):
            return drag.box
        return stored.crop.box if stored and stored.is_applied else None

    def _read(self) -> None:
        self._stored = read_stored_crop(self._path, self._shown.checkpoint)
        if self._stored:
            self._crop = self._stored.crop

    def _show(self) -> str:
        is_applied = bool(self._stored and self._stored.is_applied)
        self._is_applied.value = is_applied
        self._subject_only.value = self._crop.subject_only
        self._subject_only.disabled = not is_applied
        self._remove_button.disabled = not self._stored
        self._draw()
        if not self._stored:
            return f"There is no crop. Apply, or a drag of the box, saves one as {self._path.name}."
        source = "the checkpoint" if self._content is None else self._path.name
        if is_applied:
            return f"The crop is in {source}, and render and export apply it."
        return f"The crop is off, here and in render and export. Its box is kept in {source}."

    def _draw(self) -> None:
        with self._lock:
            self._handles.draw(self._drag.box if self._drag else self._crop.box, self._is_edited.value)
        self._changed()

    def _change(self, fields: dict[str, Any]) -> None:
        """Store these fields, and leave the others as they were written."""
        stored = self._stored.document if self._stored else self._document(self._crop)
        document = stored | fields
        if document.get("apply"):  # which is the default
            del document["apply"]
        self._write(crop_text(document).encode())

    def _document(self, crop: Crop) -> dict[str, Any]:
        return crop_document(crop, self._shown.checkpoint)

    def _on_checkbox(self, event: Any, field: str) -> None:
        if event.client is None:  # `_show` has set it
            return
        with self._lock:
            value = event.target.value

            def store() -> None:
                if self._stored or (field == "apply" and value):
                    self._change({field: value})

            self._act(store)

    def _on_drag(self, box: Box, is_over: bool) -> None:
        with self._lock:
            drag = _Drag(box, self._drag.start if self._drag else self._content)
            self._drag = None if is_over else drag
            if is_over:
                self._act(lambda: self._store_drag(drag))
            else:
                self._draw()

    def _store_drag(self, drag: _Drag) -> None:
        if drag.start != self._content:
            raise self._changed_elsewhere()
        if np.abs(drag.box.corners - self._crop.box.corners).max() > _MIN_DRAG * self._shown.distance:
            self._change(self._document(self._crop._replace(box=drag.box)))

    def _ask_for_subject(self) -> None:
        with self._lock:
            self._tell("Looking for the subject.")
        self._shown.defer(self._find_subject)

    def _find_subject(self, renderer: Renderer) -> None:
        try:
            found = required_subject(self._shown.checkpoint, renderer).crop
        except (InputError, RunError) as error:
            with self._lock:
                self._refuse(error)
            return
        self._act(lambda: self._start_afresh(crop_text(self._document(found)).encode()))

    def _remove(self) -> str:
        if (own := self._shown.checkpoint.crop) is None:
            return self._start_afresh(None)
        # Without a file, the checkpoint's own crop would apply.
        return self._start_afresh(crop_text({**own, "apply": False}).encode())

    def _start_afresh(self, content: bytes | None) -> str:
        """Replace the whole file, and keep a copy of it, since a box may have taken long to place."""
        if self._content in (None, content):
            self._write(content)
            return ""
        copy = save_numbered(self._content, self._path.with_stem(f"{self._path.stem}_earlier"))
        self._write(content)
        return f"The earlier one is kept as {copy.name}."
