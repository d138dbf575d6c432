"""The hash model, which follows Instant-NGP."""
