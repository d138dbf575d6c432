"""The self-test, which compares a model's Triton kernels with their plain twins before a GPU is trusted with them."""
