"""The administrator's client: plain HTTPS from the test's own process, with none of the product's code."""

import http.client
import itertools
import json
import select
import socket
import ssl
from collections import deque
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from . import nodes
from .host import Host
from .nodes import Addresses, Object
from .pki import Identity
from .programs import LabError

NODES = "/api/v1/nodes"


class ApiError(LabError):
    def __init__(self, method: str, path: str, status: int, body: bytes) -> None:
        super().__init__(f"{method} {path}: {status} {body.decode(errors='replace')[:2000]}")
        self.status = status


class Client:
    keeps_connections = True  # a handshake costs both ends more than most requests

    def __init__(self, host: Host, address: str, port: int, authority: Path, identity: Identity) -> None:
        self.host = host
        self.address = address
        self.port = port
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._tls.load_verify_locations(authority)
        self._tls.load_cert_chain(identity.certificate, identity.key)
        self._idle: deque[http.client.HTTPConnection] = deque()
        self._beats = itertools.count(1)

    def connection(
        self, timeout: float = 120, plain: socket.socket | None = None
    ) -> http.client.HTTPConnection:
        """An open connection, for a watch or for many requests in a row. The caller closes it."""
        connection = http.client.HTTPConnection(self.address, self.port)
        plain = plain or self.host.dial(self.address, self.port, timeout)
        plain.settimeout(timeout)
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sock = self._tls.wrap_socket(plain, server_hostname=self.address)
        connection.auto_open = 0  # It would dial from the caller's network.
        return connection

    def request(self, method: str, path: str, body: object = None, content_type: str | None = None) -> Any:
        """The decoded response, or an `ApiError`. A PATCH is a JSON merge patch unless told otherwise."""
        connection = self._idle_connection() or self.connection()
        try:
            data = _exchange(connection, method, path, body, content_type)
        except BaseException:
            connection.close()
            raise
        self._idle.append(connection)
        if not self.keeps_connections:
            self.hang_up()
        return json.loads(data) if data.startswith(b"{") else data.decode()

    def hang_up(self) -> None:
        while connection := self._idle_connection():
            connection.close()

    def _idle_connection(self) -> http.client.HTTPConnection | None:
        """One that the server has not closed."""
        with suppress(IndexError):
            while True:
                connection = self._idle.pop()
                if connection.sock and not _is_readable(connection.sock):
                    return connection
                connection.close()
        return None

    def apply(self, collection: str, body: Object) -> Object:
        """Creates or updates an object by server-side apply."""
        path = f"{collection}/{body['metadata']['name']}?fieldManager=lab&force=true"
        return self.request("PATCH", path, body, "application/apply-patch+yaml")

    def get_node(self, name: str) -> Object:
        return self.request("GET", f"{NODES}/{name}")

    def list_nodes(self) -> list[Object]:
        return self.request("GET", NODES)["items"]

    def add_node(self, name: str, internal: Addresses = (), external: Addresses = (), **more: Any) -> Object:
        """Takes the arguments of `node`."""
        return self.request("POST", NODES, nodes.node(name, internal, external, **more))

    def add_nodes(self, many: Iterable[Object], connections: int = 4) -> None:
        """Creates Nodes over several connections at once, and so in no fixed order."""
        waiting = iter(list(many))

        def post() -> None:
            with closing(self.connection()) as connection:
                for node in waiting:
                    _exchange(connection, "POST", NODES, node)

        with ThreadPoolExecutor(connections) as threads:
            for result in [threads.submit(post) for _ in range(connections)]:
                result.result()

    def delete_node(self, name: str) -> None:
        self.request("DELETE", f"{NODES}/{name}")

    def patch_node(self, name: str, patch: Object) -> Object:
        return self.request("PATCH", f"{NODES}/{name}", patch)

    def set_status(self, name: str, **fields: object) -> Object:
        return self.request("PATCH", f"{NODES}/{name}/status", {"status": fields})

    def set_addresses(self, name: str, internal: Addresses = (), external: Addresses = ()) -> Object:
        return self.set_status(name, addresses=nodes.addresses(name, internal, external))

    def set_port(self, name: str, port: int) -> Object:
        return self.set_status(name, daemonEndpoints={"kubeletEndpoint": {"Port": port}})

    def set_ready(self, name: str, ready: bool) -> Object:
        return self.set_status(name, conditions=nodes.conditions(ready))

    def heartbeat(self, name: str) -> Object:
        """Changes the heartbeat's time and nothing else. Each call makes a watch event."""
        # Times have whole seconds, and a patch that changes nothing makes no event.
        moment = nodes.timestamp(datetime.now(UTC) + timedelta(seconds=next(self._beats)))
        patch = {"status": {"conditions": [{"type": "Ready", "lastHeartbeatTime": moment}]}}
        path = f"{NODES}/{name}/status"
        return self.request("PATCH", path, patch, "application/strategic-merge-patch+json")


def _is_readable(connection: socket.socket) -> bool:
    poll = select.poll()
    poll.register(connection, select.POLLIN)
    return bool(poll.poll(0))


def _exchange(
    connection: http.client.HTTPConnection,
    method: str,
    path: str,
    body: object,
    content_type: str | None = None,
) -> bytes:
    default_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
    encoded = None if body is None else json.dumps(body).encode()
    connection.request(method, path, encoded, {"Content-Type": content_type or default_type})
    response = connection.getresponse()
    data = response.read()
    if response.status >= 400:
        raise ApiError(method, path, response.status, data)
    return data
