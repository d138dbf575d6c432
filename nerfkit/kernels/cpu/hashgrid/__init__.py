"""The hash model on a CPU. Each module has a twin of the same name in `reference/hashgrid`."""
