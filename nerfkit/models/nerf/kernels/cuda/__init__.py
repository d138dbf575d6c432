"""The classic model on a GPU: Triton kernels around the matrix products of cuBLAS."""
