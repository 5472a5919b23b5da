"""Links, addresses and routes through pyroute2, as plain values."""

import errno
import os
from ipaddress import ip_address, ip_network
from typing import Any, NamedTuple

from pyroute2.iproute.linux import IPRoute
from pyroute2.netlink.exceptions import NetlinkError
from pyroute2.netlink.rtnl.rtmsg import rtmsg

from chains.addresses import SOCKET_FAMILY, Address, Network, host_network
from chains.errors import KernelError
from kubeletdnat.host import bulk

_UP, _LOWER_UP = 1, 1 << 16
_SCOPE_UNIVERSE = 0
_NO_DUPLICATE_DETECTION = 2
# The link or the route may have gone just now. Its event will bring us back.
_GONE = (errno.ENODEV, errno.ENETDOWN, errno.ESRCH)
_NO_WAY = (errno.ENETUNREACH, errno.EHOSTUNREACH, errno.EACCES, errno.EINVAL, errno.EOPNOTSUPP)


class NetlinkRefusalError(KernelError):
    def __init__(self, action: str, code: int) -> None:
        super().__init__(f"cannot {action}: {os.strerror(code)}")
        self.code = code


class Link(NamedTuple):
    number: int
    name: str
    is_up: bool
    has_carrier: bool
    mtu: int
    kind: str
    alias: str


class Route(NamedTuple):
    network: Network
    link: int | None  # None where the route refuses its packets
    metric: int
    protocol: int
    gateways: tuple[Address, ...] = ()


class Way(NamedTuple):
    """How a packet for some address would leave."""

    link: int
    source: Address | None


class Netlink:
    """For one thread."""

    def __init__(self) -> None:
        self._socket = IPRoute()
        self._bulk = bulk.BulkSocket()

    def close(self) -> None:
        self._socket.close()
        self._bulk.close()

    @property
    def ports(self) -> tuple[int, int]:
        """The kernel names these as the authors of our changes."""
        return self._socket.getsockname()[0], self._bulk.port

    def link(self, which: str | int) -> Link | None:
        key = {"ifname" if isinstance(which, str) else "index": which}
        replies = self._ask(f"read interface {which}", "link", "get", tolerate=(errno.ENODEV,), **key)
        return _link(replies[0]) if replies else None

    def links(self) -> list[Link]:
        return [_link(reply) for reply in self._ask("list interfaces", "link", "dump")]

    def add_link(self, name: str, kind: str) -> None:
        self._ask(f"create interface {name}", "link", "add", ifname=name, kind=kind)

    def set_link(self, link: Link, **settings: Any) -> None:
        self._ask(f"configure interface {link.name}", "link", "set", index=link.number, **settings)

    def delete_link(self, link: Link) -> None:
        self._ask(f"delete interface {link.name}", "link", "del", tolerate=(errno.ENODEV,), index=link.number)

    def addresses(self, link: Link) -> set[Address]:
        """Those of global scope."""
        return {
            ip_address(reply.get_attr("IFA_LOCAL") or reply.get_attr("IFA_ADDRESS"))
            for reply in self._ask("list addresses", "addr", "dump")
            if reply["index"] == link.number and reply["scope"] == _SCOPE_UNIVERSE
        }

    def add_address(self, link: Link, address: Address) -> None:
        self._ask(
            f"give {link.name} the address {address}",
            "addr",
            "add",
            index=link.number,
            address=str(address),
            prefixlen=address.max_prefixlen,
            flags=_NO_DUPLICATE_DETECTION,
        )

    def delete_address(self, link: Link, address: Address) -> None:
        for reply in self._ask("list addresses", "addr", "dump"):
            if reply["index"] == link.number and ip_address(reply.get_attr("IFA_ADDRESS")) == address:
                action = f"take the address {address} from {link.name}"
                self._ask(
                    action,
                    "addr",
                    "del",
                    index=link.number,
                    address=str(address),
                    prefixlen=reply["prefixlen"],
                )

    def routes(self) -> list[Route]:
        """The main table, in both families."""
        try:
            return [
                _route(version, message) for version in SOCKET_FAMILY for message in self._bulk.dump(version)
            ]
        except OSError as error:
            raise NetlinkRefusalError("list routes", error.errno or errno.EIO) from error

    def add_route(self, route: Route) -> None:
        self._ask(f"add a route to {route.network}", "route", "add", tolerate=_GONE, **_describe(route))

    def delete_route(self, route: Route) -> None:
        self._ask(f"delete the route to {route.network}", "route", "del", tolerate=_GONE, **_describe(route))

    def add_host_routes(self, routes: list[Route]) -> None:
        """Any number of them, all with one metric and protocol."""
        self._change_host_routes(bulk.NEW_ROUTE, "add", routes)

    def delete_host_routes(self, routes: list[Route]) -> None:
        self._change_host_routes(bulk.DELETE_ROUTE, "delete", routes)

    def _change_host_routes(self, verb: int, action: str, routes: list[Route]) -> None:
        hosts = [(route.network.network_address, route.link or 0) for route in routes]
        if hosts and (
            errors := self._bulk.change(verb, hosts, routes[0].metric, routes[0].protocol) - set(_GONE)
        ):
            raise NetlinkRefusalError(f"{action} routes to nodes", min(errors))

    def way_to(self, address: Address) -> Way | None:
        replies = self._ask(
            f"look up the route to {address}", "route", "get", tolerate=_NO_WAY, dst=str(address)
        )
        if not replies:
            return None
        source = replies[0].get_attr("RTA_PREFSRC")
        return Way(replies[0].get_attr("RTA_OIF"), ip_address(source) if source else None)

    def default_route(self) -> Route | None:
        """The best one, IPv4 first."""
        defaults = [route for route in self.routes() if not route.network.prefixlen and route.link]
        return min(defaults, key=lambda route: (route.network.version, route.metric), default=None)

    def _ask(
        self, action: str, subject: str, verb: str, /, tolerate: tuple[int, ...] = (), **fields: object
    ) -> list[Any]:
        try:
            return list(getattr(self._socket, subject)(verb, **fields))
        except (NetlinkError, OSError) as error:
            code = getattr(error, "code", None) or getattr(error, "errno", None) or errno.EIO
            if code in tolerate:
                return []
            raise NetlinkRefusalError(action, code) from error


