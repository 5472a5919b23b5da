"""Links, addresses and routes, as plain values. The numbers are those of linux/rtnetlink.h."""

import errno
import os
import socket
import struct
import sys
from collections.abc import Callable, Iterable, Iterator
from ipaddress import IPv4Network, IPv6Network, ip_address
from typing import NamedTuple

from chains.addresses import SOCKET_FAMILY, Address, Destination, Network, host_network
from chains.netlink import CREATE, EXCLUSIVE, HEADER, LOST, SOL_NETLINK, Socket, attribute, decode
from kubeletdnat.plan.network import Link, Route

_NEW_LINK, _DELETE_LINK, _GET_LINK, _SET_LINK = 16, 17, 18, 19
_NEW_ADDRESS, _DELETE_ADDRESS, _GET_ADDRESS = 20, 21, 22
_NEW_ROUTE, _DELETE_ROUTE, _GET_ROUTE = 24, 25, 26
_STRICT = 12
# Of announcements: links, then addresses, routes and settings in each family.
_GROUPS = (1, 5, 9, 7, 11, 24, 25)

_LINK = struct.Struct("=4xiII")  # number, flags, and the flags to change
_IFLA_IFNAME, _IFLA_MTU, _IFLA_LINKINFO, _IFLA_IFALIAS = 3, 4, 18, 20
_IFLA_INFO_KIND, _IFLA_INFO_DATA, _IFLA_TUN_VNET_HDR = 1, 2, 5
_IFLA_AF_SPEC, _IFLA_INET_CONF, _IPV4_DEVCONF_FORWARDING = 26, 1, 1
_UP, _LOWER_UP = 1, 1 << 16

_ADDRESS = struct.Struct("=BBBBi")  # family, prefix length, flags, scope and link
_IFA_ADDRESS, _IFA_LOCAL = 1, 2
_NO_DUPLICATE_DETECTION = 2

_ROUTE = struct.Struct("=BB2xBBBBI")  # family, prefix length, table, protocol, scope, type and flags
_RTA_DST, _RTA_OIF, _RTA_GATEWAY, _RTA_PRIORITY, _RTA_PREFSRC, _RTA_MULTIPATH = 1, 4, 5, 6, 7, 9
_RTA_SRC, _RTA_IIF, _RTA_IP_PROTO, _RTA_SPORT, _RTA_DPORT = 2, 3, 27, 28, 29
_RTA_METRICS, _RTAX_MTU = 8, 2
_LOOK_UP = struct.Struct("=BBB9x")  # family, and the lengths of destination and source
_HOP = struct.Struct("=H2xi")  # length and link
_MAIN_TABLE, _UNICAST, _UNREACHABLE, _CLONED = 254, 1, 7, 0x200
_SCOPE_UNIVERSE, _SCOPE_LINK, _ANY_SCOPE = 0, 253, 255

# The link or the route may have gone just now. Its event will bring us back.
_GONE = (errno.ENODEV, errno.ENETDOWN, errno.ESRCH)
_NO_WAY = (errno.ENETUNREACH, errno.EHOSTUNREACH, errno.EACCES, errno.EINVAL, errno.EXDEV, errno.EOPNOTSUPP)


class Way(NamedTuple):
    """How a packet for some address would leave."""

    link: int
    source: Address | None


# Whether to decode a route, by its first address as a number, its prefix length and its protocol.
RouteFilter = Callable[[int, int, int], bool]


