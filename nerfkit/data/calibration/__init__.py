"""Testing the cameras against the training images, and correcting them on strong evidence."""

import itertools
from dataclasses import dataclass, field

import numpy as np

from nerfkit.config.settings import DataSettings
from nerfkit.data.calibration.colours import detect_axes
from nerfkit.data.calibration.matches import MOST_VIEWS, find_matches
from nerfkit.data.calibration.search import ALL_AXES, Correction, MatchedRays
from nerfkit.data.findings import fault
from nerfkit.data.scene import Scene
from nerfkit.watch.findings import INFO, WARNING, Finding

_LEAST_PAIRS = 4
_ROUGH_MATCHES, _FINE_MATCHES = 600, 8000
_GOOD_PIXELS, _NOISY_PIXELS = 1.5, 3.0
# A correction must leave at most this share of the error.
_STRONG_FOR_AXES, _STRONG_FOR_ZOOM = 0.33, 0.6
_LEAST_ZOOM = 0.005
_MOST_WRONG = 0.2  # of the frames. More than that is noise in all the poses, and no fault of a few.
_UNCHANGED = "Your setting is kept. Leave it out to have this corrected."


@dataclass
class Calibration:
    correction: Correction  # to apply to the files' cameras
    skipped: list[str]  # names of training frames
    estimated_zoom: float | None = None  # None if the images do not settle it
    error_pixels: float | None = None  # of the matches, after the correction
    points: np.ndarray | None = None
    findings: list[Finding] = field(default_factory=list)

    def report(self, cause: str, text: str, is_fixed: bool) -> None:
        """Record a wrong camera setting. `is_fixed` means that the user set it, so it is not corrected."""
        text, advice = (text, _UNCHANGED) if is_fixed else (f"{text} Corrected.", None)
        self.findings.append(fault(cause, WARNING, text, advice))


def stated_calibration(scene: Scene, data: DataSettings) -> Calibration:
    """Return what the files and the settings state. `fov_x` must already have been applied to `scene`."""
    axes = scene.axes if data.camera_axes == "auto" else data.camera_axes.upper()
    zoom = 1.0 if data.fov_x else data.focal_scale or 1.0
    skipped = data.skip_frames.split("/") if data.skip_frames else []
    return Calibration(Correction(axes, bool(data.invert_poses), zoom), skipped)


def calibrate(scene: Scene, data: DataSettings) -> Calibration:
    """Check the cameras against feature matches. What `data` sets explicitly is tested, but never changed."""
    frames, result = scene.splits["train"], stated_calibration(scene, data)
    matches = find_matches(frames)
    if len(np.unique(matches.views, axis=0)) < _LEAST_PAIRS:
        return _without_matches(scene, data, result)
    cameras = scene.cameras("train")
    everything, rough = MatchedRays(cameras, matches), MatchedRays(cameras, matches.thinned(_ROUGH_MATCHES))
    if rough.error(result.correction) > _GOOD_PIXELS:
        _test_convention(rough, data, result)

    def without_wrong_frames() -> tuple[list[str], MatchedRays]:
        indices = everything.wrong_frames(result.correction)
        others = matches.take(np.flatnonzero(~np.isin(matches.views, indices).any(axis=1)))
        return [frames[index].name for index in indices], MatchedRays(cameras, others.thinned(_FINE_MATCHES))

    _test_zoom(without_wrong_frames()[1], scene, data, result)
    wrong, fine = without_wrong_frames()
    result.error_pixels = error = fine.error(result.correction)
    if (wrong := [name for name in wrong if name not in result.skipped]) and error < _NOISY_PIXELS:
        _skip(wrong, min(len(frames), MOST_VIEWS), data, result)
    if error > _NOISY_PIXELS and all(found.advice != _UNCHANGED for found in result.findings):
        text = f"The cameras miss matching points by {error:.1f} pixels, which will blur the model."
        result.findings.append(fault("noisy_poses", WARNING, text))
    result.points = everything.points(result.correction, max(_GOOD_PIXELS, error))
    return result


def _without_matches(scene: Scene, data: DataSettings, result: Calibration) -> Calibration:
    text = "The images have too few matching points to test the focal length and the poses."
    result.findings.append(fault("unverified", INFO, text))
    if data.camera_axes == "auto" and scene.axes == "RUB" and not data.invert_poses:
        axes, reason = detect_axes(scene.splits["train"])
        if axes != scene.axes:
            result.correction = result.correction._replace(axes=axes)
            text = f"Camera axes: {axes}, not RUB ({reason})."
            result.findings.append(fault("camera_axes", WARNING, text))
    return result


def _test_convention(rays: MatchedRays, data: DataSettings, result: Calibration) -> None:
    axes, inverted, _ = result.correction
    stated = rays.best_convention([(axes, inverted)])
    best = rays.best_convention(itertools.product((axes, *ALL_AXES), (inverted, not inverted)))
    before, after = rays.error(stated), rays.error(best)
    if after > _STRONG_FOR_AXES * before:
        return
    new_axes, new_direction = best.axes != axes, best.inverted != inverted
    is_fixed = (new_axes and data.camera_axes != "auto") or (new_direction and data.invert_poses is not None)
    proof = f"matching points are then {after:.1f} pixels off, and otherwise {before:.0f}."
    if new_axes:
        result.report("camera_axes", f"Camera axes: {best.axes}, not {axes}: {proof}", is_fixed)
    if new_direction:
        direction = "world to camera" if best.inverted else "camera to world"
        result.report("pose_direction", f"The poses are {direction}: {proof}", is_fixed)
    if not is_fixed:
        result.correction = best._replace(zoom=result.correction.zoom)


def _test_zoom(rays: MatchedRays, scene: Scene, data: DataSettings, result: Calibration) -> None:
    stated, best = result.correction, rays.best_zoom(result.correction)
    before, after = rays.error(stated), rays.error(best)
    # Cameras that hardly turn, or that all circle one point closely, fit almost any focal length.
    nearby = min(rays.error(best._replace(zoom=best.zoom * factor)) for factor in (0.8, 1.25))
    if after > _GOOD_PIXELS or after > _STRONG_FOR_ZOOM * nearby:
        return
    result.estimated_zoom = best.zoom
    if after > _STRONG_FOR_ZOOM * before or abs(best.zoom / stated.zoom - 1) < _LEAST_ZOOM:
        return
    camera, is_fixed = scene.splits["train"][0].camera, bool(data.fov_x or data.focal_scale)
    found, given = camera.zoomed(best.zoom).fov_x, camera.zoomed(stated.zoom).fov_x
    text = (
        f"The field of view is {found:.2f} degrees, not {given:.2f}: "
        f"matching points are then {after:.1f} pixels off, and otherwise {before:.1f}."
    )
    result.report("focal_length", text, is_fixed)
    result.correction = stated if is_fixed else best


def _skip(wrong: list[str], tested: int, data: DataSettings, result: Calibration) -> None:
    names = ", ".join(wrong[:8]) + f" and {len(wrong) - 8} more" * (len(wrong) > 8)
    text = f"The poses of these frames disagree with all the views that overlap them: {names}."
    if data.skip_frames is not None:
        advice = _UNCHANGED
    elif len(wrong) > _MOST_WRONG * tested:
        advice = "They are too many to leave out. Try --refine_poses."
    else:
        text, advice, result.skipped = f"{text} They are left out.", None, wrong
    result.findings.append(fault("bad_frames", WARNING, text, advice))
