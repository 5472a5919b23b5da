"""Our routes: the networks beyond the tunnel, and node addresses that have no other."""

import errno
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from chains.addresses import Address, Network, host_network
from chains.errors import KernelError
from chains.ruleset import Changes
from kubeletdnat.host.netlink import Link, Netlink, NetlinkRefusalError, Route

# By this number a restarted process knows its own routes. It is a stored format.
PROTOCOL = 107
# Worse than any default, so a route that the VPN pushes always wins.
METRIC = 1_000_000
# Behind that, while the tunnel is down, an unreachable route keeps packets off the pod's own network.
GUARD_METRIC = METRIC + 1

_IPV6_IS_OFF = (errno.EACCES, errno.EOPNOTSUPP, errno.EAFNOSUPPORT)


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
    for route in ours:
        netlink.delete_route(route)
    return len(ours)


class Routes:
    """`read` takes a picture of the kernel. The edits follow from it, and `apply` keeps it current."""

    def __init__(self, netlink: Netlink, interface: str, networks: tuple[Network, ...]) -> None:
        self.link: Link | None = None
        self.refused: dict[Network, str] = {}  # and the conflict
        self._netlink, self._interface, self._networks = netlink, interface, networks
        self._ours: set[Route] = set()
        self._reachable: dict[int, list[Network]] = {}  # with no route to a node, by family
        self._dialled: Counter[Address] = Counter()
        self._unsettled: set[Address] | None = None  # None for all

    def __len__(self) -> int:
        return len(self._ours)

    def read(self, lifelines: Mapping[Address, str]) -> None:
        """`lifelines` are addresses that no route of ours may capture, and what each is."""
        self.link = self._netlink.link(self._interface)
        table = self._netlink.routes()
        self._ours = {route for route in table if route.protocol == PROTOCOL}
        foreign = [route for route in table if route.protocol != PROTOCOL]
        gateways = {
            gateway: "the default gateway"
            for route in foreign
            if not route.network.prefixlen and route.link != (self.link and self.link.number)
            for gateway in route.gateways
        }
        self.refused = {
            network: f"a route to {network} would capture {what} at {address}"
            for network in self._networks
            for address, what in {**gateways, **lifelines}.items()
            if address in network
        }
        reachable = [*(route.network for route in foreign if route.link), *self._accepted()]
        reachable.sort(key=lambda network: network.prefixlen)  # so that a default route ends the search
        self._reachable = {n: [network for network in reachable if network.version == n] for n in (4, 6)}
        self._unsettled = None

    def networks_edit(self) -> RouteEdit:
        wanted = [Route(network, None, GUARD_METRIC, PROTOCOL) for network in self._accepted()]
        wanted += self._into_tunnel(self._accepted())
        return RouteEdit(
            [route for route in wanted if route not in self._ours],
            [route for route in self._ours if route not in wanted and not self._is_for_a_node(route)],
        )

    def track(self, changes: Changes) -> bool:
        """Follow the addresses that are dialled here. Returns whether `nodes_edit` may have work."""
        for (address, _), change in changes.items():
            count = self._dialled.pop(address, 0) + (change.after is not None) - (change.before is not None)
            if count:
                self._dialled[address] = count
            if self._unsettled is not None and not self._has_default(address.version):
                self._unsettled.add(address)
        return self._unsettled is None or bool(self._unsettled)

    def nodes_edit(self) -> RouteEdit:
        """The kernel looks for a route before it translates, so an address that has none needs one.

        An address that any other route covers gets none of ours, so these never capture traffic.
        """
        if self._unsettled is None:
            addresses: Iterable[Address] = self._dialled
            present = {route for route in self._ours if self._is_for_a_node(route)}
        else:
            addresses = [address for address in self._unsettled if address in self._dialled]
            candidates = self._into_tunnel(map(host_network, self._unsettled))
            present = {route for route in candidates if route in self._ours and self._is_for_a_node(route)}
        wanted = set(
            self._into_tunnel(host_network(address) for address in addresses if self._lacks_route(address))
        )
        return RouteEdit(list(wanted - present), list(present - wanted))

    def apply(self, edit: RouteEdit) -> None:
        """Guards first, so that nothing leaks meanwhile. A route that fails holds up no other."""
        add, delete = self._netlink.add_route, self._netlink.delete_route
        failure = None
        for change, route in [
            *((add, route) for route in edit.add if route.link is None),
            *((delete, route) for route in edit.delete),
            *((add, route) for route in edit.add if route.link is not None),
        ]:
            try:
                change(route)
            except NetlinkRefusalError as refusal:
                is_off = route.network.version == 6 and refusal.code in _IPV6_IS_OFF
                failure = failure or (KernelError(f"{refusal}; is IPv6 turned off?") if is_off else refusal)
        if failure:
            raise failure
        self._ours.difference_update(edit.delete)
        self._ours.update(edit.add)

    def settle_nodes(self) -> RouteEdit:
        self.apply(edit := self.nodes_edit())
        self._unsettled = set()
        return edit

    def _accepted(self) -> list[Network]:
        return [network for network in self._networks if network not in self.refused]

    def _into_tunnel(self, networks: Iterable[Network]) -> list[Route]:
        if not (self.link and self.link.is_up):
            return []
        return [Route(network, self.link.number, METRIC, PROTOCOL) for network in networks]

    def _is_for_a_node(self, route: Route) -> bool:
        is_host = route.network.prefixlen == route.network.max_prefixlen
        return is_host and route.link is not None and route.network not in self._accepted()

    def _has_default(self, family: int) -> bool:
        networks = self._reachable[family]
        return bool(networks) and not networks[0].prefixlen

    def _lacks_route(self, address: Address) -> bool:
        return not any(address in network for network in self._reachable[address.version])