class Netlink:
    """For one thread."""

    def __init__(self) -> None:
        self._socket = Socket(socket.NETLINK_ROUTE)
        self._socket.setsockopt(SOL_NETLINK, _STRICT, 1)  # or the kernel ignores a dump's filter
        self._socket.bind((0, 0))
        self._port: int = self._socket.getsockname()[0]  # the kernel names it as the author of our changes

    def close(self) -> None:
        self._socket.close()

    def subscribe(self) -> Socket:
        """It turns readable when links, addresses, routes or forwarding change. Then ask `any_news`."""
        events = Socket(socket.NETLINK_ROUTE)
        events.bind((0, sum(1 << group - 1 for group in _GROUPS)))
        return events

    def any_news(self, events: Socket) -> bool:
        """Whether anything has happened but our own changes of routes."""
        news = False
        for datagram in events.waiting():
            if datagram == LOST:
                news = True
            else:
                _, kind, _, _, author = HEADER.unpack_from(datagram)
                news |= kind not in (_NEW_ROUTE, _DELETE_ROUTE) or author != self._port
        return news

    def link(self, which: str | int) -> Link | None:
        body = _LINK.pack(which, 0, 0) if isinstance(which, int) else _named(which)
        found = self._socket.get(f"read interface {which}", _GET_LINK, body, [errno.ENODEV])
        return _link(found) if found else None

    def links(self) -> list[Link]:
        return list(map(_link, self._socket.dump("list interfaces", _GET_LINK, _LINK.pack(0, 0, 0))))

    def add_link(self, name: str, kind: str) -> None:
        body = _named(name) + attribute(_IFLA_LINKINFO, attribute(_IFLA_INFO_KIND, kind.encode()))
        self._socket.change(f"create interface {name}", _NEW_LINK, CREATE | EXCLUSIVE, [body])

    def set_link(self, link: Link, *, ifalias: str = "", mtu: int = 0, state: str = "") -> None:
        body = _LINK.pack(link.number, _UP if state == "up" else 0, _UP if state else 0)
        body += attribute(_IFLA_IFALIAS, ifalias.encode()) if ifalias else b""
        body += _number_attribute(_IFLA_MTU, mtu) if mtu else b""
        self._socket.change(f"configure interface {link.name}", _SET_LINK, 0, [body])

    def forward_ipv4(self, name: str) -> None:
        """What arrives by this interface. It needs NET_ADMIN alone, where /proc/sys is read-only."""
        setting = attribute(_IFLA_INET_CONF, _number_attribute(_IPV4_DEVCONF_FORWARDING, 1))
        body = _named(name) + attribute(_IFLA_AF_SPEC, attribute(socket.AF_INET, setting))
        self._socket.change(f"turn on forwarding for {name}", _SET_LINK, 0, [body], [errno.ENODEV])

    def delete_link(self, link: Link) -> None:
        body = _LINK.pack(link.number, 0, 0)
        self._socket.change(f"delete interface {link.name}", _DELETE_LINK, 0, [body], [errno.ENODEV])

    def addresses(self, link: Link | None = None) -> set[Address]:
        """Those of global scope, on one link or on all."""
        return {address for address, _ in self._addresses(link)}

    def add_address(self, link: Link, address: Address) -> None:
        family = SOCKET_FAMILY[address.version]
        body = _ADDRESS.pack(family, address.max_prefixlen, _NO_DUPLICATE_DETECTION, 0, link.number)
        body += attribute(_IFA_LOCAL, address.packed)
        action = f"give {link.name} the address {address}"
        self._socket.change(action, _NEW_ADDRESS, CREATE | EXCLUSIVE, [body])

    def delete_address(self, link: Link, address: Address) -> None:
        bodies = [body for found, body in self._addresses(link) if found == address]
        self._socket.change(f"take the address {address} from {link.name}", _DELETE_ADDRESS, 0, bodies)

    def _addresses(self, link: Link | None) -> Iterator[tuple[Address, bytes]]:
        for family in SOCKET_FAMILY.values():
            question = _ADDRESS.pack(family, 0, 0, 0, link.number if link else 0)
            for message in self._socket.dump("list addresses", _GET_ADDRESS, question):
                found_family, _, _, scope, _ = _ADDRESS.unpack_from(message)
                if (found_family, scope) == (family, _SCOPE_UNIVERSE):
                    found = decode(message, _ADDRESS.size)
                    yield ip_address(found.get(_IFA_LOCAL) or found[_IFA_ADDRESS]), message

    def routes(self, is_wanted: RouteFilter = lambda *_: True) -> list[Route]:
        """The main table, in both families. Passing over a route costs a tenth of decoding it."""
        return [
            _route(kind((first, length)), message)
            for version, kind in ((4, IPv4Network), (6, IPv6Network))
            for first, length, protocol, _, message in self._routes(version)
            if is_wanted(first, length, protocol)
        ]

    def prefixes(self, version: int, *, but_for: int) -> Iterator[tuple[int, int]]:
        """The first address and length of each route that leads somewhere, but for one protocol's."""
        for first, length, protocol, kind, _ in self._routes(version):
            if kind == _UNICAST and protocol != but_for:
                yield first, length

    def _routes(self, version: int) -> Iterator[tuple[int, int, int, int, bytes]]:
        family = SOCKET_FAMILY[version]
        # The kernel writes the table's number first, and then the destination if there is one.
        start = _ROUTE.size + 12
        end = start + (4 if version == 4 else 16)
        question = _ROUTE.pack(family, 0, _MAIN_TABLE, 0, 0, 0, 0)
        for message in self._socket.dump("list routes", _GET_ROUTE, question):
            found_family, length, table, protocol, _, kind, flags = _ROUTE.unpack_from(message)
            # With IPv6 off, the kernel answers with other families. A clone is a cached path MTU.
            if found_family == family and table == _MAIN_TABLE and not flags & _CLONED:
                yield int.from_bytes(message[start:end]) if length else 0, length, protocol, kind, message

    def add_routes(self, routes: Iterable[Route]) -> None:
        self._change_routes("add", _NEW_ROUTE, CREATE | EXCLUSIVE, list(routes))

    def delete_routes(self, routes: Iterable[Route]) -> None:
        self._change_routes("delete", _DELETE_ROUTE, 0, list(routes))

    def _change_routes(self, verb: str, kind: int, flags: int, routes: list[Route]) -> None:
        if routes:
            action = f"{verb} a route to {routes[0].network}" + (", or another" if routes[1:] else "")
            self._socket.change(action, kind, flags, [_route_body(route, kind) for route in routes], _GONE)

    def way_to(self, address: Address) -> Way | None:
        if not (message := self._look_up(address)):
            return None
        found = decode(message, _ROUTE.size)
        source = found.get(_RTA_PREFSRC)
        return Way(_number(found.get(_RTA_OIF)), ip_address(source) if source else None)

    def leaves_by(
        self, to: Destination, source: Destination | None = None, arrives_by: int = 0
    ) -> int | None:
        """The link that this TCP packet is sent on. None if it is refused, or is for this host.

        The answer takes in policy routing, reverse-path filters and each interface's forwarding switch.
        """
        packet = attribute(_RTA_IP_PROTO, bytes([socket.IPPROTO_TCP]))
        packet += attribute(_RTA_DPORT, to.port.to_bytes(2))
        if source:
            packet += attribute(_RTA_SRC, source.address.packed) + attribute(
                _RTA_SPORT, source.port.to_bytes(2)
            )
            packet += _number_attribute(_RTA_IIF, arrives_by)
        message = self._look_up(to.address, packet, has_source=bool(source))
        route = _route(host_network(to.address), message) if message else None
        return route.link if route else None

    def _look_up(self, to: Address, packet: bytes = b"", *, has_source: bool = False) -> bytes | None:
        """As `ip route get` does."""
        body = _LOOK_UP.pack(
            SOCKET_FAMILY[to.version], to.max_prefixlen, to.max_prefixlen if has_source else 0
        )
        body += attribute(_RTA_DST, to.packed) + packet
        return self._socket.get(f"look up the route to {to}", _GET_ROUTE, body, _NO_WAY)

    def default_route(self) -> Route | None:
        """The best one, IPv4 first."""
        defaults = [route for route in self.routes(lambda _, length, __: not length) if route.link]
        return min(defaults, key=lambda route: (route.network.version, route.metric), default=None)


