"""Replicas and gateways, as their Leases and our interface show them. `status` prints this too."""

import time
from collections.abc import Mapping
from typing import NamedTuple, Self

from chains.addresses import Destination, Network, is_within
from kubeletdnat.cluster.api.failures import one_line
from kubeletdnat.cluster.member import Gateway, Member
from kubeletdnat.cluster.snapshot import Snapshot
from kubeletdnat.config import Config
from kubeletdnat.plan.desired import Desired
from kubeletdnat.plan.gateways import GatewayPeer
from kubeletdnat.plan.topology import NOWHERE, Peer
from kubeletdnat.sync.inspection import KernelState
from kubeletdnat.wireguard import wg


class Leases(NamedTuple):
    """What the plan has no use for."""

    are_listed: bool = False
    own: Member | None = None
    gateways: Mapping[str, Member] = {}  # by key

    @classmethod
    def of(cls, snapshot: Snapshot, config: Config, own_key: str | None) -> Self:
        alike = snapshot.members.get(config.own_lease or "", {}).values()
        return cls(
            bool(snapshot.members),
            next((lease for lease in alike if lease.announcement.key == own_key), None),
            {lease.announcement.key: lease for lease in snapshot.all_members if isinstance(lease, Gateway)},
        )

    def trouble_of(self, gateway: GatewayPeer) -> str:
        lease = self.gateways.get(gateway.key)
        return one_line(lease.report.trouble) if lease else ""

    @property
    def failovers(self) -> int:
        """Only the sidecar can count them, and it notes them in its Lease."""
        return self.own.report.failovers if self.own else 0


class Replica(NamedTuple):
    """As a gateway or a node sees it."""

    name: str
    lease: Member
    peer: Peer | None
    is_found: bool

    @property
    def endpoint(self) -> Destination | None:
        return announced(self.peer) if self.peer else None

    def __str__(self) -> str:
        return named(self.name, self.lease.holder)


def replicas(desired: Desired, status: KernelState) -> list[Replica]:
    now, live = time.time(), status.live_peers
    peers = {peer.name: peer for peer in desired.peers.values()}

    def is_found(peer: Peer | None) -> bool:
        return bool(peer and peer.key in live and wg.handshake_state(live[peer.key], now) == "fresh")

    return [
        Replica(name, lease, peers.get(name), is_found(peers.get(name)))
        for name, lease in sorted(desired.replicas.items())
    ]


def named(name: str, holder: str) -> str:
    return f"{holder} ({name})" if holder else name


def announced(peer: Peer) -> Destination | None:
    return None if peer.endpoint == NOWHERE else peer.endpoint or peer.balancer


def current(peer: Peer, live: wg.LivePeer | None) -> Destination | None:
    """The port of a flow never leaves this host, so it would mislead."""
    if not (live and live.endpoint) or live.endpoint == NOWHERE:
        return None
    is_flow = peer.balancer and peer.balancer.address == live.endpoint.address
    return peer.balancer if is_flow else live.endpoint


def shared_endpoint(desired: Desired, leases: Leases) -> str:
    """This replica's, if others announce it too."""
    endpoint = leases.own.announcement.endpoint if leases.own else ""
    count = sum(lease.announcement.endpoint == endpoint for lease in desired.replicas.values())
    return endpoint[:60] if count > 1 else ""


def is_carried(network: Network, status: KernelState) -> bool:
    """Whether the interface sends it to a gateway, unless a node has a part of it."""
    live = status.live_peers.get(status.gateways.in_use or "")
    return bool(live and is_within(network, live.allowed))
