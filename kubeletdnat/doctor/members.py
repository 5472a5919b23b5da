"""Replicas and gateways, as their Leases and our interface show them."""

from typing import NamedTuple

from chains.addresses import Destination
from kubeletdnat.cluster.api.failures import one_line
from kubeletdnat.cluster.member import Member
from kubeletdnat.plan.gateways import GatewayPeer, Lane
from kubeletdnat.plan.topology import NOWHERE, Peer
from kubeletdnat.wireguard import wg


class SeenGateway(NamedTuple):
    """As a replica sees it."""

    peer: GatewayPeer
    lease: Member
    state: str
    is_answering: bool
    is_in_use: bool
    round_trip: float | None
    lanes: list[Lane]
    is_draining: bool
    misses: str  # something that another gateway reaches

    @property
    def trouble(self) -> str:
        return one_line(self.lease.report.trouble)

    def __str__(self) -> str:
        return _named(self.peer.name, self.peer.holder)


class SeenReplica(NamedTuple):
    """As a gateway or a node sees it."""

    name: str
    lease: Member
    peer: Peer | None
    is_found: bool
    gateway: Member | None  # the one that it uses, if that has a Lease
    uses_us: bool

    @property
    def endpoint(self) -> Destination | None:
        return announced(self.peer) if self.peer else None

    def __str__(self) -> str:
        return _named(self.name, self.lease.holder)


def _named(name: str, holder: str) -> str:
    return f"{holder} ({name})" if holder else name


def announced(peer: Peer) -> Destination | None:
    return None if peer.endpoint == NOWHERE else peer.endpoint or next(iter(peer.balancers), None)


def current(peer: Peer, live: wg.LivePeer | None) -> Destination | None:
    """The port of a flow never leaves this host, so it would mislead."""
    if not (live and live.endpoint) or live.endpoint == NOWHERE:
        return None
    return next((end for end in peer.balancers if end.address == live.endpoint.address), live.endpoint)
