"""Does a packet have a way into the tunnel, and does no other route take it?"""

from collections.abc import Iterable, Iterator
from itertools import islice

from chains.addresses import Address, Destination, host_network, is_within
from kubeletdnat.doctor import leftovers, pods
from kubeletdnat.doctor.evidence import RESTORE, Evidence
from kubeletdnat.doctor.findings import Finding, State, broken, first_of, ok, sample, skipped, warning
from kubeletdnat.plan.longest_prefix import Prefixes, first_host
from kubeletdnat.plan.network import Link, Route
from kubeletdnat.plan.routes import PROTOCOL, networks_beyond

_MOST_LOOKED_UP = 200
_MOVE = "Choose a --node-access-network that nothing here uses, at both ends of the tunnel."


def check_routes(evidence: Evidence) -> Finding:
    config, link = evidence.config, evidence.tunnel
    stale = leftovers.stale_routes(evidence)
    if refused := evidence.desired.routing.refusals:
        remedy = "Choose a --node-access-network, and --route networks, that do not hold that address."
        if next(iter(evidence.desired.routing.conflicts), None) in config.transit_networks:
            remedy = "Give that --remote-network a transit network that nothing here uses, at both ends."
            return broken(first_of(refused), remedy)
        if config.wireguard:
            remedy += " If a Node claims it falsely, delete the Node or rule it out with --exclude-cidr."
        return broken(f"{first_of(refused)}, so we do not add it", remedy)
    if stale and stale.state == State.BROKEN:
        return stale
    if not networks_beyond(config):
        return _check_routes_to_nodes(evidence)
    if not (link and link.is_up):
        return stale or skipped(f"needs {config.interface}")
    if config.role.relays:
        back = _missing(evidence, link) or _stray_answers(evidence, link)
        onward = _check_routes_to_nodes(evidence)
        return back or (onward if onward.state in (State.WARNING, State.BROKEN) else stale or onward)
    return (
        _missing(evidence, link)
        or _stray_access(evidence, link)
        or _stray_transit(evidence, link)
        or _uncarried(evidence)
        or _outdone(evidence, link)
        or pods.misrouted(evidence, link)
        or stale
        or ok(f"{', '.join(map(str, evidence.beyond))} into {link.name}")
    )


def _missing(evidence: Evidence, link: Link) -> Finding | None:
    remedy = "With --no-routes, the VPN has to add that route." if evidence.config.no_routes else RESTORE
    for network in evidence.beyond:
        is_routed = is_within(
            network, (route.network for route in evidence.routes if route.link == link.number)
        )
        # Policy routing may do it.
        if not (is_routed or evidence.enters_tunnel(network[min(1, network.num_addresses - 1)])):
            return broken(f"{network} is not routed into {link.name}", remedy)
    dialled = [key for _, key, _ in evidence.followed] + [key for key, _, _ in evidence.crossings]
    for key in dialled if evidence.config.role.dials else ():
        if not evidence.netlink.way_to(key.address):
            return broken(
                f"{key.address} has no route, and the kernel wants one before it translates", remedy
            )
    return None


def _stray_answers(evidence: Evidence, link: Link) -> Finding | None:
    for address in pods.of_replicas(evidence):
        if not evidence.enters_tunnel(address):
            return broken(
                f"answers to {address}, a replica's address, are not routed into {link.name}",
                f"Look at `ip route get {address}`, and at `ip rule`.",
            )
    return None


def _stray_access(evidence: Evidence, link: Link) -> Finding | None:
    for access, route, interface in _strays(evidence, link):
        if route and _is_local(route, link):
            continue  # the next step's finding
        if route and route.link is None:
            remedy = f"Delete that route. `ip route show {route.network}` shows it."
            return broken(f"access address {access} is refused by the route for {route.network}", remedy)
        fate = f"leaves by {interface}" if interface else "is refused"
        return broken(
            f"access address {access} {fate}, although the main table routes it into {link.name}",
            f"Look for policy routing, with `ip rule` and `ip route get {access}`.",
        )
    return None


def _stray_transit(evidence: Evidence, link: Link) -> Finding | None:
    for dialled, to, _ in evidence.crossings:
        if (number := evidence.netlink.leaves_by(Destination(to, dialled.port))) != link.number:
            fate = f"would leave by {evidence.name_of(number)}" if number else "is refused"
            return broken(
                f"{dialled} has the transit address {to}, which {fate} and so misses {link.name}",
                f"Look at `ip rule`, and at `ip route get {to} ipproto tcp dport {dialled.port}`.",
            )
    return None


def _uncarried(evidence: Evidence) -> Finding | None:
    """WireGuard drops what is in no peer's allowed IPs."""
    config = evidence.config
    carried = config.access_networks + config.cluster_cidrs + config.tunnel_networks
    if evidence.desired.needs_agents and (
        lost := [str(net) for net in config.routes if not is_within(net, carried)]
    ):
        return broken(
            f"--route {first_of(lost)} leads into the mesh, but is in no peer's allowed IPs",
            "The mesh carries only pods and kubelets. Leave out that --route, and dial the pods themselves. "
            "Or, for a control plane, run a gateway with --wireguard and the same --route.",
        )
    return None


