"""Aligning a held-out camera with a model whose training poses were refined.

The held-out poses have the same errors as the training poses had. The model is frozen, and each camera's six
degrees of freedom are optimised, as in BARF's test-time optimisation.
"""

from dataclasses import replace

import cv2
import numpy as np

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.rays import camera_rays
from nerfkit.outputs.renderer import RenderedImage, Renderer
from nerfkit.outputs.scores import psnr

_ROUNDS = 4
_MIN_GAIN_DB = 0.02
_MIN_SIDE = 16
_MIN_POINTS, _MAX_POINTS = 12, 4000
_TO_OPENCV = np.array([1.0, -1, -1])  # from right, up, back


def aligned_image(
    renderer: Renderer, camera: Camera, photo: np.ndarray, mask: np.ndarray | None = None
) -> np.ndarray:
    """Render the view near `camera` that best matches a [height, width, 3] uint8 photo, within its mask."""
    best = renderer.render(camera, depth=True)
    for _ in range(_ROUNDS if min(photo.shape[:2]) >= _MIN_SIDE else 0):
        if (moved := _refit(camera, best, photo, mask)) is None:
            break
        image = renderer.render(moved, depth=True)
        gain = psnr(image.rgb, photo, mask) - psnr(best.rgb, photo, mask)
        if gain > 0:
            camera, best = moved, image
        if gain < _MIN_GAIN_DB:
            break
    return best.rgb


def _refit(camera: Camera, image: RenderedImage, photo: np.ndarray, mask: np.ndarray | None) -> Camera | None:
    """Match the image's surface points to the photo by optical flow, and solve PnP for the pose."""
    source, target = (cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY) for rgb in (image.rgb, photo))
    if mask is not None:
        target = np.where(mask, target, source)
    tracker = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    tracker.setFinestScale(0)
    flow = tracker.calc(source, target, None)  # type: ignore[call-overload]

    # Camera-space directions replace pixel coordinates, so that any lens works.
    directions = camera_rays(camera).directions.numpy() @ camera.pose[:, :3] * _TO_OPENCV
    directions = directions.reshape(photo.shape)
    y, x = np.indices(source.shape, np.float32)
    seen = cv2.remap(directions.astype(np.float32), x + flow[..., 0], y + flow[..., 1], cv2.INTER_LINEAR)
    texture = cv2.cornerMinEigenVal(source, 5) * ((image.depth > 0) & (seen[..., 2] > 0.1))
    if mask is not None:
        texture *= mask
    chosen = np.argsort(texture.ravel())[::-1][: min(np.count_nonzero(texture > 0) // 2, _MAX_POINTS)]
    if len(chosen) < _MIN_POINTS:
        return None
    points = (directions * image.depth[..., None]).reshape(-1, 3)[chosen]
    targets = (seen[..., :2].reshape(-1, 2)[chosen] / seen[..., 2].reshape(-1, 1)[chosen]).astype(float)

    rvec: np.ndarray = np.zeros((3, 1))
    tvec: np.ndarray = np.zeros((3, 1))
    good = np.ones(len(points), bool)
    lens = np.eye(3), np.zeros(4)
    for _ in range(3):  # each time without the points that fit worst
        rvec, tvec = cv2.solvePnPRefineLM(points[good], targets[good], *lens, rvec, tvec)
        errors = np.linalg.norm(cv2.projectPoints(points, rvec, tvec, *lens)[0][:, 0] - targets, axis=1)
        good = errors <= 2 * np.median(errors)
    axes = camera.pose[:, :3] * _TO_OPENCV @ cv2.Rodrigues(rvec)[0].T
    return replace(camera, pose=np.column_stack([axes * _TO_OPENCV, camera.position - axes @ tvec[:, 0]]))
