"""The addresses of a name, without making the caller wait for DNS more than once."""

import math
import socket
import threading
import time

from chains.addresses import Address, Destination, parse_address

REFRESH = 30.0
FIRST_WAIT = 5.0


class Resolver:
    """Gives the last good answer, and asks again in the background when that is old. Thread-safe."""

    def __init__(self, host: str, port: int) -> None:
        self.name = host, port
        self._lock = threading.Lock()
        self._lookup: threading.Thread | None = None
        address = parse_address(host)
        self._known = frozenset(() if address is None else [Destination(address, port)])
        self._due = 0.0 if address is None else math.inf

    def destinations(self) -> frozenset[Destination]:
        with self._lock:
            if self._due <= time.monotonic() and not ((last := self._lookup) and last.is_alive()):
                self._due = time.monotonic() + REFRESH
                self._lookup = threading.Thread(target=self._look_up, name="resolver", daemon=True)
                self._lookup.start()
                self._lookup.join(0 if last else FIRST_WAIT)
        return self._known

    def _look_up(self) -> None:
        host, port = self.name
        if addresses := addresses_of(host):
            self._known = frozenset(Destination(address, port) for address in addresses)


def addresses_of(host: str) -> list[Address]:
    """Waits for DNS, and is empty if that fails."""
    try:
        answers = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return [address for *_, place in answers if (address := parse_address(str(place[0]))) is not None]
