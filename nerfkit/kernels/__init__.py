"""The hot operations, and the choice of how they run. Nothing outside knows which backend that is."""

from nerfkit.kernels.backend import Backend, choose_backend
from nerfkit.kernels.cpu.peak import tile_product
from nerfkit.kernels.devices import DTYPES, has_precision, synchronize
from nerfkit.kernels.reference.compositing import composite, sample_weights
from nerfkit.kernels.reference.encoding import encoded_width
from nerfkit.kernels.types import REJOIN_LAYER, Linear, Network, Samples, Shaded, Work

__all__ = [
    "DTYPES",
    "REJOIN_LAYER",
    "Backend",
    "Linear",
    "Network",
    "Samples",
    "Shaded",
    "Work",
    "choose_backend",
    "composite",
    "encoded_width",
    "has_precision",
    "sample_weights",
    "synchronize",
    "tile_product",
]
