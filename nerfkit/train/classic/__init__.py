"""Training the classic model."""
