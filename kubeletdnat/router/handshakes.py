"""Telling whom a WireGuard handshake calls, with no secret and no I/O.

Its `mac1` is a hash that is keyed by the public key of the callee. So we try each key.
"""

import base64
from collections import defaultdict
from collections.abc import Callable, Mapping
from enum import StrEnum
from hashlib import blake2s

from chains.addresses import Address
from kubeletdnat.plan.seed import INITIATION, Sidecar

_MAC1 = slice(116, 132)
# In each window, so long for searches of all keys: in all, and for one source.
_WINDOW, _BUDGET, _SOURCE_BUDGET = 0.05, 0.03, 0.015
# These are tried whatever the load, so that no flood keeps a new replica out.
_NEWEST = 16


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
        self._window_ends = 0.0
        self._spent: dict[bytes, float] = defaultdict(float)  # by source, and under b"" in all

    def follow(self, holders: Mapping[str, Sidecar]) -> None:
        if holders is not self._holders:
            self._holders = holders
            self._macs = {key: self._macs.get(key) or _mac1_of(key) for key in reversed([*holders])}

    def find(self, packet: bytes, source: Address) -> Sidecar | Result:
        """The callee, or else UNKNOWN or SHED."""
        if not is_initiation(packet):
            return Result.UNKNOWN
        if (began := self._clock()) >= self._window_ends:
            self._window_ends, self._spent = began + _WINDOW, defaultdict(float)
        network = source.packed[:8]  # one subscriber has a whole /64
        if self._spent[b""] >= _BUDGET or self._spent[network] >= _SOURCE_BUDGET:
            return self._search(packet, _NEWEST) or Result.SHED
        found, seconds = self._search(packet, len(self._macs)), self._clock() - began
        for payer in (b"", network):
            self._spent[payer] += seconds
        return found or Result.UNKNOWN

    def _search(self, packet: bytes, most: int) -> Sidecar | None:
        hashed, mac1 = packet[: _MAC1.start], packet[_MAC1]
        for _, (key, keyed) in zip(range(most), self._macs.items(), strict=False):
            mac = keyed.copy()
            mac.update(hashed)
            if mac.digest() == mac1:
                return self._holders[key]
        return None


def _mac1_of(key: str) -> blake2s:
    return blake2s(key=blake2s(b"mac1----" + base64.b64decode(key)).digest(), digest_size=16)
