"""Reading the routing table, and writing our part of it."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from chains.addresses import Address, Network, host_network, parse_address
from chains.errors import KernelError
from chains.ruleset import Traces
from kubeletdnat.host import sysctls
from kubeletdnat.host.netlink import Netlink
from kubeletdnat.plan.network import Link, LocalNetwork, Route
from kubeletdnat.plan.routes import GUARD_METRIC, METRIC, PROTOCOL, Question

# Of the routes inside a transit network. Any one outside the tunnel is a conflict.
_MOST_INSIDE = 100


class RouteDiff(NamedTuple):
    add: list[Route]
    delete: list[Route]

    def __bool__(self) -> bool:
        return bool(self.add or self.delete)

    @classmethod
    def between(cls, found: Collection[Route], wanted: Collection[Route]) -> "RouteDiff":
        return cls(
            [each for each in wanted if each not in found], [each for each in found if each not in wanted]
        )

    def apply(self, netlink: Netlink) -> None:
        """Guards come first and go last, so that nothing leaks. A route that fails holds up no other."""
        places = {(route.network, route.metric) for route in self.add}
        in_the_way = {route for route in self.delete if (route.network, route.metric) in places}
        failure = None
        for change, routes in (
            (netlink.delete_routes, list(in_the_way)),
            (netlink.add_routes, self.add),
            (netlink.delete_routes, sorted(set(self.delete) - in_the_way, key=lambda route: route.metric)),
        ):
            try:
                change(routes)
            except KernelError as error:
                failure = failure or error
        if failure:
            raise failure


def describe(route: Route, link: Link | None) -> str:
    if route.link is None:
        return f"unreachable {route.network} metric {route.metric}"
    device = link.name if link and link.number == route.link else f"if{route.link}"
    return f"{route.network} dev {device} metric {route.metric}"


def read(netlink: Netlink, question: Question) -> tuple[LocalNetwork, set[Route], set[Route]]:
    """With our routes to networks, and to nodes. Of other programs' routes, few are decoded and kept."""
    interface, networks, is_about_the_pod, remote, twins = question
    networks += twins
    tunnel = netlink.link(interface)
    servers = _name_servers() if is_about_the_pod else []
    transits = [*(transit for _, transit in remote), *twins]
    inner = [*map(host_network, servers), *transits]
    around = [each.supernet(n) for each in inner for n in range(each.prefixlen + 1)]
    exact = {(int(net.network_address), net.prefixlen) for net in (*networks, *around)} | {(0, 0)}
    spans = [range(int(net.network_address), int(net.broadcast_address) + 1) for net in transits]
    inside_seen = itertools.count()

    def is_wanted(first: int, length: int, protocol: int) -> bool:
        if protocol == PROTOCOL or (first, length) in exact:
            return True
        return bool(spans) and any(first in span for span in spans) and next(inside_seen) < _MOST_INSIDE

    ours, foreign = set(), []
    for route in netlink.routes(is_wanted):
        # One that has taken the very place of ours, as `ip route change` does, is ours to mend.
        if route.protocol == PROTOCOL or (
            route.metric in (METRIC, GUARD_METRIC) and route.network in networks
        ):
            ours.add(route)
        elif route.link:
            foreign.append(route)
    local = LocalNetwork(
        tunnel,
        tuple(foreign),
        ipv6_is_off=_why_ipv6_is_off(interface),
        first_own_port=sysctls.local_ports().start,
    )
    best = min(local.defaults, key=lambda route: (route.network.version, route.metric), default=None)
    if best and best.link and (underlay := netlink.link(best.link)) and underlay != tunnel:
        local = local._replace(underlay_mtu=min(best.mtu or underlay.mtu, underlay.mtu))
    if is_about_the_pod:
        prefixes: dict[tuple[int, int], set[int]] = defaultdict(set)
        for family in {net.version for net in networks} - {route.network.version for route in local.defaults}:
            for first, length in netlink.prefixes(family, but_for=PROTOCOL):
                prefixes[family, length].add(first)
        own = netlink.addresses() - (netlink.addresses(tunnel) if tunnel else set())
        local = local._replace(
            prefixes=prefixes, addresses=tuple(sorted(own, key=str)), name_servers=tuple(servers)
        )
    guarded = {route.network for route in ours if route.link is None}.union(
        networks, (net for net, _ in remote)
    )
    to_nodes = {route for route in ours if _is_to_a_host(route) and route.network not in guarded}
    return local, ours - to_nodes, to_nodes


def all_ours(netlink: Netlink) -> list[Route]:
    return netlink.routes(lambda _, __, protocol: protocol == PROTOCOL)


def traces(netlink: Netlink, networks: Iterable[Network]) -> Traces:
    """Our routes show which interface and networks the run before us had."""
    ours = all_ours(netlink)
    links = (netlink.link(number) for number in {route.link for route in ours} if number)
    guarded = (route.network for route in ours if route.link is None)
    return Traces(tuple(link.name for link in links if link), (*networks, *guarded))


def remove_all(netlink: Netlink) -> int:
    RouteDiff([], ours := all_ours(netlink)).apply(netlink)
    return len(ours)


def _is_to_a_host(route: Route) -> bool:
    return route.network.prefixlen == route.network.max_prefixlen and not route.gateways


def _name_servers() -> list[Address]:
    try:
        lines = Path("/etc/resolv.conf").read_text(errors="replace").splitlines()
    except (FileNotFoundError, PermissionError):
        return []
    named = (words[1] for words in map(str.split, lines) if words[1:] and words[0] == "nameserver")
    return [address for text in named if (address := parse_address(text)) is not None]


def _why_ipv6_is_off(interface: str) -> str:
    settings = Path("/proc/sys/net/ipv6/conf")
    if not settings.exists():
        return "the kernel has none"
    for name in ("lo", interface):  # an unreachable route hangs on the first
        with contextlib.suppress(FileNotFoundError):
            if (settings / name / "disable_ipv6").read_text().strip() != "0":
                return f"net.ipv6.conf.{name}.disable_ipv6 is set"
    return ""
