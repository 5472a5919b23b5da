"""The way to the API server: current settings, current credentials, and requests that end in time."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace

from chains.addresses import Destination
from kubeletdnat.cluster.api import tls
from kubeletdnat.cluster.api.connection import Connection
from kubeletdnat.cluster.api.credentials import PluginCache
from kubeletdnat.cluster.api.detour import QUESTION, Detour
from kubeletdnat.cluster.api.failures import TrustError
from kubeletdnat.cluster.api.kubeconfig import RestConfig, Source
from kubeletdnat.cluster.api.proxy import host_and_port, without_userinfo
from kubeletdnat.cluster.api.request import Request
from kubeletdnat.cluster.api.resolver import Resolver
from kubeletdnat.errors import ApiError, FailureLog, InputError

CALL_TIMEOUT = 15.0
WATCH_PLUGIN_TIMEOUT = 30.0
_QUESTION_TIMEOUT = 2.0

log = logging.getLogger(__name__)


class Client:
    """Thread-safe. Making one reads the configuration, but connects to nothing and runs no plugin."""

    def __init__(
        self, kubeconfig: str | None, context: str | None, master: str | None, server_name: str | None = None
    ) -> None:
        self._source, self._server_name = Source(kubeconfig, context, master), server_name
        self._config = self._load()
        self._failures = FailureLog("keeping the last good API configuration", server=self.server)
        self._plugins = PluginCache()
        self._detour = Detour(is_needed=self._source.is_by_service)
        self._resolver = Resolver(*self._first_hop())
        self._dialled: frozenset[Destination] = frozenset()
        if self._config.insecure:
            log.warning(
                "the API server's certificate is not checked", extra={"fields": {"server": self.server}}
            )

    @property
    def server(self) -> str:
        return without_userinfo(self._config.server)

    def endpoints(self) -> frozenset[Destination]:
        """Where our packets for the API server go. Only the first call may wait for DNS."""
        if self._resolver.name != self._first_hop():
            self._resolver = Resolver(*self._first_hop())
        return self._resolver.destinations() | self._dialled

    def call(
        self,
        method: str,
        path: str,
        *,
        query: Mapping[str, str | int] | None = None,
        body: object = None,
        content_type: str = "",
        timeout: float = CALL_TIMEOUT,
    ) -> bytes:
        """Make one request, once. `body` is a value to send as JSON."""
        with self.session() as session:
            return bytes(session.fetch(Request(method, path, query or {}, body, content_type), timeout))

    def session(self) -> closing["Session"]:
        """Requests that share a connection, under the configuration as its files now have it."""
        config = self._detour.apply(self._reload())
        return closing(Session(config, self._plugins, self._note_dialled, self._detour))

    def _load(self) -> RestConfig:
        config = self._source.read()
        config = replace(config, server_name=self._server_name or config.server_name)
        if config.server.scheme == "https":
            tls.context_for(config)  # a certificate that does not load is a broken configuration
        return config

    def _reload(self) -> RestConfig:
        """Files can be caught half rotated. The last good reading then stands."""
        try:
            self._config = self._load()
            self._failures.ended()
        except (InputError, OSError) as error:
            self._failures.failed(error)
        return self._config

    def _first_hop(self) -> tuple[str, int]:
        return host_and_port(self._config.proxy or self._config.server)

    def _note_dialled(self, peer: Destination) -> None:
        self._dialled = frozenset([peer])  # DNS may have told the connection something newer


@dataclass
class Session:
    """For one thread, and over at its first error. Every failure is an ApiError."""

    _config: RestConfig
    _plugins: PluginCache
    _on_connect: Callable[[Destination], None]
    _detour: Detour
    _connection: Connection | None = None

    def fetch(self, request: Request, timeout: float) -> bytearray:
        deadline = time.monotonic() + timeout
        with self._authenticated(deadline) as connection:
            answer = connection.fetch(request, deadline)
        if self._detour.is_stale:
            try:
                self._detour.learn(
                    connection.fetch(QUESTION, min(deadline, time.monotonic() + _QUESTION_TIMEOUT))
                )
            except ApiError:
                self.close()  # the next request connects afresh, and asks again
        return answer

    def stream(self, request: Request, silence: float) -> Iterator[bytes]:
        """The server has `silence` seconds to begin its answer, and as many for each further piece."""
        with self._authenticated(time.monotonic() + WATCH_PLUGIN_TIMEOUT) as connection:
            return connection.stream(request, silence)

    def hang_up(self) -> None:
        """From another thread: what is being read ends."""
        if connection := self._connection:
            connection.hang_up()

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    @contextmanager
    def _authenticated(self, deadline: float) -> Iterator[Connection]:
        config = self._config
        if config.plugin:
            config = replace(config, credential=self._plugins.credential(config.plugin, deadline))
        try:
            if self._connection is None or self._connection.config != config:
                self.close()
                self._connection = self._connect(config)
            yield self._connection
        except ApiError as error:
            if error.status == 401 or isinstance(error, TrustError):
                self._plugins.forget(config.credential)
            if error.status is None:
                self._detour.note_failure(config)
            raise

    def _connect(self, config: RestConfig) -> Connection:
        try:
            return Connection(config, self._on_connect)
        except InputError as error:  # a plugin's certificate is first seen here
            raise TrustError(f"the credential plugin failed: {error}") from None
        except (OSError, ValueError) as error:  # their text may quote a password
            raise ApiError(f"cannot set up a connection: {type(error).__name__}") from None
