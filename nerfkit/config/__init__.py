"""Typed settings, and the config files and flags that fill them. Nothing here needs torch."""
