"""Triton kernels for NVIDIA GPUs, and the checks of their self-test. Importing any of it needs Triton."""
