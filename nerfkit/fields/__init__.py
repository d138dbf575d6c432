"""Radiance fields: the trainable weights."""
