"""Choosing a video's sharpest frames, upright and in standard dynamic range."""

import contextlib
import logging
import re
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np

from nerfkit.errors import InputError
from nerfkit.host.extras import require
from nerfkit.host.progress import progress_bar

log = logging.getLogger(__name__)

_SHARPNESS_SIDE = 640
_SHRINK = (
    f"scale='min(iw,{_SHARPNESS_SIDE})':'min(ih,{_SHARPNESS_SIDE})':force_original_aspect_ratio=decrease"
)
_DISCARDED = 4  # ffmpeg's flag for a packet that trimming has hidden
_HDR_CURVES = {"arib-std-b67": "HLG", "smpte2084": "PQ"}
# Diffuse white is at 203 cd/m^2 (ITU-R BT.2408). Light is kept linear up to 70% of that, and the rest is compressed.
_TONE_MAP = (
    "zscale=t=linear:npl=203,format=gbrpf32le,zscale=p=bt709,tonemap=mobius:param=0.7:peak=5:desat=0,"
    "zscale=t=iec61966-2-1,format=gbrp"
)


def sharpest_frames(path: Path, count: int) -> Iterator[np.ndarray]:
    """Yield the sharpest frame of each of `count` equal runs of a video's frames, as [height, width, 3] uint8."""
    require("reading a video", "imageio_ffmpeg")
    import imageio_ffmpeg

    name = str(path.resolve())  # so that ffmpeg cannot take it for an option or an address
    try:
        scores = [sharpness(frame) for frame in _frames(name, _SHRINK, "Reading the video")]
        if not scores:
            raise OSError("it has no frames")
        runs = _equal_runs(np.arange(len(scores)), count)
        filters = f"select='{_any_of([max(run, key=scores.__getitem__) for run in runs])}'"
        command = [imageio_ffmpeg.get_ffmpeg_exe(), "-i", name]
        header = subprocess.run(command, input="", capture_output=True, errors="replace").stderr
        if curve := re.search(rf"Stream .*: Video: .*({'|'.join(_HDR_CURVES)})", header):
            log.info("The video is HDR (%s), so it is tone-mapped.", _HDR_CURVES[curve[1]])
            filters += f",{_TONE_MAP}"
        yield from _frames(name, filters, "Taking the sharpest frames", len(runs))
    except (OSError, RuntimeError) as error:
        reason = str(error).strip().splitlines()[-1]
        raise InputError(f"{path}: cannot be read as a video ({reason})") from None


def frame_times(path: Path, count: int) -> list[float]:
    """Return the second of the video at which each of `sharpest_frames` is shown, to within half of its run.

    Only the packets' time stamps are read, so this is quick, and right for a variable frame rate.
    """
    import imageio_ffmpeg

    command = [imageio_ffmpeg.get_ffmpeg_exe(), "-i", str(path.resolve())]
    command += ["-an", "-sn", "-dn", "-c", "copy", "-f", "framecrc", "-"]
    listing = subprocess.run(command, input="", capture_output=True, errors="replace").stdout
    if not (time_base := re.search(r"^#tb 0: (\d+)/(\d+)", listing, re.MULTILINE)):
        raise InputError(f"{path}: its frames have no time stamps")
    # A line is a packet: its stream, its decoding time, which even a raw stream has, and later any unusual flags.
    packets = re.findall(r"^0, *(-?\d+),(?:.*F=0x(\w+))?", listing, re.MULTILINE)
    stamps = np.array([int(stamp) for stamp, flags in packets if not int(flags or "0", 16) & _DISCARDED])
    seconds = (stamps - stamps[0]) * int(time_base[1]) / int(time_base[2])
    return [float(np.median(run)) for run in _equal_runs(seconds, count)]


def _equal_runs(frames: np.ndarray, count: int) -> list[np.ndarray]:
    return np.array_split(frames, min(count, len(frames)))


def _frames(name: str, filters: str, title: str, count: int | None = None) -> Iterator[np.ndarray]:
    import imageio_ffmpeg

    # Without passthrough, ffmpeg repeats frames to even out a variable frame rate.
    stream = imageio_ffmpeg.read_frames(name, output_params=["-vf", filters, "-fps_mode", "passthrough"])
    # imageio warns that the frames are not of the video's stored size, which is what rotation and scaling are for.
    logging.getLogger("imageio_ffmpeg").setLevel(logging.ERROR)
    with contextlib.closing(stream):
        header = next(stream)
        width, height = header["size"]
        for data in progress_bar(stream, title, count or round(header["duration"] * header["fps"])):
            yield np.frombuffer(data, np.uint8).reshape(height, width, 3)


def _any_of(indices: Sequence[int]) -> str:
    """Return ffmpeg's test for these frames. It is a balanced tree, because ffmpeg limits an expression's depth."""
    if len(indices) == 1:
        return f"eq(n,{indices[0]})"
    half = len(indices) // 2
    return f"({_any_of(indices[:half])}+{_any_of(indices[half:])})"


def sharpness(frame: np.ndarray) -> float:
    """Return the variance of an RGB image's Laplacian."""
    return float(cv2.Laplacian(cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY), cv2.CV_32F).var())
