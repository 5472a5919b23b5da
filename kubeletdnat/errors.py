"""Errors, divided by whose fault they are. A bad Node is not among them: it is a value with a reason."""


class InputError(Exception):
    """The flags or a file are wrong. Trying again cannot help: say so in one line and exit 2."""


class ApiError(Exception):
    """A call to the API server failed. The kernel stays as it is, and the call may be tried again."""

    def __init__(self, message: str, *, status: int | None = None, retry_after: float = 0) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after  # seconds, if the server asked for a pause
