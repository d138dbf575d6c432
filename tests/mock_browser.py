"""A stand-in for a browser tab that viser serves, which runs the viewer's own controls without threads."""

import asyncio
import contextlib
import html
import math
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from nerfkit.cameras.box import Box
from nerfkit.cameras.poses import from_axes, look_at, to_quaternion
from nerfkit.outputs.viewer.browser import ViewedRun
from nerfkit.outputs.viewer.panel import ControlPanel
from nerfkit.runs.crop import Crop

UP = np.array([0.0, 0, 1])
FIRST_BOX = Box(np.zeros(3), np.full(3, 2.0), np.eye(3))


class Element:
    """A control or a node of the scene. As in viser, setting its value calls back, with no client."""

    def __init__(self, value=None, **properties):
        vars(self).update({"visible": True, "disabled": False, "is_removed": False} | properties)
        self.callbacks, self._value = [], value
        self.on_click = self.on_update = self.on_upload = self.callbacks.append

    @property
    def value(self):
        return self._value

    @value.setter
    def value(self, value):
        if value != self._value:
            self._value = value
            self.fire(client=None)

    def fire(self, **event):
        for callback in self.callbacks:
            if result := callback(SimpleNamespace(target=self, **event)):
                asyncio.run(result)

    def remove(self):
        self.is_removed = True


class Tab:
    """A page. Its controls are found by their labels, which for Undo are "Crop/Undo" and "Camera path/Undo"."""

    def __init__(self, run, checkpoint, renderer=None):
        self.controls, self.nodes, self._notes, self._folder = {}, {}, [], ""
        self.refusals = []
        self.gui = self.scene = self
        self.atomic = contextlib.nullcontext
        self.camera = Element(fov=1.0, image_width=80, image_height=60)
        self.move_to([4, 0, 1])
        crop = Crop(FIRST_BOX, subject_only=True)
        shown = ViewedRun(Path(run), checkpoint, crop, UP, 4.0, lambda: None, lambda job: job(renderer))
        self.panel = ControlPanel(self, shown, lambda: None)

    # What a user does and sees

    def move_to(self, position):
        pose = from_axes(look_at(np.array(position, float), np.zeros(3), UP), "RDF")
        self.camera.position, self.camera.wxyz = pose[:, 3], to_quaternion(pose[:, :3])
        self.camera.fire(client=self)

    def press(self, label):
        assert not self.controls[label].disabled
        self.controls[label].fire(client=self)

    def set(self, label, value):
        self.controls[label]._value = value
        self.press(label)

    def add_keyframes(self, *angles):
        for angle in angles:
            self.move_to([4 * math.cos(angle), 4 * math.sin(angle), 1])
            self.press("Add keyframe")

    def upload(self, path):
        self.set("Load another file", SimpleNamespace(name=Path(path).name, content=Path(path).read_bytes()))

    def drag(self, face, offset, meanwhile=lambda: None):
        self.set("Edit the box", True)
        handle = self.nodes[f"/handle {face}"]
        handle.fire(phase="start")
        handle.position = handle.position + offset
        handle.fire(phase="update")
        meanwhile()
        handle.fire(phase="end")

    def markers(self, name):
        return [node for key, node in self.nodes.items() if key.startswith(name) and not node.is_removed]

    @property
    def text(self):
        return html.unescape(re.sub("<.*?>", " ", "".join(note.content for note in self._notes)))

    @property
    def crop(self):
        return self.panel.request().crop

    # What the viewer calls

    @contextlib.contextmanager
    def add_folder(self, label):
        self._folder = label
        yield

    def add_button(self, label, value=None, **properties):
        key = f"{self._folder}/Undo" if label == "Undo" else label
        self.controls[key] = Element(value, label=label, **properties)
        return self.controls[key]

    add_checkbox = add_number = add_upload_button = add_button

    def add_dropdown(self, label, options):
        return self.add_button(label, options[0], options=tuple(options))

    def add_html(self, content):
        self._notes.append(Element(content=content))
        return self._notes[-1]

    def add_notification(self, title, body, **_):
        self.refusals.append(body)

    def add_camera_frustum(self, name, *_, **properties):
        self.nodes[name] = Element(**properties)
        return self.nodes[name]

    add_line_segments = add_transform_controls = add_camera_frustum
