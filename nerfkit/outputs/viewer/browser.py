"""What the viewer's controls share: the scene that they show, and one browser's camera and messages."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.poses import from_axes, from_quaternion
from nerfkit.cameras.projection import focal_length
from nerfkit.outputs.renderer import Renderer
from nerfkit.runs.checkpoint import Checkpoint
from nerfkit.runs.crop import Crop

RED = "#c22f2f"


@dataclass
class ViewedRun:
    """The run that every browser shows."""

    run: Path  # its folder, or one checkpoint
    checkpoint: Checkpoint
    first_crop: Crop  # the box that a page offers while the run has none
    up: np.ndarray  # [3]
    distance: float  # the cameras' typical distance from the subject
    photos: Callable[[], Sequence[np.ndarray] | None]  # loads small training photos, if the data is there
    defer: Callable[[Callable[[Renderer], None]], None]  # queues a job for the thread that owns the model


def camera_of(client: Any) -> Camera | None:
    """Return the camera of a browser, or None if its window has no size or its numbers are not usable."""
    seen = client.camera
    width, height = int(seen.image_width), int(seen.image_height)
    is_finite = np.isfinite([*seen.wxyz, *seen.position]).all()
    if min(width, height) < 1 or not 0 < seen.fov < math.pi or not is_finite:
        return None
    pose = from_axes(np.column_stack([from_quaternion(seen.wxyz), seen.position]), "RDF")
    focal = focal_length(math.degrees(seen.fov), height)
    return Camera(pose, focal, focal, width / 2, height / 2, width, height)


def browser_fov(camera: Camera) -> float:
    """Return a camera's vertical field of view in radians, for a browser, which has only pinhole cameras."""
    return math.radians(camera.pinhole().fov_y)


def go_to(client: Any, camera: Camera, shown: ViewedRun, rolls: bool = False) -> None:
    """Move a browser to a camera. Unless it `rolls` it stays level, so that dragging turns it round the vertical."""
    with client.atomic():
        client.camera.position = camera.position
        client.camera.look_at = camera.position + shown.distance * camera.forward
        client.camera.up_direction = camera.pose[:, 1] if rolls else shown.up
        client.camera.fov = browser_fov(camera)


def paragraph(text: str, colour: str = "inherit") -> str:
    return f'<p style="margin:0 .75em .5em;font-size:.85em;overflow-wrap:anywhere;color:{colour}">{escape(text)}</p>'
