"""A model in the browser, on viser."""

from nerfkit.outputs.viewer.server import Viewer

__all__ = ["Viewer"]
