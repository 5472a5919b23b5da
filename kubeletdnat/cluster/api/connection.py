"""One HTTP connection to the API server, with deadlines that hold."""

import contextlib
import http.client
import json
import socket
import ssl
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar
from urllib.parse import unquote

import urllib3
from urllib3 import exceptions

from chains.addresses import Destination, parse_address
from kubeletdnat import __version__
from kubeletdnat.cluster.api import tls
from kubeletdnat.cluster.api.background import in_background
from kubeletdnat.cluster.api.failures import (
    GarbledError,
    OverdueError,
    TrustError,
    UnreachableError,
    one_line,
    refusal,
)
from kubeletdnat.cluster.api.kubeconfig import RestConfig
from kubeletdnat.cluster.api.proxy import without_userinfo
from kubeletdnat.cluster.api.request import Request
from kubeletdnat.errors import ApiError

_JSON, _MERGE = "application/json", "application/merge-patch+json"
_MAX_ERROR_BODY = 1 << 20
_READ_SIZE = 1 << 16
# A server whose pod has vanished sends no reset. Its successor needs the tunnel, so we notice in 9 s.
_SOCKET_OPTIONS = [
    (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1),
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 4),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 5),
]
_TRANSPORT_ERRORS = (exceptions.HTTPError, http.client.HTTPException, OSError, ValueError)

_Result = TypeVar("_Result")

# The client says it once, in the log's own format.
warnings.filterwarnings("ignore", category=exceptions.InsecureRequestWarning)


class Connection:
    """For one thread. It connects on first use, and is of no use after an error."""

    def __init__(self, config: RestConfig, on_connect: Callable[[Destination], None]) -> None:
        self.config = config
        self._on_connect = on_connect
        self._server = without_userinfo(config.server)
        self._headers = _headers(config)
        self._manager = _pool_manager(config)
        self._pool = self._manager.connection_from_url(self._server)
        self._lock = threading.Lock()
        self._closed = False
        self._socket: socket.socket | None = None
        self._stream: urllib3.BaseHTTPResponse | None = None
        self._pool.ConnectionCls = _showing_sockets(self._pool.ConnectionCls, self._adopt)

    def fetch(self, request: Request, deadline: float) -> bytearray:
        """The whole body of a successful answer."""

        def exchange() -> bytearray:
            with self._send(request, deadline - time.monotonic()) as response:
                return _read_body(response, request.most_bytes, request)

        return self._by(deadline, request, exchange)

    def stream(self, request: Request, silence: float) -> Iterator[bytes]:
        """Wait for a successful answer to begin, and then give its body as it arrives."""
        self._stream = self._by(time.monotonic() + silence, request, lambda: self._send(request, silence))
        return self._chunks(self._stream, request)

    def hang_up(self) -> None:
        """Any thread may. It wakes whoever is reading."""
        with self._lock:
            self._closed = True
            if self._socket is not None:
                with self._socket, contextlib.suppress(OSError):
                    self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        if self._stream is not None:
            self._stream.close()
        self._pool.close()

    def _by(self, deadline: float, request: Request, work: Callable[[], _Result]) -> _Result:
        """No deadline holds without this thread: getaddrinfo has no timeout, and cannot be interrupted.

        A socket's timeout would not do for the rest either, since it starts again with each byte.
        """

        def explained() -> _Result:
            try:
                return work()
            except _TRANSPORT_ERRORS as error:  # explained here, where no error of the caller's is behind it
                raise self._explain(error, request) from None

        try:
            return in_background(explained).result(deadline - time.monotonic())
        except TimeoutError:
            raise self._explain(TimeoutError(), request) from None

    def _send(self, request: Request, patience: float) -> urllib3.BaseHTTPResponse:
        if patience <= 0:
            raise TimeoutError
        headers = self._headers.copy()
        if request.body is not None:
            headers["Content-Type"] = request.content_type or (_MERGE if request.method == "PATCH" else _JSON)
        response = self._manager.urlopen(
            request.method,
            self._server + request.target,
            redirect=False,
            headers=headers,
            body=None if request.body is None else json.dumps(request.body),
            timeout=urllib3.Timeout(connect=min(self.config.connect_timeout, patience), read=patience),
            preload_content=False,
        )
        if 200 <= response.status < 300:
            return response
        body = b""
        with response, contextlib.suppress(GarbledError, *_TRANSPORT_ERRORS):  # the code says enough
            body = bytes(_read_body(response, _MAX_ERROR_BODY, request))
        if len(token := self.config.credential.token) > 8:  # a proxy's error may repeat our headers
            body = body.replace(token.encode(), b"[token]")
        raise refusal(request.action, body, response.status, response.headers.get("Retry-After", ""))

    def _chunks(self, response: urllib3.BaseHTTPResponse, request: Request) -> Iterator[bytes]:
        try:
            while chunk := response.read1(_READ_SIZE):
                yield chunk
        except _TRANSPORT_ERRORS as error:
            raise self._explain(error, request) from None

    def _adopt(self, connected: socket.socket) -> None:
        with self._lock:
            if self._closed:  # DNS outlasted the deadline: the request must not go out after all
                connected.close()
                raise TimeoutError
            if self._socket is not None:
                self._socket.close()
            self._socket = connected.dup()  # TLS takes the original for itself
        host, port = socket.socket.getpeername(connected)[:2]  # a SOCKS socket's own names the far end
        if (address := parse_address(host)) is not None:
            self._on_connect(Destination(address, port))

    def _explain(self, error: BaseException, request: Request) -> ApiError:
        causes = _causes(error)
        root = causes[-1]
        start = f"cannot {request.action} at {self._server}"
        if self.config.proxy:
            start += f" through {without_userinfo(self.config.proxy)}"
        for cause in causes:
            if isinstance(cause, ssl.SSLCertVerificationError):
                return TrustError(f"{start}: its certificate is not trusted: {cause.verify_message}")
        # A balancer with no server behind it may also drop the SYN, or accept and hang up.
        is_unreachable = any(
            isinstance(each, exceptions.ConnectTimeoutError | ssl.SSLEOFError) for each in causes
        )
        if isinstance(root, TimeoutError):
            return (UnreachableError if is_unreachable else OverdueError)(f"{start}: no answer in time")
        if is_unreachable:
            return UnreachableError(f"{start}: {_describe(root)}")
        return ApiError(f"{start}: {_describe(root)}")


