"""The report that `reconstruct` writes for a capture's owner: scores, advice, and renders beside photos."""

from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path
from typing import NamedTuple

import imageio.v3 as iio
import numpy as np

from nerfkit.data.scene import Frame
from nerfkit.outputs.pages import data_url, template
from nerfkit.outputs.report import write_page
from nerfkit.outputs.views import Rendered, dimmed
from nerfkit.runs.checkpoint import Checkpoint

_NO_ADVICE = (
    "The scores, the photos and the video passed their checks. "
    "Those do not cover views from far off the cameras' path, so look round the scene before you send it."
)


class CaptureReport(NamedTuple):
    title: str
    frames: Sequence[Frame]  # that were scored
    labels: Sequence[str]  # of those frames
    rendered: Rendered
    is_held_out: bool
    advice: Sequence[str]


def write_capture_report(path: Path, report: CaptureReport, checkpoint: Checkpoint) -> None:
    rendered = report.rendered
    camera = checkpoint.training_cameras[0]
    count = len(rendered.views)
    views = f"{count} {'held-out' if report.is_held_out else 'training'} photo{'' if count == 1 else 's'}"
    figures = {
        f"PSNR on {views}": "none" if rendered.psnr is None else f"{rendered.psnr:.1f} dB",
        "SSIM": "none" if rendered.ssim is None else f"{rendered.ssim:.3f}",
        "Trained on": f"{len(checkpoint.training_cameras)} photos of {camera.width}\u00d7{camera.height}",
        "Training": f"{checkpoint.elapsed_s:.0f} s",
    }
    seen = "These photos were trained on, since none was held out, so their scores flatter the model."
    if report.is_held_out:
        seen = "These photos were never trained on. They are few, so their mean is a rough score."
    body = template(__package__, "capture.html").substitute(
        name=escape(report.title),
        figures="".join(f"<div><dt>{name}</dt><dd>{value}</dd></div>" for name, value in figures.items()),
        advice="".join(f"<li>{escape(line)}</li>" for line in report.advice or [_NO_ADVICE]),
        seen=seen,
        pairs="".join(_pairs(report, checkpoint.settings.data.white_bkgd)),
    )
    write_page(path, report.title, body)


def _pairs(report: CaptureReport, white: bool) -> Iterator[str]:
    for frame, label, file, view in zip(report.frames, report.labels, *report.rendered, strict=True):
        if view.psnr is not None:
            pair = dimmed(np.hstack([iio.imread(file), frame.pixels(white)[..., :3]]), frame.scored_pixels())
            url = data_url("image/jpeg", iio.imwrite("<bytes>", pair, extension=".jpg", quality=88))
            caption = f"<figcaption>{view.psnr:.1f} dB: {escape(label)}</figcaption>"
            yield f'<figure><img alt="The render, and the photo" src="{url}">{caption}</figure>'
