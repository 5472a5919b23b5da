"""A pod's second way to the API server, for when the Service `kubernetes` has no endpoint.

The last API server to stop empties that Service. Its successor fills it again by a write that webhooks judge,
and those are reached by the tunnel. So the tunnel must not depend on the Service.
"""

import math
import time
from dataclasses import replace
from urllib.parse import SplitResult

import msgspec

from chains.addresses import split_host_port
from kubeletdnat.cluster.api.failures import decode_or
from kubeletdnat.cluster.api.kubeconfig import RestConfig
from kubeletdnat.cluster.api.request import Request

QUESTION = Request("GET", "/api")  # which every account may ask
_REFRESH = 600.0
_CONNECT_TIMEOUT = 3.0  # kube-proxy refuses by ICMP, which is rate-limited, so most tries get no answer


class _Address(msgspec.Struct, rename="camel"):
    server_address: str


class _Versions(msgspec.Struct):
    addresses: list[_Address] = msgspec.field(name="serverAddressByClientCIDRs")


class Detour:
    """By the address that the server advertises. Whichever way has just failed, we try the other next."""

    def __init__(self, *, is_needed: bool) -> None:
        self._server: SplitResult | None = None
        self._is_taken = False
        self._ask_at = -math.inf if is_needed else math.inf

    @property
    def is_stale(self) -> bool:
        return time.monotonic() > self._ask_at

    def learn(self, answer: bytes | bytearray) -> None:
        self._ask_at = time.monotonic() + _REFRESH
        addresses = decode_or(_Versions([]), answer).addresses
        if addresses and split_host_port(addresses[0].server_address):
            self._server = SplitResult("https", addresses[0].server_address, "", "", "")

    def apply(self, config: RestConfig) -> RestConfig:
        """The certificate must still be the Service's, so the token reaches nobody else."""
        if not self._server:
            return config
        config = replace(config, connect_timeout=_CONNECT_TIMEOUT)
        if not self._is_taken:
            return config
        return replace(
            config, server=self._server, server_name=config.server_name or config.server.hostname or ""
        )

    def note_failure(self, config: RestConfig) -> None:
        self._is_taken = config.server != self._server
