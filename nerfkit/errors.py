"""The failures that the command line reports as a message, without a traceback."""


class InputError(ValueError):
    """A file or a setting cannot be used. The message names it and the cause. Exit status 2."""


class RunError(RuntimeError):
    """The work began and could not be finished. Exit status 1."""
