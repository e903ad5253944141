"""The error that users are meant to see."""


class InputError(ValueError):
    """A model, file or option that cannot be used. The message names the cause and the remedy."""
