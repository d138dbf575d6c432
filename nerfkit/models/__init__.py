"""The Model interface, its registry, and the built-in models. Nothing outside asks which model it has."""
