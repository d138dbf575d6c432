"""Saved `nvidia-smi` output, as people paste it: `-q`, `-a`, `-q -x`, or a `--query-gpu` CSV log."""

import re
from pathlib import Path

from nerfkit.watch.records import Gpu, Sample, WatchError
from nerfkit.watch.smi.csv_log import read_csv
from nerfkit.watch.smi.query import read_text, read_xml

_LARGEST = 256 << 20
_LOST = re.compile(r"Unable to determine the device handle for GPU ?(\S*)")
_HOW = "Save the output of `nvidia-smi -q`, `nvidia-smi -q -x` or `nvidia-smi --query-gpu=... --format=csv`"


def read_smi(path: Path) -> list[Sample]:
    """Return one sample for each snapshot in the file."""
    with path.open("rb") as file:
        data = file.read(_LARGEST + 1)
    if len(data) > _LARGEST:
        raise WatchError(f"{path}: over 256 MB, which is too large for nvidia-smi output")
    text = _decode(data).replace("\ufeff", "").replace("\xa0", " ")
    samples = read_xml(text) or read_csv(text) or read_text(text)
    if lost := tuple(Gpu(lost=True) for _ in set(_LOST.findall(text))):
        last = samples.pop() if samples else Sample(0.0)
        samples.append(Sample(last.t, gpus=last.gpus + lost))
    if samples:
        return samples
    if "NVIDIA-SMI" in text and "|" in text:
        raise WatchError(f"{path}: this is nvidia-smi's summary table, which has no throttle reasons. {_HOW}")
    if failure := re.search(r"Failed to initialize NVML.*|NVIDIA-SMI has failed.*", text):
        raise WatchError(f"{path}: nvidia-smi read nothing, and said: {failure[0].strip()}")
    raise WatchError(f"{path}: no GPU readings found. {_HOW}, with its header")


def _decode(data: bytes) -> str:
    # PowerShell's `>` writes UTF-16. A paste may have lost its byte-order mark, or half a character.
    even, odd = data[0:400:2].count(0), data[1:400:2].count(0)
    encoding = "utf-8" if max(even, odd) < len(data[:400]) / 8 else "utf-16-be" if even > odd else "utf-16-le"
    return data.decode(encoding, "replace")
