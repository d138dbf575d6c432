"""A drawing of a scene's cameras and points, from above and from two sides."""

import cv2
import numpy as np
import torch

from nerfkit.cameras.poses import unit
from nerfkit.cameras.rays import camera_rays
from nerfkit.cameras.rig import up_direction
from nerfkit.data.scene import SPLITS, Scene, spaced_indices, subsample

_SIDE = 640
_MAX_CAMERAS = 500
_COLOURS = {"train": (31, 119, 180), "val": (44, 160, 44), "test": (255, 127, 14)}
_SHIFT = 4  # fractional bits in OpenCV's coordinates
# A frustum as one line through its apex (0), its corners (1 to 4) and a mark above its top edge (5).
_OUTLINE = [0, 1, 2, 0, 3, 4, 0, 1, 4, 3, 2, 5, 1]


def draw_cameras(scene: Scene) -> np.ndarray:
    """Return a drawing of the scene's cameras and points, as [height, width, 3] uint8."""
    cameras = scene.cameras("train")
    up = up_direction(cameras)
    right = unit(np.cross(np.eye(3)[np.abs(up).argmin()], up))
    views = {
        "from above": (right, np.cross(up, right)),
        "from the front": (right, up),
        "from the side": (np.cross(up, right), up),
    }
    points = np.zeros((0, 3)) if scene.points is None else scene.points
    points = points[spaced_indices(len(points), 20_000)]
    bulk = np.quantile(points, [0.05, 0.95], axis=0) if len(points) else points
    extremes = np.vstack([bulk, *(camera.position for split in SPLITS for camera in scene.cameras(split))])
    centre = (extremes.min(axis=0) + extremes.max(axis=0)) / 2
    radius = 1.15 * float(np.linalg.norm(extremes - centre, axis=1).max()) or 1.0

    panels: list[np.ndarray] = []
    for title, (across, upward) in views.items():
        panel = np.full((_SIDE, _SIDE, 3), 255, np.uint8)
        basis = np.array([across, -upward]).T * _SIDE / 2 / radius
        dots = ((points - centre) @ basis + _SIDE / 2).clip(-1, _SIDE).astype(int)
        panel[tuple(dots[((dots >= 0) & (dots < _SIDE)).all(axis=1)].T[::-1])] = 110
        for row, (split, colour) in enumerate(_COLOURS.items()):
            members = scene.cameras(split)
            for camera in subsample(members, _MAX_CAMERAS):
                pixels = torch.tensor([0, camera.width - 1, camera.pixels - 1, camera.pixels - camera.width])
                corners = camera_rays(camera, pixels).directions.numpy() * radius / 14
                roof = 0.75 * corners[:2].sum(axis=0) - 0.25 * corners[2:].sum(axis=0)
                frustum = camera.position + np.vstack([np.zeros(3), corners, roof])
                shape = (frustum - centre) @ basis + _SIDE / 2
                line = (shape[_OUTLINE].clip(-_SIDE, 2 * _SIDE) * 2**_SHIFT).astype(np.int32)
                cv2.polylines(panel, [line], False, colour, 1, cv2.LINE_AA, _SHIFT)
            if members and not panels:
                _label(panel, f"{len(members)} {split}", 1 + row, colour)
        _label(panel, title, 0, (0, 0, 0))
        panels.append(panel)
    return np.hstack(panels)


def _label(panel: np.ndarray, text: str, row: int, colour: tuple[int, int, int]) -> None:
    cv2.putText(panel, text, (10, 22 * (row + 1)), cv2.FONT_HERSHEY_SIMPLEX, 0.55, colour, 1, cv2.LINE_AA)
