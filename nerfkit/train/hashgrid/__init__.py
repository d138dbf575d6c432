"""Training the hash model."""
