"""Training: the loop, the step, pixel sampling, pose refinement and the optimiser. `step.py` is the place to start."""
