"""Readers, each of which returns a Scene, and the built-in scenes."""