def _number(data: bytes | None) -> int:
    return int.from_bytes(data or b"", sys.byteorder)


def _number_attribute(kind: int, number: int) -> bytes:
    return attribute(kind, number.to_bytes(4, sys.byteorder))


def _text(data: bytes | None) -> str:
    return os.fsdecode((data or b"").partition(b"\0")[0])


def _named(name: str) -> bytes:
    return _LINK.pack(0, 0, 0) + attribute(_IFLA_IFNAME, os.fsencode(name) + b"\0")


def _link(message: bytes) -> Link:
    number, flags, _ = _LINK.unpack_from(message)
    found = decode(message, _LINK.size)
    info = decode(found.get(_IFLA_LINKINFO, b""))
    kind = _text(info.get(_IFLA_INFO_KIND))
    tun = decode(info.get(_IFLA_INFO_DATA, b"")) if kind == "tun" else {}
    return Link(
        number=number,
        name=_text(found[_IFLA_IFNAME]),
        is_up=bool(flags & _UP),
        has_carrier=bool(flags & _LOWER_UP),
        mtu=_number(found.get(_IFLA_MTU)),
        kind=kind,
        alias=_text(found.get(_IFLA_IFALIAS)),
        has_offloads=bool(_number(tun.get(_IFLA_TUN_VNET_HDR))),
    )


def _route(network: Network, message: bytes) -> Route:
    *_, protocol, _, kind, _ = _ROUTE.unpack_from(message)
    found = decode(message, _ROUTE.size)
    link, gateways = _number(found.get(_RTA_OIF)), [found.get(_RTA_GATEWAY)]
    hops = found.get(_RTA_MULTIPATH, b"")
    while hops:
        length, hop_link = _HOP.unpack_from(hops)
        link = link or hop_link
        gateways.append(decode(hops[:length], _HOP.size).get(_RTA_GATEWAY))
        hops = hops[length:]
    return Route(
        network=network,
        link=link or None if kind == _UNICAST else None,
        metric=_number(found.get(_RTA_PRIORITY)),
        protocol=protocol,
        gateways=tuple(ip_address(gateway) for gateway in gateways if gateway),
        mtu=0 if network.prefixlen else _number(decode(found.get(_RTA_METRICS, b"")).get(_RTAX_MTU)),
    )


def _route_body(route: Route, verb: int) -> bytes:
    network = route.network
    kind, scope = (_UNREACHABLE, _SCOPE_UNIVERSE) if route.link is None else (_UNICAST, _SCOPE_LINK)
    if verb == _DELETE_ROUTE:  # it may have been changed into anything
        kind, scope = 0, _ANY_SCOPE
    family = SOCKET_FAMILY[network.version]
    return (
        _ROUTE.pack(family, network.prefixlen, _MAIN_TABLE, route.protocol, scope, kind, 0)
        + attribute(_RTA_DST, network.network_address.packed)
        + _number_attribute(_RTA_PRIORITY, route.metric)
        + (_number_attribute(_RTA_OIF, route.link) if route.link else b"")
    )
