"""From rays to pixels: sampling, empty-space skipping, and whole images."""
