"""Noticing poses that structure from motion has folded, by taking one side of a scene for another that looks alike.

The matches of folded poses agree with them, so only the order of the capture gives them away.
"""

from collections.abc import Sequence

import cv2
import numpy as np

from nerfkit.data.findings import fault
from nerfkit.data.images import natural_key
from nerfkit.data.scene import Frame, subsample
from nerfkit.host.threads import parallel_map
from nerfkit.watch.findings import CRITICAL, Finding

_USUAL_TURN = 20.0  # degrees between consecutive cameras. Photos with a larger median are in no order.
_JUMP = 60.0  # degrees
_MIN_FRAMES = 10
_SAMPLED_PAIRS = 24
_UNRELATED_SHARE = 0.65  # of the difference between unrelated images, which look-alikes stay below


def find_folds(frames: Sequence[Frame]) -> Finding | None:
    """Return a finding if consecutive images look alike and yet their cameras face far apart."""
    if len(frames) < _MIN_FRAMES:
        return None
    frames = sorted(frames, key=lambda frame: natural_key(str(frame.source or frame.name)))
    axes = np.array([frame.camera.forward for frame in frames])
    turns = np.degrees(np.arccos((axes[:-1] * axes[1:]).sum(axis=1).clip(-1, 1)))
    jumps = np.flatnonzero(turns > _JUMP).tolist()
    if not jumps or np.median(turns) > _USUAL_TURN:
        return None

    steps = subsample(np.flatnonzero(turns <= _USUAL_TURN).tolist(), _SAMPLED_PAIRS)
    needed = sorted({index + offset for index in jumps + steps for offset in (0, 1)})
    thumbnails = dict(zip(needed, parallel_map(lambda index: _thumbnail(frames[index]), needed), strict=True))

    def difference(first: int, second: int) -> float:
        return float(np.abs(thumbnails[first] - thumbnails[second]).mean())

    neighbours = np.quantile([difference(index, index + 1) for index in steps], 0.9)
    unrelated = np.median([difference(a, b) for a in steps for b in steps if a < b])
    alike = min(neighbours, _UNRELATED_SHARE * unrelated)
    if not (folds := [index for index in jumps if difference(index, index + 1) < alike]):
        return None
    first, *others = folds
    more = {0: "", 1: ", as does another pair"}.get(len(others), f", as do {len(others)} more pairs")
    text = (
        f"The poses are folded: {frames[first].name} and {frames[first + 1].name} look alike and face "
        f"{turns[first]:.0f} degrees apart{more}, where neighbours usually differ by {np.median(turns):.0f}. "
        "Two sides of the scene were probably taken for one."
    )
    return fault("folded_poses", CRITICAL, text)


def _thumbnail(frame: Frame) -> np.ndarray:
    pixels = frame.shrunk(8).pixels(white=True)[..., :3]
    return cv2.resize(pixels, (16, 16), interpolation=cv2.INTER_AREA).astype(np.float32)
