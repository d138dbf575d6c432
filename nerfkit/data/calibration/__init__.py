"""Testing the cameras against the training pictures, and correcting them on strong evidence."""

import itertools
from dataclasses import dataclass, field

import numpy as np

from nerfkit.config.settings import DataSettings
from nerfkit.data.calibration.colours import detect_axes
from nerfkit.data.calibration.matches import MOST_VIEWS, find_matches
from nerfkit.data.calibration.search import (
    ALL_AXES,
    Evidence,
    Reading,
    best_convention,
    best_zoom,
    misfit,
    wrong_frames,
)
from nerfkit.data.findings import INFO, WARNING, Finding, fault
from nerfkit.data.scene import Scene

_LEAST_PAIRS = 4
_ROUGH_MATCHES, _FINE_MATCHES = 600, 8000
_GOOD_PIXELS, _NOISY_PIXELS = 1.5, 3.0
# A correction must leave at most this share of the misfit.
_STRONG_FOR_AXES, _STRONG_FOR_ZOOM = 0.33, 0.6
_LEAST_ZOOM = 0.005
_MOST_WRONG = 0.2  # of the frames. More than that is noise in all the poses, and no fault of a few.
_UNCHANGED = "Your setting is kept. Leave it out to have this corrected."


@dataclass
class Verdict:
    reading: Reading  # to apply
    skipped: list[str]  # names of training frames
    estimated_zoom: float | None = None  # None if the pictures do not settle it
    misfit: float | None = None  # in pixels, of `reading`
    points: np.ndarray | None = None
    findings: list[Finding] = field(default_factory=list)


def stated_verdict(scene: Scene, data: DataSettings) -> Verdict:
    """What the files and the settings say. `fov_x` must already have been applied to `scene`."""
    axes = scene.axes if data.camera_axes == "auto" else data.camera_axes.upper()
    zoom = 1.0 if data.fov_x else data.focal_scale or 1.0
    return Verdict(
        Reading(axes, bool(data.invert_poses), zoom), data.skip_frames.split("/") if data.skip_frames else []
    )


def calibrate(scene: Scene, data: DataSettings) -> Verdict:
    """What `data` sets explicitly is tested too, and never changed."""
    frames, verdict = scene.splits["train"], stated_verdict(scene, data)
    matches = find_matches(frames)
    if len(np.unique(matches.views, axis=0)) < _LEAST_PAIRS:
        return _without_matches(scene, data, verdict)
    cameras = scene.cameras("train")
    everything, rough = Evidence(cameras, matches), Evidence(cameras, matches.thinned(_ROUGH_MATCHES))
    if misfit(rough, verdict.reading) > _GOOD_PIXELS:
        _test_convention(rough, data, verdict)

    def without_wrong_frames() -> tuple[list[str], Evidence]:
        indices = wrong_frames(everything, verdict.reading)
        others = matches.take(np.flatnonzero(~np.isin(matches.views, indices).any(axis=1)))
        return [frames[index].name for index in indices], Evidence(cameras, others.thinned(_FINE_MATCHES))

    _test_zoom(without_wrong_frames()[1], scene, data, verdict)
    wrong, fine = without_wrong_frames()
    verdict.misfit = misfit(fine, verdict.reading)
    if (wrong := [name for name in wrong if name not in verdict.skipped]) and verdict.misfit < _NOISY_PIXELS:
        _skip(wrong, min(len(frames), MOST_VIEWS), data, verdict)
    if verdict.misfit > _NOISY_PIXELS and all(found.advice != _UNCHANGED for found in verdict.findings):
        text = f"The cameras miss matching points by {verdict.misfit:.1f} pixels, which will blur the model."
        verdict.findings.append(fault("noisy_poses", WARNING, text))
    verdict.points = everything.points(verdict.reading, max(_GOOD_PIXELS, verdict.misfit))
    return verdict


