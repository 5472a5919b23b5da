"""Errors, divided by whose fault they are. A bad Node is not among them: it is a value with a reason."""

import logging
import threading
import time

log = logging.getLogger(__name__)


class InputError(Exception):
    """The flags or a file are wrong. Trying again cannot help: say so in one line and exit 2."""


class ApiError(Exception):
    """A call to the API server failed. The kernel stays as it is, and the call may be tried again."""

    def __init__(
        self, message: str, *, status: int | None = None, retry_after: float = 0, action: str = ""
    ) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after  # seconds, if the server asked for a pause
        self.action = action  # what the server refused, in the words of RBAC


class FailureLog:
    """Logs a failure once, however often it is retried, and says when it is over. For any thread."""

    _MOST_KINDS = 5

    def __init__(
        self, failed: str, ended: str = "", level: int = logging.WARNING, repeat: float = 0, **fields: object
    ) -> None:
        """Each different failure is said once in `repeat` seconds, even if it ends and returns.

        Without that, it is said whenever it begins, and once an hour while it lasts.
        """
        self._failed, self._ended, self._level = failed, ended, level
        self._repeat, self._fields = repeat, fields
        self._said: dict[str, float] = {}  # and when
        self._count, self._is_told = 0, False
        self._lock = threading.Lock()

    def failed(self, error: object) -> None:
        now, text = time.monotonic(), str(error)
        with self._lock:
            self._count += 1
            self._said = {said: at for said, at in self._said.items() if now - at < (self._repeat or 3600)}
            if text not in self._said and len(self._said) < self._MOST_KINDS:
                self._said[text], self._is_told = now, True
                self._log(self._level, self._failed, error=text)

    def ended(self) -> None:
        with self._lock:
            if self._is_told and self._ended:
                self._log(logging.INFO, self._ended)
            self._count, self._is_told, self._said = 0, False, self._said if self._repeat else {}

    def _log(self, level: int, message: str, **fields: object) -> None:
        log.log(level, message, extra={"fields": {**self._fields, **fields, "failures": self._count}})
