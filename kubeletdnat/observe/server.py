"""/metrics, /healthz and /readyz.

One thread serves every client, each with a deadline, and rests between them. So whatever a scraper
does, it holds no lock of ours and takes little of the interpreter's time.
"""

import asyncio
import contextlib
import logging
import socket
import time
from http import HTTPStatus

from prometheus_client import CollectorRegistry, generate_latest

from kubeletdnat.errors import InputError
from kubeletdnat.observe.health import Health

_MOST_CLIENTS = 64
_MOST_REQUEST_BYTES = 16384
_CLIENT_SECONDS = 10.0
_REST_AFTER_ACCEPT = 0.002
_REST_PER_SECOND_OF_WORK = 20
_PLAIN = "text/plain; charset=utf-8"
_EXPOSITION = "text/plain; version=0.0.4; charset=utf-8"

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


class Server:
    def __init__(self, listener: socket.socket, registry: CollectorRegistry, health: Health) -> None:
        self._listener, self._registry, self._health = listener, registry, health
        self._clients: dict[asyncio.Task[None], None] = {}  # oldest first
        self._rendering = asyncio.Lock()
        self._rested_at = self._rendered_at = 0.0
        self._body = b""

    def run(self) -> None:
        asyncio.run(self._accept())

    async def _accept(self) -> None:
        self._listener.setblocking(False)
        while True:
            with contextlib.suppress(OSError):
                connection, _ = await asyncio.get_running_loop().sock_accept(self._listener)
                # The oldest makes room, so that idle connections cannot lock the kubelet's probe out.
                if len(self._clients) >= _MOST_CLIENTS:
                    next(iter(self._clients)).cancel()
                task = asyncio.create_task(self._serve(connection))
                self._clients[task] = None
                task.add_done_callback(self._clients.pop)
            await asyncio.sleep(_REST_AFTER_ACCEPT)

    async def _serve(self, connection: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        with connection, contextlib.suppress(OSError):  # TimeoutError is one
            async with asyncio.timeout(_CLIENT_SECONDS):
                request = b""
                while b"\r\n\r\n" not in request and b"\n\n" not in request:
                    if request:
                        await asyncio.sleep(0.1)  # a client that drips must not wake us for each byte
                    piece = await loop.sock_recv(connection, _MOST_REQUEST_BYTES)
                    request += piece
                    if not piece or len(request) > _MOST_REQUEST_BYTES:
                        return
                method, target, *_ = [*request.split(maxsplit=2), b"", b""]
                status, content_type, body = await self._answer(method, target.partition(b"?")[0])
                head = (
                    f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: {content_type}\r\n"
                    f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
                )
                await loop.sock_sendall(connection, head.encode() + (b"" if method == b"HEAD" else body))

    async def _answer(self, method: bytes, path: bytes) -> tuple[HTTPStatus, str, bytes]:
        if method not in (b"GET", b"HEAD"):
            return HTTPStatus.METHOD_NOT_ALLOWED, _PLAIN, b"only GET\n"
        if path == b"/metrics":
            try:
                return HTTPStatus.OK, _EXPOSITION, await self._render()
            except Exception:  # asyncio would hide it
                log.exception("cannot render the metrics")
                return HTTPStatus.INTERNAL_SERVER_ERROR, _PLAIN, b"see the log\n"
        if path == b"/healthz":
            fault = ", ".join(f"the {loop} loop is stuck" for loop in self._health.stuck())
        elif path == b"/readyz":
            fault = "" if self._health.is_ready else "no good round yet"
        else:
            return HTTPStatus.NOT_FOUND, _PLAIN, b"try /metrics, /healthz or /readyz\n"
        return (
            HTTPStatus.SERVICE_UNAVAILABLE if fault else HTTPStatus.OK,
            _PLAIN,
            f"{fault or 'ok'}\n".encode(),
        )

    async def _render(self) -> bytes:
        """All who wait share the next rendering, so a flood does not make a queue for Prometheus."""
        asked_at = time.monotonic()
        async with self._rendering:
            if self._rendered_at < asked_at:
                await asyncio.sleep(self._rested_at - time.monotonic())
                began = time.thread_time()
                self._body = generate_latest(self._registry)
                self._rendered_at = time.monotonic()
                self._rested_at = self._rendered_at + (time.thread_time() - began) * _REST_PER_SECOND_OF_WORK
            return self._body
