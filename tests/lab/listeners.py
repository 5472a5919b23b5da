"""Stand-ins for kubelets: each says who it is and what it saw of the connection, then echoes."""

import json
import os
import select
import socket
import threading
from contextlib import suppress
from dataclasses import asdict, dataclass
from ipaddress import ip_address
from typing import TYPE_CHECKING, Self

from .addresses import KUBELET_PORT

if TYPE_CHECKING:
    from .host import Host


@dataclass(frozen=True)
class Answer:
    name: str  # The name registered for `address`, else the listeners' own name, else `address`.
    address: str  # Where the connection arrived, after every translation.
    port: int
    source: str


class Listeners:
    """Serves every address of one host, from threads of this process. Made by `Lab.listeners`."""

    def __init__(self, host: "Host", name: str | None = None) -> None:
        self.host = host
        self._name = name
        self._names: dict[str, str] = {}
        self._ports: dict[int, tuple[socket.socket, threading.Thread]] = {}
        self._connections: set[socket.socket] = set()

    def register(self, name: str, *addresses: str) -> None:
        self._names.update({_plain(address): name for address in addresses})

    def listen(self, port: int = KUBELET_PORT) -> None:
        if port in self._ports:
            return
        server = self.host.socket(socket.AF_INET6)
        server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        server.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        server.bind(("::", port))
        server.listen(4096)
        thread = threading.Thread(target=self._accept, args=[server], daemon=True)
        self._ports[port] = server, thread
        thread.start()

    def unlisten(self, port: int = KUBELET_PORT) -> None:
        """Refuses new connections to the port, as a host with a dead kubelet does."""
        server, thread = self._ports.pop(port)
        server.shutdown(socket.SHUT_RDWR)
        thread.join(10)
        server.close()

    def close(self) -> None:
        for port in list(self._ports):
            self.unlisten(port)
        for connection in self._connections.copy():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _accept(self, server: socket.socket) -> None:
        with suppress(OSError):  # `unlisten` ends the loop by shutting the socket down.
            while True:
                connection, peer = server.accept()
                self._connections.add(connection)
                threading.Thread(target=self._serve, args=[connection, peer[0]], daemon=True).start()

    def _serve(self, connection: socket.socket, source: str) -> None:
        with connection, suppress(OSError):
            local, port = connection.getsockname()[:2]
            address = _plain(local)
            answer = Answer(self._names.get(address, self._name or address), address, port, _plain(source))
            connection.sendall(json.dumps(asdict(answer)).encode() + b"\n")
            while data := connection.recv(65536):
                connection.sendall(data)
        self._connections.discard(connection)


class Stream:
    """The client's end of a connection to a listener."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        # The kernel answers a SYN at once; the greeting needs a turn on a busy CPU.
        connection.settimeout(10)
        try:
            with connection.makefile("rb") as reader:
                if not (greeting := reader.readline()):
                    raise ConnectionResetError("closed before the greeting")
            self.answer = Answer(**json.loads(greeting))
        except BaseException:
            connection.close()
            raise

    def echoes(self, size: int = 64, timeout: float = 5) -> bool:
        """Whether `size` random bytes go there and come back, never stalling for `timeout` seconds."""
        data = os.urandom(size)
        sent, received = 0, bytearray()
        poll = select.poll()
        try:
            while len(received) < size:
                poll.register(self.socket, select.POLLIN | (select.POLLOUT if sent < size else 0))
                if not (events := poll.poll(timeout * 1000)):
                    return False
                if events[0][1] == select.POLLOUT:
                    sent += self.socket.send(data[sent : sent + 65536])
                elif chunk := self.socket.recv(65536):
                    received += chunk
                else:
                    return False
        except OSError:
            return False
        return received == data

    def close(self) -> None:
        self.socket.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Caller:
    """Whatever can `dial`: a host, or its egress socket."""

    def dial(self, address: str, port: int, timeout: float | None = 10) -> socket.socket:
        raise NotImplementedError

    def stream(self, address: str, port: int = KUBELET_PORT, timeout: float = 0.5) -> Stream:
        """A connection to a listener that stays open. The timeout is for the handshake alone."""
        return Stream(self.dial(address, port, timeout))

    def call(self, address: str, port: int = KUBELET_PORT, timeout: float = 0.5) -> Answer | None:
        """What the listener saw of a new connection, or None if none was made."""
        try:
            with self.stream(address, port, timeout) as stream:
                return stream.answer
        except OSError:
            return None

    def ask(self, address: str, port: int = KUBELET_PORT, timeout: float = 0.5) -> str | None:
        """The name that answers a new connection, or None."""
        answer = self.call(address, port, timeout)
        return answer.name if answer else None


def _plain(text: str) -> str:
    address = ip_address(text)
    return str(getattr(address, "ipv4_mapped", None) or address)