def _without_matches(scene: Scene, data: DataSettings, verdict: Verdict) -> Verdict:
    text = "The pictures have too few matching points to test the focal length and the poses."
    verdict.findings.append(fault("unverified", INFO, text))
    if data.camera_axes == "auto" and scene.axes == "RUB" and not data.invert_poses:
        axes, reason = detect_axes(scene.splits["train"])
        if axes != scene.axes:
            verdict.reading = verdict.reading._replace(axes=axes)
            verdict.findings.append(
                fault("camera_axes", WARNING, f"Camera axes: {axes}, not RUB ({reason}).")
            )
    return verdict


def _test_convention(evidence: Evidence, data: DataSettings, verdict: Verdict) -> None:
    stated = best_convention(evidence, [verdict.reading[:2]])
    best = best_convention(
        evidence, itertools.product((stated.axes, *ALL_AXES), (stated.inverted, not stated.inverted))
    )
    before, after = misfit(evidence, stated), misfit(evidence, best)
    if after > _STRONG_FOR_AXES * before:
        return
    changes = []
    if best.axes != stated.axes:
        changes.append(
            ("camera_axes", f"Camera axes: {best.axes}, not {stated.axes}", data.camera_axes != "auto")
        )
    if best.inverted != stated.inverted:
        direction = "world to camera" if best.inverted else "camera to world"
        changes.append(("pose_direction", f"The poses are {direction}", data.invert_poses is not None))
    is_fixed = any(given for *_, given in changes)
    for cause, text, _ in changes:
        text += f": matching points are then {after:.1f} pixels off, and otherwise {before:.0f}."
        verdict.findings.append(_correction(cause, text, is_fixed))
    if not is_fixed:
        verdict.reading = best._replace(zoom=verdict.reading.zoom)


def _test_zoom(evidence: Evidence, scene: Scene, data: DataSettings, verdict: Verdict) -> None:
    stated, best = verdict.reading, best_zoom(evidence, verdict.reading)
    before, after = misfit(evidence, stated), misfit(evidence, best)
    # Cameras that hardly turn, or that all circle one point closely, fit almost any focal length.
    nearby = min(misfit(evidence, best._replace(zoom=best.zoom * factor)) for factor in (0.8, 1.25))
    if after > _GOOD_PIXELS or after > _STRONG_FOR_ZOOM * nearby:
        return
    verdict.estimated_zoom = best.zoom
    if after > _STRONG_FOR_ZOOM * before or abs(best.zoom / stated.zoom - 1) < _LEAST_ZOOM:
        return
    camera, is_fixed = scene.splits["train"][0].camera, bool(data.fov_x or data.focal_scale)
    found, given = (camera.zoomed(reading.zoom).fov_x for reading in (best, stated))
    text = (
        f"The field of view is {found:.2f} degrees, not {given:.2f}: "
        f"matching points are then {after:.1f} pixels off, and otherwise {before:.1f}."
    )
    verdict.findings.append(_correction("focal_length", text, is_fixed))
    verdict.reading = stated if is_fixed else best


def _correction(cause: str, text: str, is_fixed: bool) -> Finding:
    """`is_fixed` means that the user set the value, which therefore stays."""
    return (
        fault(cause, WARNING, text, _UNCHANGED) if is_fixed else fault(cause, WARNING, f"{text} Corrected.")
    )


def _skip(wrong: list[str], tested: int, data: DataSettings, verdict: Verdict) -> None:
    is_fixed = data.skip_frames is not None or len(wrong) > _MOST_WRONG * tested
    names = ", ".join(wrong[:8]) + f" and {len(wrong) - 8} more" * (len(wrong) > 8)
    text = f"The poses of these frames disagree with all the views that overlap them: {names}."
    if is_fixed:
        advice = (
            _UNCHANGED
            if data.skip_frames is not None
            else "They are too many to leave out. Try --refine_poses."
        )
        verdict.findings.append(fault("bad_frames", WARNING, text, advice))
    else:
        verdict.findings.append(fault("bad_frames", WARNING, text + " They are left out."))
        verdict.skipped = wrong
