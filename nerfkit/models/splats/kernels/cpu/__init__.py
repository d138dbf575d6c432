"""The splat model on a CPU, in vector code."""
