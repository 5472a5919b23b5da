"""Who peers with whom, and for which prefixes."""

import base64
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from enum import Enum
from ipaddress import IPv4Address
from typing import NamedTuple

from chains.addresses import (
    Address,
    Destination,
    Network,
    host_network,
    is_unicast,
    is_within,
    parse_address,
    parse_destination,
)
from kubeletdnat.cluster.member import Gateway, Member
from kubeletdnat.cluster.node import Announcement, Node
from kubeletdnat.config import Config, values
from kubeletdnat.plan.claims import Rank, rank
from kubeletdnat.plan.fixed import FLOW_PORTS
from kubeletdnat.plan.mapping import is_usable
from kubeletdnat.plan.problems import Problem, Reason, quoted

DEFAULT_PORT = 7838
MOST_BALANCERS, _MOST_OTHER_ENDPOINTS = 16, 7
# Gateways call us. Until one has, the kernel's WireGuard would fail each connect for want of an endpoint.
# With this one, the discard port, it holds the packets.
NOWHERE = Destination(IPv4Address("127.0.0.1"), 9)


class PeerKind(Enum):
    """Each value begins the names of its kind. No node's name has a slash, so all can share one index."""

    NODE = ""
    REPLICA = "lease/"
    GATEWAY = "gateway/"


# A node cannot write a Lease, so it must not displace a replica or a gateway by being older.
_TIERS = {PeerKind.REPLICA: -2, PeerKind.GATEWAY: -1}


class Peer(NamedTuple):
    name: str
    key: str
    allowed: frozenset[Network]
    endpoint: Destination | None
    balancers: tuple[Destination, ...] = ()  # in place of an endpoint: we must find a flow through one
    kind: PeerKind = PeerKind.NODE


class Candidate(NamedTuple):
    """What a node or member asks for, once its text is checked."""

    rank: Rank
    key: str | None
    prefixes: tuple[Network, ...]
    endpoint: Destination | None
    problems: tuple[Problem, ...]
    kind: PeerKind = PeerKind.NODE
    other_endpoints: tuple[Destination, ...] = ()

    @property
    def endpoints(self) -> tuple[Destination, ...]:
        return (self.endpoint, *self.other_endpoints) if self.endpoint else ()


def peer(
    config: Config,
    own_key: str | None,
    candidate: Candidate,
    granted: Iterable[Network],
    balancers: Collection[Destination] = (),
) -> Peer | None:
    """The whole topology: what the holder of a key is to us, given the prefixes that nobody better claims."""
    name, key = candidate.rank.name, candidate.key
    if not key or key == own_key or name == config.own_node:
        return None
    # Replicas have nothing to say to each other, and a gateway serves only replicas.
    is_replica = candidate.kind == PeerKind.REPLICA
    if (config.role.dials and is_replica) or (config.role.relays and not is_replica):
        return None
    balanced = tuple(end for end in candidate.endpoints if is_replica and end in balancers)
    return Peer(
        name, key, frozenset(granted), None if balanced else candidate.endpoint, balanced, candidate.kind
    )


def balancers(
    config: Config, replicas: Sequence[Candidate], before: Collection[Destination]
) -> tuple[Destination, ...]:
    """Those of the replicas' endpoints at which we give each replica a UDP flow of its own.

    A gateway trusts none to lead to one replica. A node does, until it sees two replicas or two addresses.
    """
    counts = Counter(end for each in replicas for end in each.endpoints if not config.role.dials)
    known = {*before, *(end for each in replicas if each.other_endpoints for end in each.endpoints)}
    chosen: list[Destination] = []
    for end, count in counts.items():
        has_ports = sum(end.address == other.address for other in chosen) < len(FLOW_PORTS)
        if (config.role.relays or count > 1 or end in known) and has_ports and len(chosen) < MOST_BALANCERS:
            chosen.append(end)
    return tuple(sorted(chosen, key=Destination.sort_key))


def is_key(text: str) -> bool:
    """32 bytes in base64, in the one spelling that `wg` accepts."""
    try:
        raw = base64.b64decode(text, validate=True)
    except ValueError:
        return False
    return len(raw) == 32 and any(raw) and base64.b64encode(raw).decode() == text


