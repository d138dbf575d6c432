"""Meshes, point clouds, and weights for nerf-pytorch."""
