"""The templates and scripts of the HTML pages, which ship beside their modules."""

import base64
import hashlib
from importlib import resources
from string import Template


def source(package: str, name: str) -> str:
    return resources.files(package).joinpath(name).read_text("utf-8")


def template(package: str, name: str) -> Template:
    return Template(source(package, name))


def data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def script(package: str, name: str) -> tuple[str, str]:
    """Return a script, and its `permission`."""
    text = source(package, name)
    return text, permission(text)


def permission(code: str) -> str:
    """Return the hash by which a page's content security policy allows a script, and no other."""
    return "'sha256-" + base64.b64encode(hashlib.sha256(code.encode()).digest()).decode() + "'"
