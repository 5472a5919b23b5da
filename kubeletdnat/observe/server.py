"""/metrics, /healthz and /readyz.

The stock servers put no bound on clients, time or bytes. We do, and rest between clients, so whatever
a scraper does, it takes little of the interpreter's time.
"""

import re
import socket
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from http import HTTPStatus

from kubeletdnat.errors import InputError

_MOST_CLIENTS = 64
_MOST_REQUEST_BYTES = 16384
_CLIENT_SECONDS = 10.0
_REST_AFTER_ACCEPT = 0.002

Pages = Mapping[str, Callable[[], tuple[int, str]]]  # by path, what gives a status and a text


def listen(host: str, port: int, flag: str = "--metrics-address") -> socket.socket:
    is_dual = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual or ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, dualstack_ipv6=is_dual)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (")[0]
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        raise InputError(f"cannot listen on {address}: {cause}; choose another {flag}") from None


def serve(listener: socket.socket, pages: Pages) -> None:
    clients: list[socket.socket] = []
    while True:
        # Having no descriptor or thread to spare passes, and must not end the sidecar.
        with suppress(OSError, RuntimeError):
            client, _ = listener.accept()
            threading.Thread(target=_converse, args=[client, pages], daemon=True).start()
            clients = [each for each in (*clients, client) if each.fileno() >= 0]
            if len(clients) > _MOST_CLIENTS:  # idle ones must not lock the kubelet's probe out
                clients.pop(0).shutdown(socket.SHUT_RDWR)
        time.sleep(_REST_AFTER_ACCEPT)


def _converse(client: socket.socket, pages: Pages) -> None:
    deadline, head = time.monotonic() + _CLIENT_SECONDS, b""
    with client, suppress(OSError):
        while not re.search(rb"\n\r?\n", head):
            time.sleep(0.1 if head else 0)  # or we would wake for each byte
            client.settimeout(max(0, deadline - time.monotonic()))
            head += (piece := client.recv(_MOST_REQUEST_BYTES))
            if not piece or len(head) > _MOST_REQUEST_BYTES or time.monotonic() > deadline:
                return
        response = _respond(head.decode("latin-1"), pages)
        client.settimeout(max(0, deadline - time.monotonic()))
        client.sendall(response)


def _respond(head: str, pages: Pages) -> bytes:
    method, _, rest = head.partition(" ")
    path = re.split("[ ?]", rest, maxsplit=1)[0]
    if method not in ("GET", "HEAD"):
        status, text = 405, "only GET\n"
    else:
        status, text = pages[path]() if path in pages else (404, "try /metrics, /healthz or /readyz\n")
    media_type = "text/plain; version=0.0.4" if (path, status) == ("/metrics", 200) else "text/plain"
    header = (
        f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nContent-Type: {media_type}; charset=utf-8\r\n"
        f"Content-Length: {len(text.encode())}\r\nConnection: close\r\n\r\n"
    )
    return (header if method == "HEAD" else header + text).encode()
