"""The exception and warning classes of the library."""


class InputError(ValueError):
    """Invalid user input. The message is one line, and starts with the file's path if there is one."""


class UndecidedGsdWarning(UserWarning):
    """No gsd was given and none could be estimated, so the image was not searched and the result is empty."""


class NetworkError(InputError):
    """A remote file could not be read. Unlike a corrupt file, it may be readable on the next attempt."""
