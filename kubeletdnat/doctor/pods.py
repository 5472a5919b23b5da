"""The mesh's paths to and from pods. We know no pod to dial, so the first of each node stands for all."""

from collections.abc import Iterator
from contextlib import suppress

from chains.addresses import Address, Destination, Network, is_within
from chains.foreign.survey import Trip
from kubeletdnat.config import values
from kubeletdnat.doctor.evidence import Evidence
from kubeletdnat.doctor.findings import Finding, broken, sample
from kubeletdnat.plan.desired import NodePlan
from kubeletdnat.plan.longest_prefix import first_host
from kubeletdnat.plan.network import Link, Route
from kubeletdnat.plan.routes import PROTOCOL
from kubeletdnat.plan.topology import Peer, PeerKind

_MOST_FOLLOWED = 20
_LOOPBACK = 1  # its link
_KERNEL = 2  # the protocol of a route that comes with an address
_CLIENT_PORT = 40000


def own_networks(evidence: Evidence) -> list[Network]:
    own = evidence.desired.nodes.get(evidence.config.own_node or "")
    return _networks_of(evidence, own) if own else []


def behind_gateway(evidence: Evidence) -> list[Address]:
    """Those that a gateway relays as they are."""
    nodes = [got for got in evidence.nodes if not got.peer] if evidence.desired.has_gateway else []
    return [first_host(net) for got in sample(nodes, _MOST_FOLLOWED) for net in _networks_of(evidence, got)]


def of_replicas(evidence: Evidence) -> list[Address]:
    """Their tunnel addresses."""
    replicas = [peer for peer in evidence.all_peers if peer.kind == PeerKind.REPLICA]
    return _first_hosts(replicas, evidence.config.tunnel_networks)


def cidrs_of(planned: NodePlan) -> Iterator[Network]:
    for text in planned.node.pod_cidrs:
        with suppress(ValueError):  # the step `node` says so
            yield values.network(text)


def _networks_of(evidence: Evidence, planned: NodePlan) -> list[Network]:
    return [network for network in cidrs_of(planned) if is_within(network, evidence.config.cluster_cidrs)]


def local_routes(evidence: Evidence) -> list[Route]:
    """The CNI plugin's routes to this node's pods."""
    own, tunnel = own_networks(evidence), evidence.tunnel and evidence.tunnel.number
    return [
        route
        for route in (evidence.routes if own else ())
        if route.link not in (None, tunnel) and route.protocol != PROTOCOL and is_within(route.network, own)
        if not _is_our_own(evidence, route)
    ]


def _is_our_own(evidence: Evidence, route: Route) -> bool:
    """IPv6 lists a route for an address with no network around it, such as the pods' gateway."""
    is_host = route.network.version == 6 and route.network.prefixlen == 128
    way = evidence.netlink.way_to(route.network.network_address) if is_host else None
    return bool(way and way.link == _LOOPBACK)


def _local(evidence: Evidence) -> list[tuple[Address, int | None]]:
    """A pod in each family, and its link. The link is unknown while the node has no pod."""
    # A bridge's own route comes before any that might rival it.
    routes = sorted(
        local_routes(evidence), key=lambda route: (route.protocol != _KERNEL, route.network.prefixlen)
    )
    return [
        next(
            ((first_host(route.network), route.link) for route in routes if is_within(route.network, [own])),
            (first_host(own), None),
        )
        for own in own_networks(evidence)
    ]


def _remote(evidence: Evidence) -> list[Address]:
    """Other nodes' pods."""
    asked_for = None if evidence.asked_for == evidence.config.node_name else evidence.asked_for
    agents = [
        peer for peer in evidence.all_peers if peer.kind == PeerKind.NODE and asked_for in (None, peer.name)
    ]
    return behind_gateway(evidence) + _first_hosts(agents, evidence.config.cluster_cidrs)


def _first_hosts(peers: list[Peer], networks: tuple[Network, ...]) -> list[Address]:
    return [
        first_host(prefix)
        for peer in sample(peers, _MOST_FOLLOWED)
        for prefix in sorted(peer.allowed, key=str)
        if is_within(prefix, networks)
    ]


def trips(evidence: Evidence) -> list[Trip]:
    """To the kubelet's port, which metrics-server and many webhooks use too."""
    port, pods = evidence.config.default_port, _remote(evidence)
    found, relays = [], evidence.config.role.relays
    for pod in () if evidence.config.role.has_node else pods:
        if way := evidence.netlink.way_to(pod):
            source = None if relays else way.source
            found.append(Trip(Destination(pod, port), pod, source, evidence.name_of(way.link), relays))
    callers = pods + of_replicas(evidence)
    for ours, link in _local(evidence):
        name = evidence.name_of(link)
        for other in (caller for caller in callers if caller.version == ours.version):
            found.append(Trip(Destination(ours, port), ours, other, name, is_forwarded=True))
            if other in pods:
                found.append(
                    Trip(Destination(other, port), other, ours, name, is_forwarded=True, is_leaving=True)
                )
    return found


def misrouted(evidence: Evidence, tunnel: Link) -> Finding | None:
    """The kernel routes each packet of these connections for us, without sending it."""
    port = evidence.config.default_port
    for pod in _remote(evidence):
        if evidence.netlink.leaves_by(Destination(pod, port)) != tunnel.number:
            return broken(
                f"connections to {pod}, a pod's address, are not routed into {tunnel.name}",
                f"Look for policy routing, with `ip rule` and `ip route get {pod}`.",
            )
    links = dict(_local(evidence))
    for own in own_networks(evidence):
        # With no pod yet there may be no route. But then there is none in either family, and no gateway.
        gateway = evidence.netlink.way_to(own[min(1, own.num_addresses - 1)])
        has_pods = any(links.values()) or (gateway and gateway.link == _LOOPBACK)
        if has_pods and not any(link for pod, link in links.items() if pod in own):
            return broken(
                f"this node has pods, but no route to those in {own}",
                "Bring their link up with its addresses, or restart the CNI plugin.",
            )
    for trip in trips(evidence) if evidence.config.role.has_node else ():
        link = links[trip.source if trip.is_leaving else trip.sent_to] if trip.source else None
        if not (link and trip.source):
            continue
        near, far = (link, tunnel.number) if trip.is_leaving else (tunnel.number, link)
        client, server = Destination(trip.source, _CLIENT_PORT), trip.dialled
        for source, to, arrives_by, leaves_by in ((client, server, near, far), (server, client, far, near)):
            if evidence.netlink.leaves_by(to, source, arrives_by) != leaves_by:
                question = f"{to.address} from {source.address} iif {evidence.name_of(arrives_by)}"
                return broken(
                    f"packets from {source.address} to {to.address} "
                    f"are not forwarded to {evidence.name_of(leaves_by)}",
                    f"Look at `ip route get {question}`, `ip rule` and rp_filter.",
                )
    return None
