"""The classic model on a card: Triton kernels around the matrix products of cuBLAS."""
