"""Calling at a sidecar's egress socket, as an API server does."""

import socket
from pathlib import Path

from .host import Host
from .listeners import Caller

SOCKET = "/run/egress/egress.sock"
SELECTOR = f"{SOCKET}.yaml"


class RefusedError(ConnectionError):
    """Its text is the status line, less the version."""


class EgressSocket(Caller):
    flags = ("--egress-socket", SOCKET)

    def __init__(self, host: Host) -> None:
        self.host, self.name = host, f"{host.name}'s socket"

    def connect(self, timeout: float | None = 15) -> socket.socket:
        """Nothing is sent yet."""
        connection = self.host.socket(socket.AF_UNIX)
        try:
            connection.settimeout(timeout)
            connection.connect(str(self.host.file(SOCKET)))
        except OSError:
            connection.close()
            raise
        return connection

    def dial(self, address: str, port: int, timeout: float | None = 15) -> socket.socket:
        connection = self.connect(timeout)
        try:
            connection.sendall(request(address, port))
            if not (status := read_status(connection)).startswith("200 "):
                raise RefusedError(status)
        except OSError:
            connection.close()
            raise
        return connection

    def refusal(self, address: str, port: int) -> str:
        """Empty if it connects."""
        try:
            self.dial(address, port).close()
        except RefusedError as error:
            return str(error)
        return ""

    def relays(self) -> list[int]:
        """By their numbers inside the host."""
        folders = self.host.file("/proc").glob("[0-9]*")
        return [int(folder.name) for folder in folders if b"egress.relay" in _command(folder)]


def request(address: str, port: int) -> bytes:
    host = f"[{address}]" if ":" in address else address
    return f"CONNECT {host}:{port} HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n".encode()


def read_status(connection: socket.socket) -> str:
    """It reads the whole head, and nothing of the stream."""
    head = b""
    while not head.endswith(b"\r\n\r\n") and (byte := connection.recv(1)):
        head += byte
    return head.decode().partition("\r\n")[0].removeprefix("HTTP/1.1 ")


def _command(folder: Path) -> bytes:
    try:
        return (folder / "cmdline").read_bytes()
    except OSError:  # it has just ended
        return b""