def _link(reply: Any) -> Link:
    return Link(
        number=reply["index"],
        name=reply.get_attr("IFLA_IFNAME"),
        is_up=bool(reply["flags"] & _UP),
        has_carrier=bool(reply["flags"] & _LOWER_UP),
        mtu=reply.get_attr("IFLA_MTU"),
        kind=reply.get(("linkinfo", "kind")) or "",
        alias=reply.get_attr("IFLA_IFALIAS") or "",
    )


def _route(version: int, message: bytes) -> Route:
    if plain := bulk.plain_host_route(message):
        return Route(host_network(ip_address(plain[0])), *plain[1:])
    reply = rtmsg(message)
    reply.decode()
    first = reply.get_attr("RTA_DST") or ("0.0.0.0" if version == 4 else "::")
    hops = reply.get_attr("RTA_MULTIPATH") or []
    link = reply.get_attr("RTA_OIF") or (hops[0]["oif"] if hops else None)
    return Route(
        network=ip_network((first, reply["dst_len"])),
        link=link if reply["type"] == bulk.UNICAST else None,
        metric=reply.get_attr("RTA_PRIORITY") or 0,
        protocol=reply["proto"],
        gateways=tuple(ip_address(via) for hop in [reply, *hops] if (via := hop.get_attr("RTA_GATEWAY"))),
    )


def _describe(route: Route) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "family": SOCKET_FAMILY[route.network.version],
        "dst": str(route.network),
        "priority": route.metric,
        "proto": route.protocol,
    }
    if route.link is None:
        return fields | {"type": "unreachable"}
    if route.gateways:
        return fields | {"oif": route.link, "gateway": str(route.gateways[0])}
    return fields | {"oif": route.link, "scope": "link"}
