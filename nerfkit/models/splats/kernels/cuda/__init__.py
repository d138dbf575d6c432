"""The splat model on a GPU, in Triton."""
