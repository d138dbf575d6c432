"""What ray models share: batches, the pixel and ray samplers, compositing, occupancy, the hull and contraction."""
