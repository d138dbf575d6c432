"""The hash model on a GPU. Each kernel has a twin in `reference`."""
