"""The classic NeRF network on a CPU, as register tiles that skip zeros."""
