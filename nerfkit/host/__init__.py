"""This machine and this process: cores, memory, compiled kernels and signals."""
