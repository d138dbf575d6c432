"""The watchdog samples sensors and turns the samples into findings. It does not import torch.

`Watchdog` and `Finding` are public. The submodules are not.
"""

from nerfkit.watch.findings import Finding
from nerfkit.watch.watchdog import Watchdog

__all__ = ["Finding", "Watchdog"]
