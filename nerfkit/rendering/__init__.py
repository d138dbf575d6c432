"""What models share: batches of rays, the ray sampler, the occupancy grid, contraction and whole pictures."""
