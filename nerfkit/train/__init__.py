"""Training: batches, the step, the loop, and what a run writes on its way."""
