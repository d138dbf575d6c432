"""Meshes, point clouds, compact checkpoints, and weights for nerf-pytorch."""
