"""3D Gaussian splats (Kerbl et al. 2023), which start from a NeRF's surfaces."""
