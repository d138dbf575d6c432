"""The templates and scripts of the HTML pages, which ship beside their modules."""

import base64
import hashlib
from importlib import resources
from string import Template


def template(package: str, name: str) -> Template:
    return Template(resources.files(package).joinpath(name).read_text("utf-8"))


def data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def script(package: str, name: str) -> tuple[str, str]:
    """Return a script, and the hash by which a page's content security policy allows it and no other."""
    text = resources.files(package).joinpath(name).read_text("utf-8")
    return text, "'sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode() + "'"
