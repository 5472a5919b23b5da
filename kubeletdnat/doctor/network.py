"""Does a translated packet have a way into the tunnel?"""

from kubeletdnat.config import CONTROL_PLANE, GATEWAY
from kubeletdnat.doctor.case import RESTORE, Case
from kubeletdnat.doctor.findings import Finding, broken, first_of, ok, skipped, warning
from kubeletdnat.host import forwarding
from kubeletdnat.host.netlink import Route
from kubeletdnat.host.routes import PROTOCOL
from kubeletdnat.plan import roles

_MOST_LOOKED_UP = 200
_MOVE = "Choose a --node-access-network that nothing here uses, at both ends of the tunnel."


def check_interface(case: Case) -> Finding:
    config, link = case.config, case.sync.routes.link
    name = config.interface
    remedy = RESTORE if config.wireguard else "The VPN is not connected. Read the log of the VPN's container."
    if link is None:
        tunnels = [other.name for other in case.netlink.links() if other.kind in ("tun", "wireguard")]
        hint = f" If the tunnel is {tunnels[0]}, set --vpn-interface." if tunnels else ""
        return broken(f"there is no interface {name}", remedy + hint)
    if not (link.is_up and link.has_carrier):
        return broken(f"{name} {'has no carrier' if link.is_up else 'is down'}", remedy)
    if config.wireguard and case.knows_nodes and (faults := case.sync.link_faults()):
        return broken(f"{name} is not as it should be; to do: {', '.join(faults)}", remedy)
    addresses = sorted(case.netlink.addresses(link), key=str)
    needed = {to.version for _, _, to in case.translations} if config.role == CONTROL_PLANE else set()
    if lacking := needed - {address.version for address in addresses}:
        return broken(f"{name} has no IPv{min(lacking)} address for replies to come back to", remedy)
    return ok(f"{name} is up with MTU {link.mtu}" + "".join(f", {address}" for address in addresses))


def check_forwarding(case: Case) -> Finding:
    if off := forwarding.switched_off(case.config.families, case.config.interface):
        remedy = (
            f"The sidecar turns it on where /proc/sys is writable. Otherwise {forwarding.remedy(off[0])}."
        )
        return broken(f"the kernel forwards nothing: net.{off[0].replace('/', '.')} is 0", remedy)
    return ok("on")


def check_routes(case: Case) -> Finding:
    config, link = case.config, case.sync.routes.link
    if config.role == GATEWAY:
        return _check_routes_to_nodes(case)
    if refused := case.sync.refused_routes:
        return broken(f"refused: {first_of(refused)}", "Choose a network that does not hold that address.")
    if not (link and link.is_up):
        return skipped(f"needs {config.interface}")
    into_tunnel = [route.network for route in case.netlink.routes() if route.link == link.number]
    remedy = "With --no-routes the VPN has to provide it." if config.no_routes else RESTORE
    networks = roles.routed_networks(config)
    for network in networks:
        if not any(
            network.network_address in other and other.prefixlen <= network.prefixlen for other in into_tunnel
        ):
            way = case.netlink.way_to(
                network.network_address + 1 if network.num_addresses > 1 else network.network_address
            )
            if not (way and way.link == link.number):  # policy routing may do it
                return broken(f"{network} is not routed into {link.name}", remedy)
    for _, key, _ in case.translations[:_MOST_LOOKED_UP] if config.role == CONTROL_PLANE else ():
        if not case.netlink.way_to(key.address):
            return broken(
                f"{key.address} has no route, and the kernel wants one before it translates", remedy
            )
    return ok(f"{', '.join(map(str, networks))} into {link.name}")


def _check_routes_to_nodes(case: Case) -> Finding:
    link = case.sync.routes.link
    for outcome, _, target in case.translations[:_MOST_LOOKED_UP]:
        way = case.netlink.way_to(target)
        if not way or (link and way.link == link.number):
            fault = "is routed back into the tunnel" if way else "has no route"
            remedy = (
                "The gateway needs a way to the nodes outside the tunnel. Check what routes the VPN pushes."
            )
            return broken(f"{target} of {outcome.node.name} {fault}", remedy)
    return ok("the nodes can be routed to") if case.translations else skipped("there is no node to route to")


def check_overlap(case: Case) -> Finding:
    """With local networks."""
    config, link = case.config, case.sync.routes.link
    names = {other.number: other.name for other in case.netlink.links()}
    local: list[Route] = [
        route
        for route in case.netlink.routes()
        if route.network.prefixlen
        and route.link not in (None, link and link.number)
        and route.protocol != PROTOCOL
    ]

    def named(route: Route) -> str:
        return f"{route.network} on {names.get(route.link or 0)}"

    if config.role != GATEWAY and link and link.is_up:
        others = [outcome for outcome in case.outcomes if outcome.node.name != config.node_name]
        for access in [access for outcome in others[:_MOST_LOOKED_UP] for access in outcome.access]:
            way = case.netlink.way_to(access)
            if way and way.link != link.number and (found := [r for r in local if access in r.network]):
                return broken(f"access address {access} lies in {named(found[0])}, and goes there", _MOVE)
    for route in local if config.role != GATEWAY else ():
        network = config.access_network.get(route.network.version)
        if network and (network.network_address in route.network or route.network.network_address in network):
            return warning(f"{network} overlaps {named(route)}", _MOVE)
    for _, key, _ in case.translations if config.role == CONTROL_PLANE else ():
        if found := [route for route in local if key.address in route.network and not route.gateways]:
            return warning(f"{key} also lies in {named(found[0])}; that works, but hides a neighbour's port")
    return ok("none with local networks")
