"""The classic model, which is that of the NeRF paper."""
