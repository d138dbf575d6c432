"""The timed workloads behind `nerfkit bench`."""
