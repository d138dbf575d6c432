"""Projecting, rasterising and updating Gaussians. `reference` defines what the others compute."""
