"""The hash model in plain torch, on any device. This is its definition."""
