"""This machine and this process: cores, caches, memory and signals."""
