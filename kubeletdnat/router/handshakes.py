"""Telling whom a WireGuard handshake calls, with no secret and no I/O.

Its `mac1` is a hash that is keyed by the public key of the callee. So we try each key.
"""

import base64
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from enum import StrEnum
from hashlib import blake2s
from itertools import chain, islice

from chains.addresses import Address
from kubeletdnat.plan.seed import INITIATION, Sidecar

_MAC1 = slice(116, 132)
# In each window, so long for searches of all keys: in all, and for one source.
_WINDOW, _BUDGET, _SOURCE_BUDGET = 0.05, 0.03, 0.015
# Whatever the load, we try so many of the newest keys, and of the control plane that the source last called.
# So no flood keeps a new replica out, and a gateway pays for one search.
_LIKELY, _MOST_SOURCES = 16, 8192


class Result(StrEnum):
    ROUTED = "routed"
    REPEATED = "repeated"  # its flow has a replica already
    UNKNOWN = "unknown"
    SHED = "shed"
    FAILED = "failed"


def is_initiation(packet: bytes) -> bool:
    return len(packet) == INITIATION.size and packet.startswith(INITIATION.opening)


class Matcher:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._holders: Mapping[str, Sidecar] = {}
        self._macs: dict[str, blake2s] = {}  # the newest first
        self._by_control_plane: dict[str, dict[str, blake2s]] = {}
        self._last_called: dict[bytes, str] = {}  # by source, the longest ago first
        self._window_ends = 0.0
        self._spent: dict[bytes, float] = defaultdict(float)  # by source, and under b"" in all

    def follow(self, holders: Mapping[str, Sidecar]) -> None:
        if holders is not self._holders:
            self._holders, self._by_control_plane = holders, {}
            self._macs = {key: self._macs.get(key) or _mac1_of(key) for key in reversed([*holders])}
            for key, mac in self._macs.items():
                self._by_control_plane.setdefault(holders[key].pod.control_plane, {})[key] = mac

    def find(self, packet: bytes, source: Address, *, may_search: bool = True) -> Sidecar | Result:
        """The callee, or else UNKNOWN or SHED."""
        if not is_initiation(packet):
            return Result.UNKNOWN
        network = source.packed[:8]  # one subscriber has a whole /64
        siblings = self._by_control_plane.get(self._last_called.get(network, ""), {})
        found = self._try(
            packet, chain(islice(siblings.items(), _LIKELY), islice(self._macs.items(), _LIKELY))
        )
        if not found and len(self._macs) > _LIKELY:
            if not (may_search and self._has_time_for(network)):
                return Result.SHED
            found = self._search(packet, network)
        if found:
            self._remember(network, found)
        return found or Result.UNKNOWN

    def _has_time_for(self, network: bytes) -> bool:
        if (now := self._clock()) >= self._window_ends:
            self._window_ends, self._spent = now + _WINDOW, defaultdict(float)
        return self._spent[b""] < _BUDGET and self._spent[network] < _SOURCE_BUDGET

    def _search(self, packet: bytes, network: bytes) -> Sidecar | None:
        began, found = self._clock(), self._try(packet, self._macs.items())
        seconds = self._clock() - began
        for payer in (b"", network):
            self._spent[payer] += seconds
        return found

    def _try(self, packet: bytes, macs: Iterable[tuple[str, blake2s]]) -> Sidecar | None:
        hashed, mac1 = packet[: _MAC1.start], packet[_MAC1]
        for key, keyed in macs:
            mac = keyed.copy()
            mac.update(hashed)
            if mac.digest() == mac1:
                return self._holders[key]
        return None

    def _remember(self, network: bytes, callee: Sidecar) -> None:
        self._last_called.pop(network, None)
        self._last_called[network] = callee.pod.control_plane
        if len(self._last_called) > _MOST_SOURCES:
            del self._last_called[next(iter(self._last_called))]


def _mac1_of(key: str) -> blake2s:
    return blake2s(key=blake2s(b"mac1----" + base64.b64decode(key)).digest(), digest_size=16)
