"""`nerfkit reconstruct`: from photos or a video to trained splats, a page to walk through, a video and a mesh."""
