"""The classic model's kernels. `reference` defines them in plain torch, and `backend` chooses those that run."""