def _pool_manager(config: RestConfig) -> urllib3.PoolManager:
    options: dict[str, Any] = {"retries": False, "socket_options": _SOCKET_OPTIONS}
    if config.server.scheme == "https":
        options |= {"ssl_context": tls.context_for(config), "server_hostname": config.server_name or None}
        options["cert_reqs"] = ssl.CERT_NONE if config.insecure else ssl.CERT_REQUIRED
    if not (proxy := config.proxy):
        return urllib3.PoolManager(**options)
    if proxy.scheme.startswith("socks"):
        from urllib3.contrib.socks import SOCKSProxyManager

        return SOCKSProxyManager(f"socks5h://{proxy.netloc}", **options)  # as in Go, it resolves the name
    if proxy.username:
        login = f"{unquote(proxy.username, 'latin-1')}:{unquote(proxy.password or '', 'latin-1')}"
        options["proxy_headers"] = urllib3.make_headers(proxy_basic_auth=login)
    if proxy.scheme == "https":
        options["proxy_ssl_context"] = tls.context_for(config)
    return urllib3.ProxyManager(without_userinfo(proxy), **options)


def _headers(config: RestConfig) -> urllib3.HTTPHeaderDict:
    headers = urllib3.HTTPHeaderDict({"Accept": _JSON, "User-Agent": f"kubeletdnat/{__version__}"})
    credential = config.credential
    if credential.token:
        headers["Authorization"] = f"Bearer {credential.token}"
    elif credential.username:
        headers.update(urllib3.make_headers(basic_auth=f"{credential.username}:{credential.password}"))
    headers.extend(config.impersonation)
    return headers


def _showing_sockets(base: Any, adopt: Callable[[socket.socket], None]) -> Any:
    """A connection class that shows `adopt` its `sock` before a proxy or TLS has used it."""

    class Showing(base):  # type: ignore[misc]
        def __setattr__(self, name: str, value: Any) -> None:
            if name == "sock" and value is not None and self.sock is None:
                adopt(value)
            super().__setattr__(name, value)

    return Showing


def _read_body(response: urllib3.BaseHTTPResponse, limit: int, request: Request) -> bytearray:
    body = bytearray()
    while len(body) <= limit:
        if not (chunk := response.read(_READ_SIZE)):
            return body
        body += chunk
    raise GarbledError(f"cannot {request.action}: the answer is larger than {limit >> 20} MiB")


def _causes(error: BaseException) -> list[BaseException]:
    """The error and those behind it: urllib3's wrap the socket's."""
    causes = [error]
    while len(causes) < 10 and (cause := causes[-1].__cause__ or causes[-1].__context__):
        causes.append(cause)
    return causes


def _describe(root: BaseException) -> str:
    if isinstance(root, ssl.SSLError):
        return f"TLS failed: {root.reason or root.strerror}"
    if isinstance(root, OSError):
        return one_line(root.strerror or str(root))
    # The text of anything else may quote a header.
    return "the answer broke off, or is not HTTP"
