"""The network around us, as far as it decides our routes and fixed rules."""

from collections.abc import Mapping, Set
from typing import NamedTuple

from chains.addresses import Address, Network
from chains.ruleset import FIRST_EPHEMERAL_PORT


class Link(NamedTuple):
    number: int
    name: str
    is_up: bool
    has_carrier: bool
    mtu: int
    kind: str
    alias: str
    has_offloads: bool = False  # a tun device whose program takes many TCP segments at once


class Route(NamedTuple):
    network: Network
    link: int | None  # None where the route refuses its packets
    metric: int
    protocol: int
    gateways: tuple[Address, ...] = ()
    mtu: int = 0  # of a default route that has its own


class LocalNetwork(NamedTuple):
    tunnel: Link | None = None
    # Other programs' default routes, and those that lead to a name server or overlap a transit network.
    routes: tuple[Route, ...] = ()
    # In a family with no default route, all that their routes cover: first addresses by family and length.
    prefixes: Mapping[tuple[int, int], Set[int]] = {}
    addresses: tuple[Address, ...] = ()  # our own, outside the tunnel
    name_servers: tuple[Address, ...] = ()
    underlay_mtu: int = 0  # of the best default route or its link, unless that is the tunnel
    ipv6_is_off: str = ""  # why, if so
    first_own_port: int = FIRST_EPHEMERAL_PORT  # the lowest that this host dials from

    @property
    def tunnel_state(self) -> str:
        if self.tunnel is None:
            return "missing"
        return "up" if self.tunnel.is_up and self.tunnel.has_carrier else "down"

    @property
    def defaults(self) -> list[Route]:
        return [route for route in self.routes if not route.network.prefixlen]

    def covers(self, address: Address, longest: int = 128) -> bool:
        """In a family with no default route, by a prefix no longer than this."""
        number, bits = int(address), address.max_prefixlen
        return any(
            family == address.version
            and length <= longest
            and number >> bits - length << bits - length in firsts
            for (family, length), firsts in self.prefixes.items()
        )
