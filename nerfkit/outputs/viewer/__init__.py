"""A model in the browser, on viser."""

from nerfkit.outputs.viewer.server import RELOAD_S, Viewer

__all__ = ["RELOAD_S", "Viewer"]
