"""Scenes: reading their formats, checking their cameras, and holding their photos. Start at `load.load_scene`."""
