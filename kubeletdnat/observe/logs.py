"""Structured logs on stderr, one line a record. A record's fields come as `extra={"fields": {...}}`."""

import json
import logging
import os
import select
import sys
import threading
from datetime import UTC, datetime

_STDERR = 2
_MOST_PENDING_BYTES = 1 << 20


def printable(text: str) -> str:
    """Text from a Node or a tool, with nothing left that a terminal would obey."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


class StderrHandler(logging.Handler):
    """It never waits: nobody may be reading, and we may hold the namespace's lock.

    It writes what fits at once. A thread lives for as long as the rest waits, and an excess is dropped.
    """

    dropped = 0  # records

    def __init__(self, *, is_console: bool) -> None:
        super().__init__()
        self._is_console = is_console
        self._pending = bytearray()
        self._writer: threading.Thread | None = None

    def format(self, record: logging.LogRecord) -> str:
        when = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")[:23]
        message, fields = record.getMessage(), dict(getattr(record, "fields", {}))
        if record.exc_info:
            fields["traceback"] = logging.Formatter().formatException(record.exc_info)
        if self._is_console:
            pairs = [f"{name}={json.dumps(value, default=str)}" for name, value in fields.items()]
            return "  ".join([f"{when[11:]} {record.levelname:7} {printable(message)}", *pairs])
        opening = {"time": f"{when}Z", "level": record.levelname.lower(), "msg": message}
        return json.dumps(opening | fields, default=str)

    def emit(self, record: logging.LogRecord) -> None:
        if len(self._pending) > _MOST_PENDING_BYTES:
            StderrHandler.dropped += 1
            return
        self._pending += f"{self.format(record)}\n".encode(errors="backslashreplace")
        self._write_what_fits()
        if self._pending and not self._writer:
            self._writer = threading.Thread(target=self._catch_up, name="log", daemon=True)
            self._writer.start()

    def flush(self) -> None:
        """At exit, for as long as the reader keeps up."""
        while self._pending and _is_writable(1000):
            self._write_what_fits()

    def _catch_up(self) -> None:
        while True:
            _is_writable(None)
            with self.lock:  # type: ignore[union-attr]
                self._write_what_fits()
                if not self._pending:
                    self._writer = None
                    return

    def _write_what_fits(self) -> None:
        try:
            while self._pending and _is_writable(0):
                # A writable pipe has room for this much.
                del self._pending[: os.write(_STDERR, self._pending[: select.PIPE_BUF])]
        except BlockingIOError:
            pass
        except OSError:  # the reader has gone, or the disk is full
            StderrHandler.dropped += self._pending.count(b"\n")
            self._pending.clear()


def _is_writable(milliseconds: int | None) -> bool:
    poll = select.poll()
    poll.register(_STDERR, select.POLLOUT)
    return bool(poll.poll(milliseconds))


def set_up(log_format: str | None, level: int) -> None:
    is_console = log_format == "console" if log_format else sys.stderr.isatty()
    # Only our own loggers speak: at debug level, libraries print requests with their credentials.
    logging.basicConfig(handlers=[StderrHandler(is_console=is_console)], level=logging.CRITICAL, force=True)
    logging.getLogger("kubeletdnat").setLevel(level)
    logging.captureWarnings(True)
