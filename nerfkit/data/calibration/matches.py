"""SIFT matches between pairs of training views, found without trusting the cameras, and cached."""

import contextlib
import hashlib
import math
import zipfile
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch

from nerfkit.data.images import flatten
from nerfkit.data.scene import Frame, spaced_indices
from nerfkit.files import cache_dir, replacing
from nerfkit.host.progress import progress_bar
from nerfkit.host.threads import parallel_map

_VERSION = 1
MAX_VIEWS = 300
_MAX_TOTAL_PIXELS, _MAX_VIEW_PIXELS = 21e6, 0.4e6  # that SIFT searches
_FEATURES = 900  # in a view
_LOWE_RATIO = 0.8
_INLIER_PIXELS = 1.5
_MIN_INLIERS, _MAX_INLIERS = 16, 60  # of a pair
# Views this far apart still match, and say more about the cameras than next-door neighbours do.
_GOOD_ANGLE = math.radians(15)
_BY_ANGLE, _BY_APPEARANCE = 2, 2  # partners for each view


class Matches(NamedTuple):
    views: np.ndarray  # [M, 2] indices of frames. The matches of a pair are together.
    places: np.ndarray  # [M, 2, 2] x and y in each view, as fractions of its width and height

    def take(self, which: np.ndarray) -> "Matches":
        return Matches(self.views[which], self.places[which])

    def thinned(self, max_count: int) -> "Matches":
        return self.take(np.array(spaced_indices(len(self.views), max_count)))


class _Features(NamedTuple):
    places: np.ndarray  # [N, 2] as fractions of the photo's size
    pixels: np.ndarray  # [N, 2] in the image that was searched
    sizes: np.ndarray  # [N] keypoint diameters. Small keypoints are located most precisely.
    descriptors: torch.Tensor  # [N, 128] of length 1
    thumbnail: np.ndarray


def find_matches(frames: Sequence[Frame]) -> Matches:
    path = cache_dir() / "matches" / f"{_digest(frames)}.npz"
    unreadable = OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile
    with contextlib.suppress(*unreadable), np.load(path) as saved:
        return Matches(saved["views"], saved["places"])
    matches = _match(frames)
    with contextlib.suppress(OSError), replacing(path) as partial:  # a full cache only costs time
        np.savez(partial, views=matches.views, places=matches.places)
    return matches


def _digest(frames: Sequence[Frame]) -> str:
    digest = hashlib.sha256(f"{_VERSION} {cv2.__version__}".encode())
    for frame in frames:
        assert frame.source is not None
        status = frame.source.stat()
        facts = frame.source, status.st_size, status.st_mtime_ns, frame.camera.width, frame.usable is None
        digest.update(ascii(facts).encode() + frame.camera.pose.tobytes())
    return digest.hexdigest()[:32]


def _match(frames: Sequence[Frame]) -> Matches:
    chosen = spaced_indices(len(frames), MAX_VIEWS)
    max_pixels = min(_MAX_VIEW_PIXELS, _MAX_TOTAL_PIXELS / len(chosen))
    searching = parallel_map(lambda index: _features(frames[index], max_pixels), chosen)
    features = list(progress_bar(searching, "Checking the cameras", len(chosen)))
    pairs = _pairs(np.array([frames[index].camera.pose[:, :3] for index in chosen]), features)
    candidates = [(features[a], features[b], _mutual_matches(features[a], features[b])) for a, b in pairs]
    views, places = [np.zeros((0, 2), np.int64)], [np.zeros((0, 2, 2))]
    for (a, b), found in zip(pairs, parallel_map(lambda pair: _verified(*pair), candidates), strict=True):
        views.append(np.tile([chosen[a], chosen[b]], (len(found), 1)))
        places.append(found)
    return Matches(np.concatenate(views), np.concatenate(places))


