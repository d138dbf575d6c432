"""Kernels that sample training pixels. `reference` defines them in plain torch."""
