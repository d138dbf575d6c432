"""Triton kernels for NVIDIA cards, and steps that replay them as CUDA graphs. Importing any of it needs Triton."""
