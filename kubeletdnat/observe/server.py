"""/metrics, /healthz and /readyz.

Clients are bounded in number, time and bytes, and we rest between them. So whatever a scraper does,
it holds no lock of the controller's and takes little of the interpreter's time.
"""

import contextlib
import io
import logging
import socket
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from prometheus_client import CollectorRegistry, make_wsgi_app

from kubeletdnat.errors import InputError
from kubeletdnat.observe.health import Health

_MOST_CLIENTS = 64
_MOST_REQUEST_BYTES = 16384
_CLIENT_SECONDS = 10.0
_REST_AFTER_ACCEPT = 0.002
_REST_PER_SECOND_OF_WORK = 20

Answer = tuple[int, list[tuple[str, str]], bytes]

log = logging.getLogger(__name__)


def listen(host: str, port: int) -> socket.socket:
    try:
        if not host and socket.has_dualstack_ipv6():
            return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (")[0]
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        raise InputError(f"cannot listen on {address}: {cause}; choose another --metrics-address") from None


class Server(ThreadingHTTPServer):
    def __init__(self, listener: socket.socket, registry: CollectorRegistry, health: Health) -> None:
        super().__init__(("", 0), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket, self._app, self._health = listener, make_wsgi_app(registry), health
        self._deadlines: dict[socket.socket, float] = {}  # oldest first
        self._rendering = threading.Lock()
        self._rested_at = self._rendered_at = 0.0
        self._metrics = _plain(503, "not rendered yet")

    def run(self) -> None:
        while True:
            self.timeout = 1 if self._deadlines else None
            self.handle_request()
            # The oldest makes room, so that idle connections cannot lock the kubelet's probe out.
            for client, deadline in self._deadlines.copy().items():
                if len(self._deadlines) > _MOST_CLIENTS or deadline < time.monotonic():
                    self._deadlines.pop(client, None)
                    with contextlib.suppress(OSError):
                        client.shutdown(socket.SHUT_RDWR)
            time.sleep(_REST_AFTER_ACCEPT)

    def process_request(self, request: Any, client_address: Any) -> None:
        self._deadlines[request] = time.monotonic() + _CLIENT_SECONDS
        super().process_request(request, client_address)

    def close_request(self, request: Any) -> None:
        self._deadlines.pop(request, None)
        request.close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):
            log.exception("cannot answer a request")

    def answer(self, path: str) -> Answer:
        if path == "/metrics":
            return self._render()
        if path == "/healthz":
            fault = ", ".join(f"the {loop} loop is stuck" for loop in self._health.stuck())
        elif path == "/readyz":
            fault = self._health.why_unready()
        else:
            return _plain(404, "try /metrics, /healthz or /readyz")
        return _plain(503, fault) if fault else _plain(200, "ok")

    def _render(self) -> Answer:
        """All who wait share the next rendering, so a flood does not make a queue for Prometheus."""
        asked_at = time.monotonic()
        with self._rendering:
            if self._rendered_at < asked_at:
                time.sleep(max(0.0, self._rested_at - time.monotonic()))
                began, headers = time.thread_time(), list[tuple[str, str]]()
                try:
                    request = {"REQUEST_METHOD": "GET", "PATH_INFO": "/metrics"}
                    self._metrics = 200, headers, b"".join(self._app(request, lambda _, h: headers.extend(h)))
                except Exception:
                    log.exception("cannot render the metrics")
                    self._metrics = _plain(500, "see the log")
                self._rendered_at = time.monotonic()
                self._rested_at = self._rendered_at + (time.thread_time() - began) * _REST_PER_SECOND_OF_WORK
            return self._metrics


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: Server

    def handle(self) -> None:
        """Left to itself, the parser would take 6 MiB from each client, and wake for each byte."""
        head = b""
        while b"\r\n\r\n" not in head and b"\n\n" not in head:
            time.sleep(0.1 if head else 0)
            head += (piece := self.connection.recv(_MOST_REQUEST_BYTES))
            if not piece or len(head) > _MOST_REQUEST_BYTES:
                return
        with self.rfile:
            self.rfile = io.BytesIO(head)
        self.handle_one_request()

    def do_GET(self) -> None:
        is_read = self.command in ("GET", "HEAD")
        status, headers, body = (
            self.server.answer(self.path.partition("?")[0]) if is_read else _plain(405, "only GET")
        )
        self.send_response_only(status)
        for header in (*headers, ("Content-Length", str(len(body))), ("Connection", "close")):
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_OPTIONS = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        """A client must not be able to fill our log."""


def _plain(status: int, text: str) -> Answer:
    return status, [("Content-Type", "text/plain; charset=utf-8")], f"{text}\n".encode()
