"""Aligning a held-out camera with a model whose training poses were refined.

The held-out poses came from the same source as the training poses, and are as wrong as those were. The model stays as
it is, and each camera gets six degrees of freedom, as in BARF's test-time optimisation.
"""

from dataclasses import replace

import cv2
import numpy as np

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.rays import camera_rays
from nerfkit.outputs.renderer import RenderedImage, Renderer
from nerfkit.outputs.scores import psnr

_ROUNDS, _LEAST_GAIN_DB = 4, 0.02
_LEAST_SIDE, _LEAST_POINTS, _MOST_POINTS = 16, 12, 4000
_TO_OPENCV = np.array([1.0, -1, -1])  # from right, up, back


def aligned_image(
    renderer: Renderer, camera: Camera, photo: np.ndarray, mask: np.ndarray | None = None
) -> np.ndarray:
    """Render the view near `camera` that best matches a [height, width, 3] uint8 photo, within its mask."""
    best = renderer.render(camera, depth=True)
    for _ in range(_ROUNDS if min(photo.shape[:2]) >= _LEAST_SIDE else 0):
        if (moved := _moved(camera, best, photo, mask)) is None:
            break
        picture = renderer.render(moved, depth=True)
        gain = psnr(picture.rgb, photo, mask) - psnr(best.rgb, photo, mask)
        if gain > 0:
            camera, best = moved, picture
        if gain < _LEAST_GAIN_DB:
            break
    return best.rgb


def _moved(
    camera: Camera, picture: RenderedImage, photo: np.ndarray, mask: np.ndarray | None
) -> Camera | None:
    """Follow the surface points of the picture into the photo by optical flow, and solve for the pose."""
    ours, theirs = (cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in (picture.rgb, photo))
    if mask is not None:
        theirs = np.where(mask, theirs, ours)
    tracker = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    tracker.setFinestScale(0)
    flow = tracker.calc(ours, theirs, None)  # type: ignore[call-overload]

    # Directions in the camera's own frame stand for its pixels, whatever its lens.
    directions = (camera_rays(camera).directions.numpy() @ camera.pose[:, :3] * _TO_OPENCV).reshape(
        photo.shape
    )
    rows, columns = np.indices(ours.shape, np.float32)
    seen = cv2.remap(
        directions.astype(np.float32), columns + flow[..., 0], rows + flow[..., 1], cv2.INTER_LINEAR
    )
    texture = cv2.cornerMinEigenVal(ours, 5) * ((picture.depth > 0) & (seen[..., 2] > 0.1))
    texture *= True if mask is None else mask
    chosen = np.argsort(texture.ravel())[::-1][: min(np.count_nonzero(texture > 0) // 2, _MOST_POINTS)]
    if len(chosen) < _LEAST_POINTS:
        return None
    points = (directions * picture.depth[..., None]).reshape(-1, 3)[chosen]
    targets = (seen[..., :2].reshape(-1, 2)[chosen] / seen[..., 2].reshape(-1, 1)[chosen]).astype(float)

    turn: np.ndarray = np.zeros((3, 1))
    shift: np.ndarray = np.zeros((3, 1))
    good, lens = np.ones(len(points), bool), (np.eye(3), np.zeros(4))
    for _ in range(3):  # each time without the points that fit worst
        turn, shift = cv2.solvePnPRefineLM(points[good], targets[good], *lens, turn, shift)
        misses = np.linalg.norm(cv2.projectPoints(points, turn, shift, *lens)[0][:, 0] - targets, axis=1)
        good = misses <= 2 * np.median(misses)
    axes = camera.pose[:, :3] * _TO_OPENCV @ cv2.Rodrigues(turn)[0].T
    return replace(camera, pose=np.column_stack([axes * _TO_OPENCV, camera.position - axes @ shift[:, 0]]))
