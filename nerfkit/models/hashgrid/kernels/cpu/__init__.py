"""The hash model on a CPU. The kernels' plain twins are in `reference`."""