def node_candidate(node: Node, access: tuple[Address, ...], config: Config) -> Candidate:
    problems: list[Problem] = []
    key = _key_of(node.announcement, problems)
    # These are the node's whether it has joined yet or not, so that nobody else gets its traffic.
    prefixes = _prefixes_of(node.pod_cidrs, config.cluster_cidrs, "--cluster-cidr", problems)
    prefixes += [host_network(address) for address in access]
    listed = [
        address
        for kind in ("ExternalIP", "InternalIP")
        for is_ipv6 in (False, True)
        for entry in node.addresses
        if entry.type == kind and (":" in entry.address) == is_ipv6
        if (address := parse_address(entry.address)) is not None and is_unicast(address)
    ]
    endpoint = _endpoint_of(node.announcement, config, listed, problems, is_trusted=False)
    return Candidate(rank(node), key, tuple(prefixes), endpoint, tuple(problems))


def member_candidate(member: Member, config: Config) -> Candidate:
    problems: list[Problem] = []
    kind = PeerKind.GATEWAY if isinstance(member, Gateway) else PeerKind.REPLICA
    key = _key_of(member.announcement, problems)
    hosts = [f"{text}/{128 if ':' in text else 32}" for text in member.addresses]
    prefixes = _prefixes_of(hosts, config.tunnel_networks, "--member-network", problems)
    # An endpoint in a gateway's Lease could make a replica send packets into the seed.
    endpoint = (
        NOWHERE
        if kind == PeerKind.GATEWAY
        else _endpoint_of(member.announcement, config, [], problems, is_trusted=True)
    )
    own_rank = Rank(_TIERS[kind], False, member.created or "~", kind.value + member.name)
    others = _others_of(member.announcement, endpoint, config) if kind == PeerKind.REPLICA else ()
    return Candidate(own_rank, key, tuple(prefixes), endpoint, tuple(problems), kind, others)


def _others_of(
    announcement: Announcement, first: Destination | None, config: Config
) -> tuple[Destination, ...]:
    """Not in a family that we do not otherwise use, for which this host may have no netfilter."""
    texts = announcement.other_endpoints.split(",", _MOST_OTHER_ENDPOINTS)[:_MOST_OTHER_ENDPOINTS]
    announced = (Announcement(endpoint=text, port=announcement.port) for text in texts)
    found = dict.fromkeys(_endpoint_of(each, config, [], [], is_trusted=True) for each in announced)
    families = {*config.families, first and first.address.version}
    return tuple(end for end in found if end and end != first and end.address.version in families)


def _prefixes_of(
    texts: Iterable[str], allowed: tuple[Network, ...], flag: str, problems: list[Problem]
) -> list[Network]:
    prefixes = []
    for text in dict.fromkeys(texts):
        try:
            prefix = values.network(text)
        except ValueError:
            problems.append(Problem(Reason.BAD_PREFIX, f"{quoted(text)} is not a CIDR"))
            continue
        if is_within(prefix, allowed):
            prefixes.append(prefix)
        elif any(network.version == prefix.version for network in allowed):
            problems.append(Problem(Reason.BAD_PREFIX, f"{prefix} is outside {flag}"))
    return prefixes


def _endpoint_of(
    announcement: Announcement,
    config: Config,
    listed: list[Address],
    problems: list[Problem],
    *,
    is_trusted: bool,
) -> Destination | None:
    try:
        port = values.port(announcement.port or str(DEFAULT_PORT))
    except ValueError:
        problems.append(Problem(Reason.BAD_ENDPOINT, f"{quoted(announcement.port)} is not a port"))
        port = DEFAULT_PORT
    endpoints = [Destination(address, port) for address in listed]
    if announcement.endpoint:
        announced = parse_destination(announcement.endpoint)
        if announced is None or not is_unicast(announced.address):
            detail = f"{quoted(announcement.endpoint)} is not a usable endpoint"
            problems.append(Problem(Reason.BAD_ENDPOINT, detail))
        else:
            endpoints.insert(0, Destination(announced.address, announced.port or port))
    meshed = config.access_networks + config.cluster_cidrs + config.tunnel_networks
    for endpoint in endpoints:
        # A `--route` gives way to an endpoint, but not to one that the flags deny to nodes.
        outranks_routes = is_trusted or is_usable(endpoint.address, config)
        routed = meshed if outranks_routes else meshed + config.routes
        if not (inside := next((net for net in routed if endpoint.address in net), None)):
            return endpoint
        detail = f"endpoint {endpoint} lies in {inside}, which is routed into the tunnel itself"
        problems.append(Problem(Reason.BAD_ENDPOINT, detail))
    return None


def _key_of(announcement: Announcement, problems: list[Problem]) -> str | None:
    if is_key(announcement.key):
        return announcement.key
    if announcement.key:
        problems.append(Problem(Reason.BAD_KEY, "what it published is not a WireGuard key"))
    else:
        problems.append(Problem(Reason.NO_KEY, "it has published no WireGuard key"))
    return None