def _features(frame: Frame, max_pixels: float) -> _Features:
    assert frame.read is not None
    rgba = frame.read(frame.camera.width, frame.camera.height)
    full_size = np.array(rgba.shape[1::-1])
    left, top, width, height = cv2.boundingRect(cv2.extractChannel(rgba, 3))
    if not width:
        left, top, width, height = 0, 0, *full_size
    crop = np.s_[top : top + height, left : left + width]
    scale = min(1.0, math.sqrt(max_pixels / (width * height)))
    size = max(1, round(width * scale)), max(1, round(height * scale))
    colour = flatten(np.ascontiguousarray(rgba[crop]), size, white=True)
    mask = cv2.resize(frame.usable_pixels()[crop].astype(np.uint8), size) if frame.usable else None
    # Without the precise upscale, every keypoint is a quarter of a pixel off.
    sift = cv2.SIFT.create(_FEATURES, contrastThreshold=0.02, enable_precise_upscale=True)
    keypoints, descriptors = sift.detectAndCompute(cv2.cvtColor(colour, cv2.COLOR_RGBA2GRAY), mask)
    sizes = np.array([point.size for point in keypoints])
    pixels = np.array([point.pt for point in keypoints]).reshape(-1, 2) + 0.5
    root_sift = torch.zeros(0, 128) if descriptors is None else torch.from_numpy(descriptors).sqrt()
    thumbnail = cv2.resize(colour, (12, 12), interpolation=cv2.INTER_AREA).ravel().astype(np.float32)
    places = (pixels * (width, height) / size + (left, top)) / full_size
    return _Features(places, pixels, sizes, torch.nn.functional.normalize(root_sift, dim=1), thumbnail)


def _pairs(rotations: np.ndarray, features: Sequence[_Features]) -> list[tuple[int, int]]:
    """Pair views by relative rotation, which no convention changes, and by appearance, in case a pose is wrong."""
    flat = rotations.reshape(-1, 9)
    angles = np.arccos(np.clip((flat @ flat.T - 1) / 2, -1, 1))
    thumbnails = torch.from_numpy(np.array([each.thumbnail for each in features]))
    differences = torch.cdist(thumbnails, thumbnails).numpy()
    pairs = set()
    for distances, count in ((np.abs(angles - _GOOD_ANGLE), _BY_ANGLE), (differences, _BY_APPEARANCE)):
        np.fill_diagonal(distances, np.inf)
        for view, row in enumerate(distances.argsort(axis=1, kind="stable")[:, :count].tolist()):
            pairs |= {(min(view, other), max(view, other)) for other in row if other != view}
    return sorted(pairs)


def _mutual_matches(first: _Features, second: _Features) -> np.ndarray:
    """Return the [N, 2] indices of features that are mutual nearest neighbours and pass Lowe's ratio test."""
    if min(len(first.places), len(second.places)) < _MIN_INLIERS:
        return np.zeros((0, 2), np.int64)
    similarity = first.descriptors @ second.descriptors.T
    best, partners = similarity.topk(2, dim=1)
    is_mutual = best[:, 0] >= similarity.amax(dim=0)[partners[:, 0]]
    good = is_mutual & (1 - best[:, 0] < _LOWE_RATIO**2 * (1 - best[:, 1]))
    return np.column_stack([good.nonzero()[:, 0].numpy(), partners[good, 0].numpy()])


def _verified(first: _Features, second: _Features, candidates: np.ndarray) -> np.ndarray:
    """Return the [N, 2, 2] places of the candidates that are inliers of a fundamental matrix."""
    # SIFT gives one spot several keypoints, which must not count as several inliers.
    candidates = candidates[np.unique(first.pixels[candidates[:, 0]], axis=0, return_index=True)[1]]
    inliers = None
    if len(candidates) >= _MIN_INLIERS:
        with contextlib.suppress(cv2.error):  # such as for points that all lie on a line
            ends = first.pixels[candidates[:, 0]], second.pixels[candidates[:, 1]]
            inliers = cv2.findFundamentalMat(*ends, cv2.USAC_FAST, _INLIER_PIXELS, 0.99, 500)[1]
    if inliers is None or inliers.sum() < max(_MIN_INLIERS, len(candidates) / 2):
        return np.zeros((0, 2, 2))
    kept = candidates[inliers.ravel() > 0]
    kept = kept[first.sizes[kept[:, 0]].argsort(kind="stable")[:_MAX_INLIERS]]
    return np.stack([first.places[kept[:, 0]], second.places[kept[:, 1]]], axis=1)
