"""IP addresses as typed values: the only way from text to a rule and back."""

import socket
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from typing import NamedTuple

Address = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network

# An address family goes by its IP version, 4 or 6.
SOCKET_FAMILY = {4: socket.AF_INET, 6: socket.AF_INET6}
ANY_PORT = 0


def parse_address(text: str) -> Address | None:
    """Parse strictly: no leading zeros (iptables reads them as octal), zones, or IPv4 dressed as IPv6."""
    try:
        if ":" not in text:
            return IPv4Address(socket.inet_pton(socket.AF_INET, text))
        address = IPv6Address(socket.inet_pton(socket.AF_INET6, text))
    except (OSError, ValueError):
        return None
    return None if address.ipv4_mapped else address


def is_unicast(address: Address) -> bool:
    """Not unspecified, loopback, link-local, multicast or broadcast."""
    # By number: the properties of `ipaddress` take ten times as long.
    number = int(address)
    if address.version == 4:
        return not (
            number in (0, 2**32 - 1) or number >> 24 == 127 or number >> 16 == 0xA9FE or number >> 28 == 0xE
        )
    return not (number <= 1 or number >> 118 == 0x3FA or number >> 120 == 0xFF)


def spell(address: Address) -> str:
    """Spell an address as the C library does, so that it equals what iptables and nft print."""
    return socket.inet_ntop(SOCKET_FAMILY[address.version], address.packed)


def spell_network(network: Network) -> str:
    """As nft and iptables' conntrack match print one: a single address has no prefix length."""
    length = "" if network.prefixlen == network.max_prefixlen else f"/{network.prefixlen}"
    return spell(network.network_address) + length


def host_network(address: Address) -> Network:
    """The network that holds this address alone."""
    return IPv4Network(int(address)) if address.version == 4 else IPv6Network(int(address))


def is_within(inner: Network, networks: Iterable[Network]) -> bool:
    return any(inner.network_address in outer and inner.prefixlen >= outer.prefixlen for outer in networks)


def overlap(one: Network, other: Network) -> bool:
    """Networks of two families never do."""
    return is_within(one, [other]) or is_within(other, [one])


class Destination(NamedTuple):
    """An address with a port, or with `ANY_PORT`."""

    address: Address
    port: int = ANY_PORT

    def __str__(self) -> str:
        host = spell(self.address)
        if self.port == ANY_PORT:
            return host
        return f"{host}:{self.port}" if self.address.version == 4 else f"[{host}]:{self.port}"

    def sort_key(self) -> tuple[int, int, int]:
        return self.address.version, int(self.address), self.port


def split_host_port(text: str) -> tuple[str, int] | None:
    """Split `host`, `host:port`, `v6`, `[v6]` or `[v6]:port`. None if the port is not one."""
    if text.startswith("[") and text.endswith("]"):
        return text[1:-1], ANY_PORT
    host, colon, port = text.rpartition(":")
    if host.startswith("[") and host.endswith("]"):
        host = host[1:-1]
    elif not colon or ":" in host:
        return text, ANY_PORT
    if port.isascii() and port.isdigit() and len(port) <= 5 and 0 < int(port) < 65536:
        return host, int(port)
    return None


def parse_destination(text: str) -> Destination | None:
    host, port = split_host_port(text) or ("", ANY_PORT)
    address = parse_address(host)
    return None if address is None else Destination(address, port)
