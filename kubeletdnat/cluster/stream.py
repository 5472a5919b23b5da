"""The bytes of a watch, cut anywhere, as whole events. No I/O."""

from collections.abc import Iterator
from typing import Literal

import msgspec

from kubeletdnat.cluster.api.failures import GarbledError, decode_answer

# etcd holds objects of up to 1.5 MiB, and JSON's escapes can make one six times as long.
MAX_LINE = 16 << 20


class Event(msgspec.Struct, gc=False):
    type: Literal["ADDED", "MODIFIED", "DELETED", "BOOKMARK", "ERROR"]
    object: msgspec.Raw


class EventParser:
    """One event a line. Lines stay bytes until they are whole, so a cut inside a character does no harm."""

    def __init__(self, max_line: int = MAX_LINE) -> None:
        self._max_line = max_line
        self._begun = bytearray()

    @property
    def inside_event(self) -> bool:
        return bool(self._begun.strip())

    def feed(self, data: bytes) -> Iterator[Event]:
        """Yield the events that `data` completes. GarbledError comes only after all that precede it."""
        start = 0
        # `find` is memchr, many times faster than `split` on lines of 10 kB.
        while (end := data.find(b"\n", start)) >= 0:
            self._extend(data[start:end])
            line, self._begun = self._begun, bytearray()
            start = end + 1
            if line and not line.isspace():
                yield decode_answer(line, Event, "a line of the watch is not an event")
        self._extend(data[start:])

    def _extend(self, part: bytes) -> None:
        if len(self._begun) + len(part) > self._max_line:
            raise GarbledError(f"a watch event is longer than {self._max_line} bytes")
        self._begun += part
