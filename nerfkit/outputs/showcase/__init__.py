"""One HTML file that shows a reconstruction. It holds its model, video and images, and needs no network."""

from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path
from typing import NamedTuple

import imageio.v3 as iio
import numpy as np

from nerfkit.data.scene import Frame
from nerfkit.files import write_file
from nerfkit.outputs.pages import data_url, script, template
from nerfkit.outputs.views import Rendered, dimmed
from nerfkit.runs.checkpoint import Checkpoint


class Showcase(NamedTuple):
    title: str
    model: Path | None  # a GLB
    video: Path
    frames: Sequence[Frame]
    rendered: Rendered  # of those frames
    is_held_out: bool
    advice: Sequence[str]


def write_showcase(path: Path, showcase: Showcase, checkpoint: Checkpoint) -> None:
    rendered = showcase.rendered
    camera = checkpoint.training_cameras[0]
    views = f"{len(rendered.views)} {'held-out' if showcase.is_held_out else 'training'} photos"
    figures = {
        f"PSNR on {views}": f"{rendered.psnr:.1f} dB",
        "SSIM": "none" if rendered.ssim is None else f"{rendered.ssim:.3f}",
        f"training photos of {camera.width}\u00d7{camera.height}": str(len(checkpoint.training_cameras)),
        "of training": f"{checkpoint.elapsed_s:.0f} s",
    }
    code, permission = script(__name__, "model.js")
    page = template(__name__, "index.html").substitute(
        title=escape(showcase.title),
        pair_width=20 if camera.height > camera.width else 32,
        permission=permission,
        script=code,
        model=data_url("model/gltf-binary", showcase.model.read_bytes()) if showcase.model else "",
        video=data_url("video/mp4", showcase.video.read_bytes()),
        figures="".join(f"<li><b>{value}</b>{name}</li>" for name, value in figures.items()),
        seen="never trained on" if showcase.is_held_out else "trained on, since none was held out",
        pairs="".join(_pairs(showcase, checkpoint.settings.data.white_bkgd)),
        advice="".join(f"<li>{escape(line)}</li>" for line in showcase.advice or ["No weakness was found."]),
    )
    write_file(path, page)


def _pairs(showcase: Showcase, white: bool) -> Iterator[str]:
    files, views = showcase.rendered
    psnrs = {index: view.psnr for index, view in enumerate(views) if view.psnr is not None}
    order = sorted(psnrs, key=lambda index: psnrs[index])
    chosen = {order[-1]: "The best", order[len(order) // 2]: "A typical one", order[0]: "The worst"}
    for index, rank in chosen.items():
        view = views[index]
        mask = showcase.frames[index].scored_pixels()
        images = _image(dimmed(iio.imread(files[index]), mask), "Render")
        images += _image(dimmed(showcase.frames[index].pixels(white)[..., :3], mask), "Photo")
        yield f"<figure>{images}<figcaption>{rank}: {escape(view.name)}, {view.psnr:.1f} dB</figcaption></figure>"


def _image(pixels: np.ndarray, label: str) -> str:
    jpeg = iio.imwrite("<bytes>", pixels, extension=".jpg", quality=88)
    return f'<img alt="{label}" src="{data_url("image/jpeg", jpeg)}">'
