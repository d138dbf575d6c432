"""The hash model on a card. Each kernel has a twin in `reference.hashgrid`."""
