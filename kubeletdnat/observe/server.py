"""/metrics, /healthz and /readyz.

The stock servers put no bound on clients, time or bytes. We do, and rest between clients, so whatever
a scraper does, it takes little of the interpreter's time.
"""

import logging
import re
import socket
import threading
import time
from contextlib import suppress
from http import HTTPStatus

from prometheus_client import CollectorRegistry, generate_latest

from kubeletdnat.errors import InputError
from kubeletdnat.observe.health import Health

_MOST_CLIENTS = 64
_MOST_REQUEST_BYTES = 16384
_CLIENT_SECONDS = 10.0
_REST_AFTER_ACCEPT = 0.002
_REST_PER_SECOND_OF_WORK = 20

log = logging.getLogger(__name__)


def listen(host: str, port: int) -> socket.socket:
    is_dual = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual or ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, dualstack_ipv6=is_dual)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (")[0]
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        raise InputError(f"cannot listen on {address}: {cause}; choose another --metrics-address") from None


class Server:
    def __init__(self, listener: socket.socket, registry: CollectorRegistry, health: Health) -> None:
        self._listener, self._registry, self._health = listener, registry, health
        self._rendering = threading.Lock()
        self._metrics = b"", b""
        self._rendered_at = self._rested_at = 0.0

    def run(self) -> None:
        clients: list[socket.socket] = []
        while True:
            # Having no descriptor or thread to spare passes, and must not end the sidecar.
            with suppress(OSError, RuntimeError):
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[client], daemon=True).start()
                clients = [each for each in (*clients, client) if each.fileno() >= 0]
                if len(clients) > _MOST_CLIENTS:  # idle ones must not lock the kubelet's probe out
                    clients.pop(0).shutdown(socket.SHUT_RDWR)
            time.sleep(_REST_AFTER_ACCEPT)

    def _serve(self, client: socket.socket) -> None:
        deadline, head = time.monotonic() + _CLIENT_SECONDS, b""
        with client, suppress(OSError):
            while not re.search(rb"\n\r?\n", head):
                time.sleep(0.1 if head else 0)  # or we would wake for each byte
                client.settimeout(max(0, deadline - time.monotonic()))
                head += (piece := client.recv(_MOST_REQUEST_BYTES))
                if not piece or len(head) > _MOST_REQUEST_BYTES or time.monotonic() > deadline:
                    return
            header, body = self._answer(head)
            client.settimeout(max(0, deadline - time.monotonic()))
            client.sendall(header if head.startswith(b"HEAD ") else header + body)

    def _answer(self, head: bytes) -> tuple[bytes, bytes]:
        match re.split(rb"[ ?]", head, maxsplit=2):
            case [b"GET" | b"HEAD", b"/metrics", _]:
                return self._render()
            case [b"GET" | b"HEAD", b"/healthz", _]:
                fault = ", ".join(f"the {loop} loop is stuck" for loop in self._health.stuck())
            case [b"GET" | b"HEAD", b"/readyz", _]:
                fault = self._health.why_unready()
            case [b"GET" | b"HEAD", *_]:
                return _response(404, b"try /metrics, /healthz or /readyz\n")
            case _:
                return _response(405, b"only GET\n")
        return _response(503, f"{fault}\n".encode()) if fault else _response(200, b"ok\n")

    def _render(self) -> tuple[bytes, bytes]:
        """All who wait share the next rendering, so a flood does not make a queue for Prometheus."""
        asked_at = time.monotonic()
        with self._rendering:
            if self._rendered_at < asked_at:
                time.sleep(max(0.0, self._rested_at - time.monotonic()))
                began = time.thread_time()
                try:
                    self._metrics = _response(
                        200, generate_latest(self._registry), "text/plain; version=0.0.4"
                    )
                except Exception:
                    log.exception("cannot render the metrics")
                    self._metrics = _response(500, b"see the log\n")
                self._rendered_at = time.monotonic()
                self._rested_at = self._rendered_at + (time.thread_time() - began) * _REST_PER_SECOND_OF_WORK
            return self._metrics


def _response(status: int, body: bytes, media_type: str = "text/plain") -> tuple[bytes, bytes]:
    header = (
        f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nContent-Type: {media_type}; charset=utf-8\r\n"
        f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
    )
    return header.encode(), body
