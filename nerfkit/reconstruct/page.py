"""What `index.html` has beneath its scene: the video and the downloads."""

from pathlib import Path

from nerfkit.outputs.pages import data_url, source, template
from nerfkit.outputs.scene_page import Below


def below_scene(video: Path, model: Path | None) -> Below:
    """Embed the files, so that the page can be sent alone."""
    model_link = ""
    if model:
        url = data_url("model/gltf-binary", model.read_bytes())
        model_link = (
            f'<a download="model.glb" href="{url}"><b>model.glb</b> A mesh, for Blender or a 3D printer</a>'
        )
    video_url = data_url("video/mp4", video.read_bytes())
    html = template(__package__, "page.html").substitute(video=video_url, model_link=model_link)
    return Below(html, source(__package__, "page.css"))
