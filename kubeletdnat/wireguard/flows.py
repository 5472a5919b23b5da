"""Finding each replica behind a balancer.

The balancer picks a replica for each UDP flow, and only the right one answers our handshake. So we try
one flow after another. A flow is a port that a fixed rule leads to the balancer's.
"""

import contextlib
import logging
import math
import random
import socket
from collections.abc import Iterable
from dataclasses import dataclass

from chains.addresses import SOCKET_FAMILY, Destination, Network
from chains.ruleset import Balancer
from kubeletdnat.plan.desired import Desired
from kubeletdnat.plan.topology import Peer
from kubeletdnat.wireguard import wg

# The pause after a try is also the time that its answer has. It grows, which lets in a distant replica.
_FIRST_PAUSE, _GROWTH = 0.08, 1.1
TRIES_WORTH_A_WARNING = 30
# WireGuard answers any packet within ten seconds, if only with a keepalive.
_PATIENCE, _NUDGE_PERIOD = 16.0, 2.5
# A replica's checks reach a gateway four times a second.
_PATIENCE_WITH_CHECKS, _STREAK_OF_CHECKS = 1.2, 2

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pace:
    look_period: float
    longest_pause: float
    expects_checks: bool


GATEWAY_PACE = Pace(0.4, 1.0, expects_checks=True)
# There may be thousands of nodes, each with thousands of peers to read.
NODE_PACE = Pace(_NUDGE_PERIOD, 5.0, expects_checks=False)


@dataclass
class Search:
    """What we know of one replica's flow. No I/O."""

    pace: Pace
    heard_at: float = -math.inf
    received: int = 0
    streak: int = _STREAK_OF_CHECKS  # how often it was heard again soon, since its checks last stopped
    tries: int = 0  # since it was last heard
    next_try: float = 0.0

    def note(self, received: int, now: float) -> bool:
        """Takes the bytes that the interface has received from it. Returns whether there are new ones."""
        is_heard, self.received = received > self.received, received
        if is_heard:
            if self.tries == 1 and self.heard_at > -math.inf:
                self.streak = 0  # the flow was good, so its checks have stopped
            elif self.tries:
                self.streak = _STREAK_OF_CHECKS
            else:
                self.streak += now - self.heard_at < _PATIENCE_WITH_CHECKS
            is_checking = self.pace.expects_checks and self.streak >= _STREAK_OF_CHECKS
            self.heard_at, self.tries = now, 0
            self.next_try = now + (_PATIENCE_WITH_CHECKS if is_checking else _PATIENCE)
        return is_heard

    def begin_try(self, now: float) -> bool:
        """Returns whether to try the flow that it has: perhaps only its controller has stopped."""
        keeps_flow = not self.tries and self.heard_at > -math.inf
        pause = min(_FIRST_PAUSE * _GROWTH ** min(self.tries, 100), self.pace.longest_pause)
        self.next_try = now + (max(pause, self.pace.look_period) if keeps_flow else pause)
        self.tries, self.received = self.tries + 1, 0
        return keeps_flow


class Flows:
    def __init__(self, interface: str, pace: Pace) -> None:
        self._interface, self._pace = interface, pace
        self._searches: dict[str, Search] = {}
        self._ports_used = random.getrandbits(16)  # conntrack may remember the flows of an earlier process
        self._next_nudge = 0.0

    @property
    def is_hopeful(self) -> bool:
        """Whether some search is young enough to be worth waiting for."""
        return any(0 < search.tries < TRIES_WORTH_A_WARNING for search in self._searches.values())

    @property
    def found(self) -> frozenset[str]:
        return frozenset(key for key, search in self._searches.items() if search.received)

    def tend(self, desired: Desired, now: float) -> float:
        """Try a flow for each replica that is silent. Returns when to look again."""
        peers, known = desired.balanced, self._searches
        self._searches = {peer.key: known.get(peer.key) or Search(self._pace) for peer in peers}
        if not peers:
            return math.inf
        received = wg.received(self._interface)
        for peer in peers:
            search = self._searches[peer.key]
            tries = search.tries
            if search.note(received.get(peer.key, 0), now) and tries:
                log.info("found a replica", extra={"fields": {"replica": peer.name, "tries": tries}})
        if silent := [peer for peer in peers if self._searches[peer.key].next_try <= now]:
            self._try(silent, {each.endpoint: each for each in desired.frame.balancers}, now)
        if self._next_nudge <= now:
            self._next_nudge = now + _NUDGE_PERIOD
            for peer in peers:
                if now - _PATIENCE < self._searches[peer.key].heard_at < now - self._pace.look_period / 2:
                    nudge(peer.allowed, self._interface)
        return min(now + self._pace.look_period, *(each.next_try for each in self._searches.values()))

    def _try(self, peers: list[Peer], balancers: dict[Destination, Balancer], now: float) -> None:
        kept = {peer.key for peer in peers if self._searches[peer.key].begin_try(now)}
        endpoints = wg.endpoints(self._interface, kept) if kept else {}
        for peer in peers:
            if peer.balancer and peer.key not in endpoints:
                self._ports_used += 1
                ports = balancers[peer.balancer].ports
                endpoints[peer.key] = Destination(peer.balancer.address, ports[self._ports_used % len(ports)])
            if self._searches[peer.key].tries == TRIES_WORTH_A_WARNING:
                fields = {
                    "replica": peer.name,
                    "endpoint": str(peer.balancer),
                    "tries": TRIES_WORTH_A_WARNING,
                }
                log.warning("no flow reaches a replica; still trying", extra={"fields": fields})
        wg.replace_peers(self._interface, [wg.Setting(p.key, p.allowed, endpoints[p.key]) for p in peers])


def nudge(allowed: Iterable[Network], interface: str) -> None:
    """Nothing takes this packet, but the peer's WireGuard counts and acknowledges it."""
    for prefix in sorted(allowed, key=str)[:1]:
        with (
            contextlib.suppress(OSError),
            socket.socket(SOCKET_FAMILY[prefix.version], socket.SOCK_DGRAM) as udp,
        ):
            udp.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, interface.encode())
            udp.sendto(b"", socket.MSG_DONTWAIT, (str(prefix.network_address), 9))
