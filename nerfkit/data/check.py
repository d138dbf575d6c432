"""What `nerfkit check` says about a scene."""

from dataclasses import asdict
from typing import Any

from tqdm import tqdm

from nerfkit.data.extent import scene_depths
from nerfkit.data.findings import Finding, fault
from nerfkit.data.load import Examined
from nerfkit.data.scene import Frame
from nerfkit.errors import InputError
from nerfkit.host.threads import parallel_map
from nerfkit.watch.findings import CRITICAL

VERSION = 1


def check_report(examined: Examined) -> dict[str, Any]:
    """The document that `--json` prints. Every image is decoded, so that a damaged one shows now."""
    scene, stated, verdict = examined
    frames = [frame for split in scene.splits.values() for frame in split if frame.source]
    decoding = tqdm(parallel_map(_damage, frames), "Reading", len(frames), leave=False, delay=1, disable=None)
    findings = [*filter(None, decoding), *scene.findings]
    estimated = verdict.estimated_zoom and stated.zoomed(verdict.estimated_zoom).fov_x
    near, far = scene_depths(scene) or (None, None)
    return {
        "version": VERSION,
        "format": scene.format,
        "frames": {
            split: len(frames) + len(verdict.skipped) * (split == "train")
            for split, frames in scene.splits.items()
        },
        "width": stated.width,
        "height": stated.height,
        "axes": scene.axes,
        "poses": "world_to_camera" if verdict.reading.inverted else "camera_to_world",
        "fov_x": {
            "stated": stated.fov_x,
            "estimated": estimated,
            "used": stated.zoomed(verdict.reading.zoom).fov_x,
        },
        "lens": "fisheye" if stated.lens.fisheye else "distorted" if any(stated.lens) else "pinhole",
        "near": near,
        "far": far,
        "misfit_pixels": verdict.misfit,
        "skipped_frames": verdict.skipped,
        "findings": [asdict(found) for found in findings],
    }


def _damage(frame: Frame) -> Finding | None:
    try:
        frame.shrunk(8).pixels(white=False)
        frame.usable_pixels()
    except InputError as error:
        return fault("unreadable_image", CRITICAL, f"{error}.")
    return None
