"""What `nerfkit check` says about a scene."""

from dataclasses import asdict
from typing import Any

from nerfkit.data.extent import scene_depths
from nerfkit.data.findings import fault
from nerfkit.data.load import Examined
from nerfkit.data.scene import Frame
from nerfkit.errors import InputError
from nerfkit.host.progress import progress_bar
from nerfkit.host.threads import parallel_map
from nerfkit.watch.findings import CRITICAL, Finding

VERSION = 1


def check_report(examined: Examined) -> dict[str, Any]:
    """Return the document that `--json` prints. Every photo is decoded, so that a damaged one shows now."""
    scene, stated, calibration = examined
    frames = [frame for split in scene.splits.values() for frame in split if frame.source]
    decoding = progress_bar(parallel_map(_damage, frames), "Reading", len(frames))
    findings = [*filter(None, decoding), *scene.findings]
    estimated = calibration.estimated_zoom and stated.zoomed(calibration.estimated_zoom).fov_x
    used = stated.zoomed(calibration.correction.zoom).fov_x
    counts = {split: len(frames) for split, frames in scene.splits.items()}
    counts["train"] += len(calibration.skipped)
    near, far = scene_depths(scene) or (None, None)
    return {
        "version": VERSION,
        "format": scene.format,
        "frames": counts,
        "width": stated.width,
        "height": stated.height,
        "axes": scene.axes,
        "poses": "world_to_camera" if calibration.correction.inverted else "camera_to_world",
        "fov_x": {"stated": stated.fov_x, "estimated": estimated, "used": used},
        "lens": "fisheye" if stated.lens.fisheye else "distorted" if any(stated.lens) else "pinhole",
        "near": near,
        "far": far,
        "misfit_pixels": calibration.error_pixels,
        "skipped_frames": calibration.skipped,
        "findings": [asdict(found) for found in findings],
    }


def _damage(frame: Frame) -> Finding | None:
    try:
        frame.shrunk(8).pixels(white=False)
        frame.usable_pixels()
    except InputError as error:
        return fault("unreadable_image", CRITICAL, f"{error}.")
    return None
