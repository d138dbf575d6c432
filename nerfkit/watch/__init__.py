"""Sensors -> samples -> findings. Nothing here imports torch or the rest of nerfkit.

`Watchdog` and `Finding` are public. The submodules are not.
"""

from nerfkit.watch.findings import Finding
from nerfkit.watch.watchdog import Watchdog

__all__ = ["Finding", "Watchdog"]
