"""Gaussian splats in the files that other programs read and write: PLY, SPZ and glTF."""
