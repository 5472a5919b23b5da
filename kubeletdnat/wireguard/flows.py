"""Carrying out each balancer's search. A flow is a port that a fixed rule leads to the balancer's."""

import contextlib
import logging
import math
import random
import socket
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from chains.addresses import SOCKET_FAMILY, Destination, Network
from kubeletdnat.config import Config
from kubeletdnat.plan.desired import Desired
from kubeletdnat.plan.topology import Peer
from kubeletdnat.wireguard import wg
from kubeletdnat.wireguard.search import GATEWAY_PACE, NODE_PACE, Orders, Search

_Addresses = tuple[Destination, ...]  # of one balancer

log = logging.getLogger(__name__)


class Heard(NamedTuple):
    """The keys of replicas."""

    found: frozenset[str] = frozenset()
    lost: frozenset[str] = frozenset()  # for so long that they have no stream with us


class Flows:
    def __init__(self, config: Config) -> None:
        self.heard = Heard()
        self._interface, self._dice = config.interface, random.Random()
        self._pace = NODE_PACE if config.role.has_node else GATEWAY_PACE
        self._searches: dict[_Addresses, Search] = {}
        self._own_flows: dict[str, Destination] = {}  # of the replicas that are missing
        self._opened = self._dice.getrandbits(16)  # conntrack may remember the flows of an earlier process

    @property
    def is_hopeful(self) -> bool:
        return any(search.is_hopeful for search in self._searches.values())

    def tend(self, written: Mapping[str, Peer], ruled: Desired, now: float) -> float:
        """For the peers that are `written`, and whose balancers have rules. Returns when to look again."""
        behind: dict[_Addresses, dict[str, Peer]] = defaultdict(dict)
        for key, balancers in ((each.key, each.balancers) for each in ruled.balanced):
            if (peer := written.get(key)) and peer.balancers == balancers:
                behind[balancers][key] = peer
        self._searches = {each: self._searches.get(each) or Search(self._pace, self._dice) for each in behind}
        self._own_flows = {key: flow for key, flow in self._own_flows.items() if key in written}
        received, look_at = wg.received(self._interface) if behind else {}, math.inf
        for addresses, peers in behind.items():
            orders = self._searches[addresses].step({key: received.get(key, 0) for key in peers}, now)
            _tell(orders, peers)
            self._offer(orders, peers, addresses, ruled)
            for key in orders.nudge:
                nudge(peers[key].allowed, self._interface)
            look_at = min(look_at, orders.look_at)
        searches = self._searches.values()
        self.heard = Heard(
            frozenset(key for each in searches for key in each.found),
            frozenset(key for each in searches for key in each.lost),
        )
        return look_at

    def _offer(self, orders: Orders, peers: Mapping[str, Peer], to: _Addresses, desired: Desired) -> None:
        for key in orders.found:
            self._own_flows.pop(key, None)
        if unknown := set(orders.on_own_flow) - self._own_flows.keys():
            self._own_flows |= wg.endpoints(self._interface, unknown)
        flows = {key: self._own_flows[key] for key in orders.on_own_flow if key in self._own_flows}
        if orders.on_fresh_flow:
            self._opened += 1
            end = self._dice.choice(to)
            (ports,) = (each.ports for each in desired.frame.balancers if each.endpoint == end)
            fresh = Destination(end.address, ports[self._opened % len(ports)])
            # A router gives the flow to the first that it knows, which must not always be a dead one.
            flows |= dict.fromkeys(self._dice.sample(orders.on_fresh_flow, len(orders.on_fresh_flow)), fresh)
        wg.replace_peers(self._interface, [wg.Setting(key, peers[key].allowed, flows[key]) for key in flows])


def _tell(orders: Orders, peers: Mapping[str, Peer]) -> None:
    for key, tries in orders.found.items():
        log.info("found a replica", extra={"fields": {"replica": peers[key].name, "tries": tries}})
    for key in orders.overdue:
        fields = {"replica": peers[key].name, "endpoint": ",".join(map(str, peers[key].balancers))}
        log.warning("no flow reaches a replica; still trying", extra={"fields": fields})


def nudge(allowed: Iterable[Network], interface: str) -> None:
    """Nothing takes this packet, but the peer's WireGuard counts and acknowledges it."""
    for prefix in sorted(allowed, key=str)[:1]:
        with (
            contextlib.suppress(OSError),
            socket.socket(SOCKET_FAMILY[prefix.version], socket.SOCK_DGRAM) as udp,
        ):
            udp.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, interface.encode())
            udp.sendto(b"", socket.MSG_DONTWAIT, (str(prefix.network_address), 9))
