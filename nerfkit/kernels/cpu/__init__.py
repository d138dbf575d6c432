"""Numba kernels, in float32, compiled for the host's vector width."""
