"""The hot operations, and the choice of how they run. Nothing outside knows which backend that is."""

from nerfkit.kernels.backend import Backend, choose_backend
from nerfkit.kernels.buffers import huge_zeros
from nerfkit.kernels.cpu.peak import tile_product
from nerfkit.kernels.devices import DTYPES, choose_device, has_precision, synchronize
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
from nerfkit.kernels.reference import random, sampling
from nerfkit.kernels.reference.compositing import composite, middle, sample_weights
from nerfkit.kernels.reference.encoding import encoded_width
from nerfkit.kernels.reference.hashgrid.marching import depths_at
from nerfkit.kernels.reference.hashgrid.rays import steady_shots
from nerfkit.kernels.reference.occupancy import cell_indices
from nerfkit.kernels.reference.pixels import window_places
from nerfkit.kernels.reference.random import key_of
from nerfkit.kernels.types import REJOIN_LAYER, Linear, Network, Samples, Shaded, Sight, Work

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
    "Sight",
    "Source",
    "Tracer",
    "Work",
    "cell_indices",
    "choose_backend",
    "choose_device",
    "choose_hash_backend",
    "composite",
    "depths_at",
    "encoded_width",
    "has_precision",
    "huge_zeros",
    "key_of",
    "middle",
    "random",
    "sample_weights",
    "sampling",
    "steady_shots",
    "synchronize",
    "tile_product",
    "window_places",
]
