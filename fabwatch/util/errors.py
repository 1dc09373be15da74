"""Failures that are shown to the user as a message, never as a traceback."""


class FabwatchError(Exception):
    """A failure while running."""

    exit_code = 1


class InputError(FabwatchError):
    """A bad file, flag or config key."""

    exit_code = 2


class NotFoundError(InputError):
    """Nothing has that name or number."""


class ParseError(InputError):
    """Text that does not follow its format."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message if line is None else f"line {line}: {message}")


class SourceError(FabwatchError):
    """A source could not be read this time."""


class SetupError(SourceError):
    """A source cannot be read until someone installs a tool or grants a permission."""
