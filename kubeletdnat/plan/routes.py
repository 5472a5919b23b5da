"""Which routes to have, and which to refuse because they would cut us or the pod off."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from chains.addresses import Address, Destination, Network, is_within
from chains.ruleset import Changes, Remap, Translations
from kubeletdnat.config import Config
from kubeletdnat.plan.frozen_map import FrozenMap
from kubeletdnat.plan.network import LocalNetwork, Route
from kubeletdnat.plan.topology import Peer

# By this number a restarted process knows its own routes. It is a stored format.
PROTOCOL = 107
# Worse than any default, so a route that the VPN pushes always wins.
METRIC = 1_000_000
# Behind that, while the tunnel is down, an unreachable route keeps packets off the pod's own network.
GUARD_METRIC = METRIC + 1
# A wider route, such as half of everything, is a default route by another name.
_WIDEST_LOCAL = 8


class Routing(NamedTuple):
    """For the networks beyond the tunnel."""

    routes: tuple[Route, ...] = ()  # the guards first
    # The networks that get none, and why.
    conflicts: Mapping[Network, str] = {}
    unusable: Mapping[Network, str] = {}
    # Those of them that only a peer's endpoint keeps out of the tunnel. The seed must not answer for them.
    closed: tuple[Network, ...] = ()
    why_no_twins: str = ""  # if the flags have some, and they get no routes

    @property
    def refusals(self) -> tuple[str, ...]:
        return *self.conflicts.values(), *self.unusable.values()


class Question(NamedTuple):
    """What we need to know of the local network. Reading the rest could cost any amount."""

    interface: str
    networks: tuple[Network, ...]  # those that we route
    is_about_the_pod: bool  # its addresses, its name servers, and what has a route already
    remote: tuple[Remap, ...]
    twins: tuple[Network, ...]


def question(config: Config) -> Question:
    networks = () if config.no_routes else networks_beyond(config)
    is_about_the_pod = bool(networks) and config.role.dials
    remote = config.remote_networks if is_about_the_pod else ()
    twins = config.twin_networks if is_about_the_pod else ()
    return Question(config.interface, networks, is_about_the_pod, remote, twins)


def networks_beyond(config: Config) -> tuple[Network, ...]:
    """Those that lie beyond the tunnel."""
    if config.role.relays:
        return config.tunnel_networks
    mesh = config.cluster_cidrs if config.wireguard else ()
    members = config.tunnel_networks if config.role.has_node else ()
    return tuple(
        dict.fromkeys(config.access_networks + config.routes + config.transit_networks + mesh + members)
    )


def routing(
    config: Config,
    local: LocalNetwork,
    api: Collection[Destination],
    peers: Iterable[Peer],
    has_gateway: bool = False,
) -> Routing:
    _, networks, _, remote, twins = question(config)
    networks += config.tunnel_networks if networks and has_gateway else ()  # for our checks of it
    lifelines = {end.address: "a tunnel endpoint" for end in config.tunnel_endpoints}
    lifelines |= {end.address: "the API server" for end in api}
    endpoints = {}
    # Only `--route` gives way to a peer. Otherwise one node could cut off all the others.
    for peer in sorted(peers, key=lambda peer: peer.name) if config.routes else ():
        for endpoint in [peer.endpoint] if peer.endpoint else peer.balancers:
            endpoints[endpoint.address] = f"the endpoint of {peer.name}"
    conflicts, closed = {}, []
    for network in networks:
        needs = _captures(network, (*_needs_of_the_pod(network, config, local), *lifelines.items()))
        if conflict := needs or _captures(network, endpoints.items()):
            conflicts[network] = conflict
            if config.role.dials and network in config.routes and not needs:
                closed.append(network)
    for network, transit in remote:
        if overlap := _local_overlap(transit, local):
            conflicts[transit] = f"the transit network {transit} overlaps the local network {overlap}"
        if transit in conflicts:
            conflicts[transit] += f"; give another, as in --remote-network {network}=CIDR"
    unusable: dict[Network, str] = {
        network: f"{network} cannot be routed while IPv6 is off ({local.ipv6_is_off})"
        for network in networks
        if network.version == 6 and local.ipv6_is_off
    }
    accepted = [network for network in networks if network not in conflicts and network not in unusable]
    if not (why_not := why_no_twins(config, local, api)):
        accepted += [twin for network, twin in config.twins if twin in twins and network in accepted]
    guards = [Route(network, None, GUARD_METRIC, PROTOCOL) for network in accepted]
    # The kernel wants a route before it translates. One that is there already must stay in charge.
    defaults = {route.network.version for route in local.defaults}
    unrouted = [
        net
        for net, _ in (() if config.has_socket else remote)
        if not (net.version in defaults or local.covers(net.network_address, net.prefixlen))
    ]
    routes = *guards, *into_tunnel(accepted + unrouted, local)
    return Routing(routes, conflicts, unusable, tuple(closed), why_not)


def why_no_twins(config: Config, local: LocalNetwork, api: Iterable[Destination]) -> str:
    """Nobody has asked for them, so they give way to any sign that the seed uses their range."""
    near = [*local.addresses, *local.name_servers, *(end.address for end in (*api, *config.tunnel_endpoints))]
    near += [gateway for route in local.defaults for gateway in route.gateways]
    for twin in question(config).twins:
        around = twin.supernet(new_prefix=_WIDEST_LOCAL)
        if used := _local_overlap(twin, local) or next((each for each in near if each in around), None):
            return f"the seed uses {used}, so {twin} may be in use there too"
    return ""


def _captures(network: Network, needs: Iterable[tuple[Address, str]]) -> str:
    """Names the last of them that lies in the network, if any does."""
    inside = [f"{what} at {address}" for address, what in needs if address in network]
    return f"a route to {network} would capture {inside[-1]}" if inside else ""


def _local_overlap(transit: Network, local: LocalNetwork) -> Network | None:
    for network, link, *_ in local.routes:
        is_around = network.prefixlen >= _WIDEST_LOCAL and is_within(transit, [network])
        if link != (local.tunnel and local.tunnel.number) and (is_around or is_within(network, [transit])):
            return network
    return None


def into_tunnel(networks: Iterable[Network], local: LocalNetwork) -> list[Route]:
    if not (local.tunnel and local.tunnel.is_up):
        return []
    usable = (network for network in networks if network.version == 4 or not local.ipv6_is_off)
    return [Route(network, local.tunnel.number, METRIC, PROTOCOL) for network in usable]


def _needs_of_the_pod(network: Network, config: Config, local: LocalNetwork) -> Iterator[tuple[Address, str]]:
    """A node is different: it lives inside the hosted cluster's networks, and may use its name server."""
    if config.role.dials:
        # The pod's neighbours call the API server, and their answers would enter the tunnel.
        if network not in config.access_networks:
            yield from ((address, "this pod's own address") for address in local.addresses)
        closer = [route.network for route in local.routes if route.network.prefixlen >= network.prefixlen]
        for address in local.name_servers:
            if not any(address in other for other in closer):
                yield address, "a name server of /etc/resolv.conf"
    for route in local.defaults:
        if route.link != (local.tunnel and local.tunnel.number):
            yield from ((gateway, "the default gateway") for gateway in route.gateways)


