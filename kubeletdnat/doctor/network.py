"""Does a translated packet have a way into the tunnel?"""

from chains.addresses import Address, is_within
from kubeletdnat.config import CONTROL_PLANE, GATEWAY
from kubeletdnat.doctor.case import RESTORE, Case
from kubeletdnat.doctor.findings import Finding, broken, first_of, ok, sample, skipped, warning
from kubeletdnat.host import forwarding
from kubeletdnat.host.netlink import Link, Route
from kubeletdnat.host.routes import PROTOCOL
from kubeletdnat.plan import roles

_MOST_LOOKED_UP = 200
_MOVE = "Choose a --node-access-network that nothing here uses, at both ends of the tunnel."


def check_interface(case: Case) -> Finding:
    config, link = case.config, case.tunnel
    name = config.interface
    remedy = RESTORE if config.wireguard else "The VPN is not connected. Read the log of the VPN's container."
    if link is None:
        tunnels = [other.name for other in case.netlink.links() if other.kind in ("tun", "wireguard")]
        if tunnels and not config.wireguard:
            remedy = (
                f"If the tunnel is {tunnels[0]}, start the sidecar with --vpn-interface {tunnels[0]}. "
                "Otherwise read the log of the VPN's container."
            )
        return broken(f"there is no interface {name}", remedy)
    if not (link.is_up and link.has_carrier):
        return broken(f"{name} {'has no carrier' if link.is_up else 'is down'}", remedy)
    if case.sync.mesh and case.knows_nodes and (faults := case.sync.mesh.link_faults()):
        return broken(f"{name} is not as it should be; to do: {', '.join(faults)}", remedy)
    addresses = sorted(case.netlink.addresses(link), key=str)
    needed = {to.version for _, _, to in case.translations} if config.role == CONTROL_PLANE else set()
    if lacking := needed - {address.version for address in addresses}:
        family = f"IPv{min(lacking)}"
        remedy = (
            RESTORE if config.wireguard else f"Have the VPN's server give this client an {family} address."
        )
        return broken(f"{name} has no {family} address for answers to come back to", remedy)
    return ok(f"{name} is up with MTU {link.mtu}" + "".join(f", {address}" for address in addresses))


def check_forwarding(case: Case) -> Finding:
    if off := forwarding.switched_off(case.config.families, case.config.interface):
        remedy = (
            f"A running sidecar turns it on where /proc/sys is writable. Otherwise {forwarding.remedy(*off)}."
        )
        return broken(f"forwarding is off: {forwarding.dotted(off[0])} is 0", remedy)
    return ok("on")


def check_routes(case: Case) -> Finding:
    config, link = case.config, case.tunnel
    if config.role == GATEWAY:
        return _check_routes_to_nodes(case)
    if refused := case.sync.network.refusals:
        remedy = "Choose a --node-access-network, and --route networks, that do not hold that address."
        if config.wireguard:
            remedy += " If a Node claims it falsely, delete the Node or rule it out with --exclude-cidr."
        return broken(f"{first_of(refused)}, so we do not add it", remedy)
    if not (link and link.is_up):
        return skipped(f"needs {config.interface}")
    table, networks = case.netlink.routes(), roles.routed_networks(config)
    remedy = "With --no-routes, the VPN has to add that route." if config.no_routes else RESTORE
    for network in networks:
        if not is_within(network, (route.network for route in table if route.link == link.number)):
            way = case.netlink.way_to(network[min(1, network.num_addresses - 1)])
            if not (way and way.link == link.number):  # policy routing may do it
                return broken(f"{network} is not routed into {link.name}", remedy)
    for _, key, _ in case.followed if config.role == CONTROL_PLANE else ():
        if not case.netlink.way_to(key.address):
            return broken(
                f"{key.address} has no route, and the kernel wants one before it translates", remedy
            )
    for access, interface in _strays(case, link):
        route = _best(table, access)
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
    return ok(f"{', '.join(map(str, networks))} into {link.name}")


def _check_routes_to_nodes(case: Case) -> Finding:
    link = case.tunnel
    for outcome, _, target in case.followed:
        way = case.netlink.way_to(target)
        if not way or (link and way.link == link.number):
            fault = "is routed back into the tunnel" if way else "has no route"
            return broken(
                f"{target} of {outcome.node.name} {fault}",
                "The gateway needs a route to the nodes outside the tunnel. "
                f"Look at `ip route get {target}`, and at the routes that the VPN pushes.",
            )
    if not case.translations:
        return skipped("there is no node to route to")
    return ok("each node has a route outside the tunnel")


def check_overlap(case: Case) -> Finding:
    """With local networks."""
    config, link, table = case.config, case.tunnel, case.netlink.routes()
    local = [route for route in table if _is_local(route, link)]

    def named(route: Route) -> str:
        return f"{route.network} on {case.interface_names.get(route.link)}"

    for access, _ in _strays(case, link) if link and link.is_up else ():
        if (best := _best(table, access)) and best in local:
            return broken(f"access address {access} lies in {named(best)}, so it misses the tunnel", _MOVE)
    for route in local:
        network = config.access_network.get(route.network.version)
        if network and (network.network_address in route.network or route.network.network_address in network):
            return warning(f"the access network {network} overlaps {named(route)}", _MOVE)
    neighbourhoods = [route for route in local if not route.gateways]
    for _, key, _ in case.translations if config.role == CONTROL_PLANE else ():
        if found := _best(neighbourhoods, key.address):
            return warning(
                f"{key.address} also lies in {named(found)}; the node is reached, "
                f"but port {key.port} of a neighbour with that address is not"
            )
    return ok("none with local networks")


def _strays(case: Case, tunnel: Link) -> list[tuple[Address, str | None]]:
    """The access addresses that the kernel does not send into the tunnel, and where it does send them."""
    others = [outcome for outcome in case.outcomes if outcome.node.name != case.config.node_name]
    ways = {
        access: case.netlink.way_to(access)
        for outcome in sample(others, _MOST_LOOKED_UP)
        for access in outcome.access
    }
    return [
        (access, case.interface_names.get(way.link) if way else None)
        for access, way in ways.items()
        if not (way and way.link == tunnel.number)
    ]


def _best(routes: list[Route], address: Address) -> Route | None:
    covering = (route for route in routes if address in route.network)
    return min(covering, key=lambda route: (-route.network.prefixlen, route.metric), default=None)


def _is_local(route: Route, tunnel: Link | None) -> bool:
    is_elsewhere = route.link not in (None, tunnel and tunnel.number)
    return is_elsewhere and route.network.prefixlen > 0 and route.protocol != PROTOCOL