def _outdone(evidence: Evidence, link: Link) -> Finding | None:
    """Another route beats ours for addresses that lie beyond the tunnel."""
    for route, address, whose in islice(_contested(evidence, link), _MOST_LOOKED_UP):
        if not evidence.enters_tunnel(address):
            fate = "is refused by" if route.link is None else f"misses {link.name} because of"
            return broken(
                f"{address} of {whose} {fate} the route for {_named(evidence, route)}",
                f"Delete that route, and find what adds it. `ip route show {route.network}` shows it.",
            )
    local = _index(pods.local_routes(evidence))
    for route in evidence.routes:
        if route.link is None and (around := local.holding(route.network)) and _beats(route, around):
            return broken(
                f"this node's pods in {route.network} are refused by the route for {route.network}",
                f"Delete that route. `ip route show {route.network}` shows it.",
            )
    return None


def _contested(evidence: Evidence, link: Link) -> Iterator[tuple[Route, Address, str]]:
    """Each route that may be a rival, an address that it would take, and whose that is."""
    config, own = evidence.config, pods.own_networks(evidence)
    rivals = [route for route in _inside(evidence, link) if not is_within(route.network, own)]
    owned = {
        prefix: peer.name
        for peer in evidence.all_peers
        for prefix in peer.allowed
        if not is_within(prefix, config.access_networks)
    }
    owners, index = Prefixes(owned | {net: f"--route {net}" for net in config.routes}), _index(rivals)
    for prefix, name in owned.items():
        if route := index.holding(prefix):
            yield route, first_host(prefix), name
    for route in rivals:
        if whose := owners.holding(route.network):
            yield route, first_host(route.network), whose


def _inside(evidence: Evidence, link: Link | None) -> list[Route]:
    """The routes that lead out of a network that we route into the tunnel."""
    networks = Prefixes(dict.fromkeys(evidence.networks, True))
    return [
        route
        for route in evidence.routes
        if route.protocol != PROTOCOL and not (link and route.link == link.number)
        if networks.holding(route.network)
    ]


def _check_routes_to_nodes(evidence: Evidence) -> Finding:
    link = evidence.tunnel
    onward = [(target, planned.node.name, False) for planned, _, target in evidence.followed]
    onward += [(to, "a remote network", is_guess) for _, to, is_guess in evidence.crossings]
    onward += [(pod, "--cluster-cidr", True) for pod in pods.behind_gateway(evidence)]
    for target, whose, is_guess in onward:
        way = evidence.netlink.way_to(target)
        if not way or (link and way.link == link.number):
            fault = "is routed back into the tunnel" if way else "has no route"
            return Finding(
                State.WARNING if is_guess and not way else State.BROKEN,  # it may be an unused address
                f"{target} of {whose} {fault}",
                "The gateway needs a route to the nodes and remote networks outside the tunnel. "
                f"Look at `ip route get {target}`, and at the routes that the VPN pushes.",
            )
    if not onward:
        return skipped("there is no node to route to")
    return ok(f"each {'destination' if evidence.crossings else 'node'} has a route outside the tunnel")


def check_overlap(evidence: Evidence) -> Finding:
    """With local networks."""
    config, link = evidence.config, evidence.tunnel
    local = [route for route in evidence.routes if _is_local(route, link)]
    for access, route, _ in _strays(evidence, link) if link and link.is_up else ():
        if route and _is_local(route, link):
            return broken(
                f"access address {access} lies in {_named(evidence, route)}, so it misses the tunnel", _MOVE
            )
    for route in local:
        network = config.access_by_family.get(route.network.version)
        if network and (network.network_address in route.network or route.network.network_address in network):
            return warning(f"the access network {network} overlaps {_named(evidence, route)}", _MOVE)
    own = pods.own_networks(evidence)
    for route in _inside(evidence, link) if evidence.knows_nodes else ():
        if not is_within(route.network, own):
            return warning(
                f"the route for {_named(evidence, route)} lies in a network beyond {config.interface}",
                "Delete it, or whoever gets those addresses will be cut off.",
            )
    neighbourhoods = _index(route for route in local if not route.gateways)
    for _, key, _ in evidence.translations if config.role.dials and not config.has_socket else ():
        if found := neighbourhoods.holding(host_network(key.address)):
            return warning(
                f"{key.address} also lies in {_named(evidence, found)}; the node is reached, "
                f"but port {key.port} of a neighbour with that address is not"
            )
    return ok("none with local networks")


def _strays(evidence: Evidence, tunnel: Link) -> Iterator[tuple[Address, Route | None, str | None]]:
    """The access addresses that miss the tunnel, each with its route in the main table and its real way."""
    table = _index(evidence.routes)
    best = {
        access: table.holding(host_network(access))
        for planned in evidence.nodes
        if planned.node.name != evidence.config.node_name
        for access in planned.access
    }
    suspects = [access for access, route in best.items() if not (route and route.link == tunnel.number)]
    for access in [*suspects[:_MOST_LOOKED_UP], *sample(list(best), _MOST_LOOKED_UP)]:
        way = evidence.netlink.way_to(access)
        if not (way and way.link == tunnel.number):
            yield access, best[access], evidence.name_of(way.link) if way else None


def _index(routes: Iterable[Route]) -> Prefixes[Route]:
    return Prefixes({route.network: route for route in sorted(routes, key=lambda route: -route.metric)})


def _beats(route: Route, other: Route) -> bool:
    return (-route.network.prefixlen, route.metric) <= (-other.network.prefixlen, other.metric)


def _named(evidence: Evidence, route: Route) -> str:
    return str(route.network) + (f" on {evidence.name_of(route.link)}" if route.link else "")


def _is_local(route: Route, tunnel: Link | None) -> bool:
    is_elsewhere = route.link not in (None, tunnel and tunnel.number)
    return is_elsewhere and route.network.prefixlen > 0 and route.protocol != PROTOCOL
