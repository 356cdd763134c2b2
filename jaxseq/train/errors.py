"""The error that the command line shows without a traceback."""


class UserError(ValueError):
    """A problem with a file, a config or a run folder. Its message is one line."""
