"""A fast NeRF trainer and differentiable renderer.

The public surface is the command line and the files it writes. The modules are internal.
"""

__version__ = "0.1.0"
