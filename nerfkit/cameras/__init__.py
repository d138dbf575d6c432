"""Intrinsics, poses, rays and camera paths.

Inside nerfkit a pose is camera-to-world with axes RUB: x right, y up, z back. The top left corner of
an image is (0, 0), and the ray of pixel (i, j) goes through (i + 0.5, j + 0.5). A ray's direction has
length 1 along the camera's axis, so its parameter is depth, not distance. A fisheye may see
sideways and behind, so its directions have length 1, and its depths are distances.
"""
