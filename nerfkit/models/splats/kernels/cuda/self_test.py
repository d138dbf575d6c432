"""The splat model's self-test."""

import functools

from ..checks import check_adam, check_fused_step, check_rasterising
from .rasteriser import TritonRasteriser

CHECKS = {
    "rasterising": functools.partial(check_rasterising, TritonRasteriser, width=27, height=18),
    "sparse Adam": functools.partial(check_adam, TritonRasteriser),
    "the fused step": functools.partial(check_fused_step, TritonRasteriser, width=19, height=10),
}
