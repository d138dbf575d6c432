"""The interface of a model in `base`, the `registry` of models, and a folder for each built-in one."""
