"""Plain torch: the definition of each operation, and the benchmark's baseline."""
