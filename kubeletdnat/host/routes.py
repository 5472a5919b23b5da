"""Our routes to the networks beyond the tunnel."""

import contextlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from chains.addresses import Address, Network
from chains.errors import KernelError
from kubeletdnat.host.netlink import Link, Netlink, Route

# By this number a restarted process knows its own routes. It is a stored format.
PROTOCOL = 107
# Worse than any default, so a route that the VPN pushes always wins.
METRIC = 1_000_000
# Behind that, while the tunnel is down, an unreachable route keeps packets off the pod's own network.
GUARD_METRIC = METRIC + 1
_METRICS = (METRIC, GUARD_METRIC)


class RouteEdit(NamedTuple):
    add: list[Route]
    delete: list[Route]

    def __bool__(self) -> bool:
        return bool(self.add or self.delete)


def describe(route: Route, link: Link | None) -> str:
    if route.link is None:
        return f"unreachable {route.network} metric {route.metric}"
    device = link.name if link and link.number == route.link else f"if{route.link}"
    return f"{route.network} dev {device} metric {route.metric}"


def remove_all(netlink: Netlink) -> int:
    ours = [route for route in netlink.routes() if route.protocol == PROTOCOL]
    netlink.delete_host_routes([route for route in ours if _is_to_a_host(route) and route.metric == METRIC])
    for route in netlink.routes():
        if route.protocol == PROTOCOL:
            netlink.delete_route(route)
    return len(ours)


def _is_to_a_host(route: Route) -> bool:
    return (
        route.network.prefixlen == route.network.max_prefixlen
        and route.link is not None
        and not route.gateways
    )


class Routes:
    """`read` takes a picture of the kernel, from which the edits follow."""

    def __init__(self, netlink: Netlink, interface: str, networks: tuple[Network, ...]) -> None:
        self.link: Link | None = None
        # The networks that get no route, and why.
        self.conflicts: dict[Network, str] = {}
        self.unusable: dict[Network, str] = {}
        self.has_default: set[int] = set()  # families
        self.to_nodes: set[Route] = set()  # ours, which `NodeRoutes` keeps
        self._netlink, self._interface, self._networks = netlink, interface, networks
        self._to_networks: set[Route] = set()
        self._reachable: list[Network] = []
        self._ipv6_is_off = False

    def read(self, lifelines: Mapping[Address, str]) -> None:
        """`lifelines` are addresses that no route of ours may capture, and what each is."""
        self.link = self._netlink.link(self._interface)
        ours, foreign = set(), []
        for route in self._netlink.routes():
            # One that has taken the very place of ours, as `ip route change` does, is ours to mend.
            if route.protocol == PROTOCOL or (route.metric in _METRICS and route.network in self._networks):
                ours.add(route)
            else:
                foreign.append(route)
        defaults = [route for route in foreign if route.link and not route.network.prefixlen]
        outside = [route for route in defaults if route.link != (self.link and self.link.number)]
        gateways = {gateway: "the default gateway" for route in outside for gateway in route.gateways}
        self.conflicts = {
            network: f"a route to {network} would capture {what} at {address}"
            for network in self._networks
            for address, what in {**gateways, **lifelines}.items()
            if address in network
        }
        switch = _ipv6_switch_that_is_off(self._interface)
        self._ipv6_is_off = switch is not None
        self.unusable = {
            network: f"{network} cannot be routed while IPv6 is off ({switch})"
            for network in self._networks
            if network.version == 6 and switch
        }
        accepted = self._accepted()
        self.to_nodes = {
            route for route in ours if _is_to_a_host(route) and route.network not in self._networks
        }
        self._to_networks = ours - self.to_nodes
        self.has_default = {route.network.version for route in defaults}
        self._reachable = [*(route.network for route in foreign if route.link), *accepted]

    def edit(self) -> RouteEdit:
        wanted = [Route(network, None, GUARD_METRIC, PROTOCOL) for network in self._accepted()]
        wanted += self.into_tunnel(self._accepted())
        return RouteEdit(
            [route for route in wanted if route not in self._to_networks],
            [route for route in self._to_networks if route not in wanted],
        )

    def apply(self, edit: RouteEdit) -> None:
        """Guards come first and go last, so that nothing leaks. A route that fails holds up no other."""
        add, delete = self._netlink.add_route, self._netlink.delete_route
        places = {(route.network, route.metric) for route in edit.add}
        failure = None
        for change, route in [
            *((delete, route) for route in edit.delete if (route.network, route.metric) in places),
            *((add, route) for route in edit.add),
            *(
                (delete, route)
                for route in sorted(edit.delete, key=lambda route: route.metric)
                if (route.network, route.metric) not in places
            ),
        ]:
            try:
                change(route)
            except KernelError as error:
                failure = failure or error
        if failure:
            raise failure

    def covers(self, address: Address) -> bool:
        """Whether the address has a route without one of its own."""
        return address.version in self.has_default or any(address in network for network in self._reachable)

    def into_tunnel(self, networks: Iterable[Network]) -> list[Route]:
        if not (self.link and self.link.is_up):
            return []
        usable = (network for network in networks if network.version == 4 or not self._ipv6_is_off)
        return [Route(network, self.link.number, METRIC, PROTOCOL) for network in usable]

    def _accepted(self) -> list[Network]:
        return [net for net in self._networks if net not in self.conflicts and net not in self.unusable]


def _ipv6_switch_that_is_off(interface: str) -> str | None:
    settings = Path("/proc/sys/net/ipv6/conf")
    if not settings.exists():
        return "the kernel has none"
    for name in ("lo", interface):  # an unreachable route hangs on the first
        with contextlib.suppress(FileNotFoundError):
            if (settings / name / "disable_ipv6").read_text().strip() != "0":
                return f"net.ipv6.conf.{name}.disable_ipv6 is set"
    return None
