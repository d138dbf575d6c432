"""What `nerfkit doctor` does: examine a machine or saved files, and give a verdict."""
