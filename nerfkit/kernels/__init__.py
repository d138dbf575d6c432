"""The hot operations, and the choice of how they run. Nothing outside knows which backend that is."""

from nerfkit.kernels.backend import Backend, choose_backend
from nerfkit.kernels.buffers import huge_zeros
from nerfkit.kernels.cpu.peak import tile_product
from nerfkit.kernels.devices import DTYPES, has_precision, synchronize
from nerfkit.kernels.hash_backend import choose_hash_backend
from nerfkit.kernels.hash_types import (
    Deck,
    Draw,
    HashNet,
    Ledger,
    Marching,
    Outcome,
    Pictures,
    Rates,
    Source,
    Tracer,
)
from nerfkit.kernels.reference.compositing import composite, sample_weights
from nerfkit.kernels.reference.encoding import encoded_width
from nerfkit.kernels.types import REJOIN_LAYER, Linear, Network, Samples, Shaded, Work

__all__ = [
    "DTYPES",
    "REJOIN_LAYER",
    "Backend",
    "Deck",
    "Draw",
    "HashNet",
    "Ledger",
    "Linear",
    "Marching",
    "Network",
    "Outcome",
    "Pictures",
    "Rates",
    "Samples",
    "Shaded",
    "Source",
    "Tracer",
    "Work",
    "choose_backend",
    "choose_hash_backend",
    "composite",
    "encoded_width",
    "has_precision",
    "huge_zeros",
    "sample_weights",
    "synchronize",
    "tile_product",
]
