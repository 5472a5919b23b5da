"""Another egress selector for an API server: the real Konnectivity, or a proxy that stands in for it."""

import json
import select
import socket
import socketserver
import threading
from contextlib import suppress
from pathlib import Path

from .host import Host
from .pki import Authority

AGENT_PORT = 8132
_SOCKET = "/run/konnectivity.sock"


class Konnectivity:
    """In gRPC mode over a Unix socket, with its default settings. The agent calls the server at `address`."""

    def __init__(self, folder: Path, near: Host, far: Host, address: str, authority: Authority) -> None:
        serving, client = authority.issue("proxy", hosts=[address]), authority.issue("agent")
        self.server = near.spawn(
            folder / "proxy-server",
            *(f"--uds-name={_SOCKET}", "--mode=grpc", "--server-port=0", f"--agent-port={AGENT_PORT}"),
            *(f"--cluster-cert={serving.certificate}", f"--cluster-key={serving.key}"),
            f"--cluster-ca-cert={authority.certificate}",
        )
        self.agent = far.spawn(
            folder / "proxy-agent",
            *(f"--proxy-server-host={address}", f"--proxy-server-port={AGENT_PORT}"),
            *(f"--agent-cert={client.certificate}", f"--agent-key={client.key}"),
            f"--ca-cert={authority.certificate}",
        )
        self.selector = _write_selector(near, "GRPC")

    def close(self) -> None:
        self.agent.kill()
        self.server.kill()


class StandIn:
    """Takes CONNECT in one host and dials from the other, in threads of this process."""

    def __init__(self, near: Host, far: Host) -> None:
        near.file(_SOCKET).unlink(missing_ok=True)
        with near.namespaces.network():
            self._server = _Server(str(near.file(_SOCKET)), _Handler)
        self._server.far = far
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        self.selector = _write_selector(near, "HTTPConnect")

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()


class _Server(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = 256  # a full queue fails Go's dial at once


class _Handler(socketserver.BaseRequestHandler):
    def handle(self) -> None:
        address, _, port = self.request.recv(4096).split()[1].decode().rpartition(":")
        with suppress(OSError), self.server.far.dial(address, int(port)) as far:
            self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            other: dict[socket.socket, socket.socket] = {self.request: far, far: self.request}
            while (ready := select.select(other, [], [], 60)[0]) and (data := ready[0].recv(65536)):
                other[ready[0]].sendall(data)


def _write_selector(host: Host, protocol: str) -> Path:
    connection = {"proxyProtocol": protocol, "transport": {"uds": {"udsName": _SOCKET}}}
    selector = {
        "apiVersion": "apiserver.k8s.io/v1beta1",
        "kind": "EgressSelectorConfiguration",
        "egressSelections": [{"name": "cluster", "connection": connection}],
    }
    (path := host.directory / "konnectivity.json").write_text(json.dumps(selector))
    return path
