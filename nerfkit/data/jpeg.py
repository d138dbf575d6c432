"""The structure of a JPEG file, and the damage that its decoders silently ignore."""

import json
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from nerfkit.errors import RunError

SIGNATURE = b"\xff\xd8\xff"
_END_OF_IMAGE, _START_OF_SCAN = 0xD9, 0xDA
# Within a scan, FF 00 stands for the byte FF, and FF D0 to FF D7 are restart markers. Neither ends it.
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd8-\xfe]")

_DECODE_EACH = """
import json, os, sys, cv2, numpy
for path in json.load(sys.stdin):
    cv2.imdecode(numpy.fromfile(path, numpy.uint8), cv2.IMREAD_REDUCED_GRAYSCALE_8)
    os.write(2, bytes(1))
"""
_LOST_DATA = re.compile(r"premature end of data segment|bad \w+ code|found marker \w+ instead of RST\d")
# Intact files from some cameras have a few unused bytes after a scan. Hundreds mean that the decoder lost its place.
_UNUSED_DATA = re.compile(r"(\d{3,}) extraneous bytes before marker 0x(c4|d[0-9a])")


def segments(content: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the marker and the bytes of each segment of a file's first image, from after its start to its end.

    A scan includes its compressed data. What follows the image, such as a motion photo's video, is left out.
    Raises EOFError if the file ends before the image does.
    """
    found = _MARKER.search(content, 2)
    while found:
        marker = found[0][1]
        if marker == _END_OF_IMAGE:
            yield marker, found[0]
            return
        start = found.start()
        end = found.end() + int.from_bytes(content[found.end() : found.end() + 2])
        found = _MARKER.search(content, end)
        if found and marker == _START_OF_SCAN:
            end = found.start()
        yield marker, content[start:end]
    raise EOFError("the file is cut short")


def scan_damage(paths: Sequence[Path]) -> dict[Path, str]:
    """Return libjpeg's warning for each of these JPEG files whose compressed data is damaged.

    libjpeg decodes such a file all the same, and fills what it lacks with grey. Its only report is a line on
    standard error, which neither OpenCV nor Pillow passes on. So the files are decoded in a process of their own.
    """
    if not paths:
        return {}
    command = [sys.executable, "-P", "-c", _DECODE_EACH]
    names = json.dumps([str(path) for path in paths])
    process = subprocess.run(command, input=names, capture_output=True, errors="replace")
    *reports, remainder = process.stderr.split("\0")
    if len(reports) < len(paths):
        cause = remainder.strip().rpartition("\n")[2] or f"status {process.returncode}"
        raise RunError(f"{paths[len(reports)]}: the JPEG decoder failed ({cause})")
    damage = {}
    for path, report in zip(paths, reports, strict=True):
        if lost := _LOST_DATA.search(report):
            damage[path] = lost[0]
        elif unused := _UNUSED_DATA.search(report):
            padding = bytes(int(unused[1])) + bytes.fromhex(f"ff{unused[2]}")  # as some encoders leave
            if padding not in path.read_bytes():
                damage[path] = unused[0]
    return damage
