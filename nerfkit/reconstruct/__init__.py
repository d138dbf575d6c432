"""`nerfkit reconstruct`: from photos or a video to a trained run, a mesh, a turntable video and a web page."""
