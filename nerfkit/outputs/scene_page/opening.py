"""Choosing the page's field of view and its first view, by how well the capture covered them."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
import torch

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.rays import camera_rays
from nerfkit.outputs.scene_page.coverage import Coverage
from nerfkit.outputs.scene_page.views import Framing, PageView, rounded

# The tangent of half a field of view. Beyond it a pinhole's corners look stretched.
_MAX_TANGENT = math.tan(math.radians(48))
_MAX_CORE = math.tan(math.radians(36))
_MAX_ASPECT = 2.2  # of a phone
_DESK_ASPECT = 16 / 9  # a window of this shape is always filled
_CANDIDATES = 32  # among the tour's views
_PROBE = 40  # pixels along the side of an image of what was seen
_THUMBNAIL = 96
_ENOUGH, _PLENTY = 4, 12  # training views of a surface
_EDGE_SEEN = 0.5  # a view ends where its edge was seen less well than this, compared with its middle
# The subject is within this radius of an orbit's pivot, and above the ground. Both are shares of the orbit's distance.
_SUBJECT_RADIUS, _SUBJECT_BELOW = 0.5, 0.1
_FIRST_VIEW = 1.15  # the advantage of an orbit's first view, since people start to film from the front


def core_of(camera: Camera) -> float:
    """Return the tangent of half the field of view of the square in the middle of a camera's image."""
    return min(camera.width / camera.fx / 2, camera.height / camera.fy / 2, _MAX_CORE)


def choose_opening(views: Sequence[PageView], core: float, coverage: Coverage) -> tuple[Framing, PageView]:
    """Return how far beyond its `core` the page may show, and the best of these views to open on."""
    most = min(_MAX_ASPECT * core, _MAX_TANGENT)
    views = views[:: math.ceil(len(views) / _CANDIDATES)]
    probes = [view.camera(_PROBE / 2 / most, _PROBE, _PROBE) for view in views]
    counts = np.array([coverage.view_counts(probe) for probe in probes])
    seen = counts.clip(max=_ENOUGH)
    # These are of the probes' rows, and of their columns.
    tangents = most * np.abs(np.linspace(-1, 1, 2 * _PROBE + 1)[1::2])
    is_core = tangents <= core
    widest = _reach(seen[:, is_core].mean(axis=(0, 1)), tangents, core, most)
    widest = max(widest, min(_DESK_ASPECT * core, most))
    tallest = _reach(seen[:, :, is_core].mean(axis=(0, 2)), tangents, core, most)
    # A desk's window and a phone's make a cross.
    is_shown = np.outer(is_core, tangents <= widest) | np.outer(tangents <= tallest, is_core)
    if views[0].distance:
        distance = float(np.median([view.distance for view in views]))
        scores = np.sqrt(seen[:, is_shown].mean(axis=1))
        scores *= [_silhouette(view, core, distance, coverage) for view in views]
        scores[0] *= _FIRST_VIEW
    else:
        scores = counts[:, is_shown].clip(max=_PLENTY).mean(axis=1)
        scores *= [_interest(view, core, coverage) for view in views]
    return Framing(*rounded([core, widest, tallest])), views[scores.argmax()]


def _reach(seen: np.ndarray, tangents: np.ndarray, core: float, most: float) -> float:
    """Return the tangent out to which rows or columns were seen well enough, on average over both sides."""
    is_poor = (seen + seen[::-1]) / 2 < _EDGE_SEEN * seen[tangents <= core].mean()
    return float(tangents[is_poor & (tangents > core)].min(initial=most))


def _silhouette(view: PageView, core: float, distance: float, coverage: Coverage) -> float:
    """Score a view of a subject by the size of its outline in the scene's units, so that a side beats an end."""
    camera = view.camera(_THUMBNAIL / 2 / core, _THUMBNAIL, _THUMBNAIL)
    depths = torch.from_numpy(coverage.render(camera)[1]).view(-1, 1)
    points = camera_rays(camera, torch.arange(camera.pixels)).at(depths)[:, 0].numpy()
    offsets = (points - view.pivot) / distance
    is_subject = (np.linalg.norm(offsets, axis=1) < _SUBJECT_RADIUS) & (offsets[:, 1] < _SUBJECT_BELOW)
    areas = is_subject * (depths[:, 0].numpy() / distance / view.zoom) ** 2
    return math.sqrt(areas.mean() + 0.01)


def _interest(view: PageView, core: float, coverage: Coverage) -> float:
    """Score a view of a room by its detail, its light, and how far it sees. A bare wall or a dark corner scores low."""
    colours, depths = coverage.render(view.camera(_THUMBNAIL / 2 / core, _THUMBNAIL, _THUMBNAIL))
    detail = np.sqrt(np.abs(cv2.Laplacian(colours, cv2.CV_32F))).mean()
    brightness = colours.max(axis=2) / 255
    exposure = np.sqrt(4 * brightness * (1 - brightness)).mean()
    openness = np.median(depths.clip(max=1.5 * coverage.depth)) / coverage.depth
    return float(detail * exposure * np.sqrt(openness))
