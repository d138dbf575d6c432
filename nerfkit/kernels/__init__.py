"""The operations on samples, and the choice of how they run. Nothing outside knows which backend that is."""

from nerfkit.kernels.backend import Backend, Requirements, choose_backend
from nerfkit.kernels.buffers import huge_zeros
from nerfkit.kernels.cpu.nerf.tiles import tile_product
from nerfkit.kernels.devices import DTYPES, choose_device, has_precision, synchronize
from nerfkit.kernels.reference import random, sampling
from nerfkit.kernels.reference.compositing import composite, middle, sample_weights
from nerfkit.kernels.reference.hashgrid.marching import depths_at
from nerfkit.kernels.reference.hashgrid.renderer import query_hash_field
from nerfkit.kernels.reference.network import encoded_width, query_network
from nerfkit.kernels.reference.random import key_of
from nerfkit.kernels.types import Sight, Work

__all__ = [
    "DTYPES",
    "Backend",
    "Requirements",
    "Sight",
    "Work",
    "choose_backend",
    "choose_device",
    "composite",
    "depths_at",
    "encoded_width",
    "has_precision",
    "huge_zeros",
    "key_of",
    "middle",
    "query_hash_field",
    "query_network",
    "random",
    "sample_weights",
    "sampling",
    "synchronize",
    "tile_product",
]
