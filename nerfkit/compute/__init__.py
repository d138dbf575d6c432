"""How work runs: devices, precision, chunks, CUDA graphs, optimisers and compilers. It names no model."""