class Unrouted:
    """The dialled addresses that no route covers. The kernel wants one before it translates.

    An address that any other route covers gets none of ours, so these never capture traffic.
    """

    def __init__(
        self, config: Config, translations: Translations, local: LocalNetwork | None, routing: Routing
    ) -> None:
        self._local, self._networks = local or LocalNetwork(), {route.network for route in routing.routes}
        families = config.families if local and question(config).is_about_the_pod else ()
        self._families = {*families} - {route.network.version for route in self._local.defaults}
        keys = translations if self._families else ()
        counts = Counter(key.address for key in keys if self._is_unrouted(key.address))
        self.addresses = FrozenMap[Address, int]().updated(counts)  # with how many translations each has

    def apply(self, changes: Changes) -> bool:
        """Returns whether any of the changes concerns such an address."""
        if not self._families:
            return False
        relevant = [
            (key.address, change) for key, change in changes.items() if self._is_unrouted(key.address)
        ]
        for address, (before, after) in relevant:
            count = self.addresses.get(address, 0) + (after is not None) - (before is not None)
            self.addresses = self.addresses.updated({address: count or None})
        return bool(relevant)

    def _is_unrouted(self, address: Address) -> bool:
        return address.version in self._families and not (
            self._local.covers(address) or any(address in network for network in self._networks)
        )
