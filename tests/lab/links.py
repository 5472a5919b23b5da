"""Cables and switches between hosts."""

import itertools
from collections.abc import Iterable, Sequence

from .host import Host
from .waiting import eventually

End = tuple[Host, str, Sequence[str]]
"""A host, the name of its new interface, and that interface's addresses with their prefix lengths."""

# Both ends have this MAC and no ARP, so whatever one sends is for the other, as on a tun device.
_POINT_TO_POINT = "address 02:00:00:00:00:01"


def link(one: End, other: End, mtu: int = 1500) -> None:
    """Joins two hosts by a point-to-point veth, over which a route needs no next hop."""
    (host, name, addresses), (peer, peer_name, peer_addresses) = one, other
    host.ip(
        f"link add name {name} {_POINT_TO_POINT} mtu {mtu} type veth"
        f" peer name {peer_name} {_POINT_TO_POINT} mtu {mtu} netns {peer.namespaces.pid}\n"
        f"link set dev {name} arp off\n{bring_up(name, addresses)}"
    )
    peer.ip(f"link set dev {peer_name} arp off\n{bring_up(peer_name, peer_addresses)}")
    wait_for_carrier(host, name)


def bring_up(interface: str, addresses: Iterable[str]) -> str:
    """The `ip` commands that raise an interface with these addresses, usable at once."""
    lines = [f"address replace {a} dev {interface}{' nodad' if ':' in a else ''}" for a in addresses]
    return "\n".join([f"link set dev {interface} up", *lines])


def wait_for_carrier(host: Host, interface: str) -> None:
    """The end of a veth that came up first drops packets until the kernel has noticed the other."""
    device = host.file(f"/sys/class/net/{interface}")
    states = ("up\n", "unknown\n") if (device / "tun_flags").exists() else ("up\n",)
    # Asking for the carrier also makes the kernel notice it at once.
    eventually(
        lambda: (device / "carrier").read_text() == "1\n" and (device / "operstate").read_text() in states
    )


class Switch:
    """An Ethernet segment: a bridge in a host, which is on it too if given addresses."""

    _ports = itertools.count()

    def __init__(self, host: Host, *addresses: str, name: str = "br0") -> None:
        self.host = host
        self.name = name
        # With no address of its own, it would take another whenever a host is plugged in.
        mac = "02:00:" + next(self._ports).to_bytes(4).hex(":")
        host.ip(
            f"link add name {name} address {mac} type bridge mcast_snooping 0\n{bring_up(name, addresses)}"
        )

    def plug(self, host: Host, *addresses: str, interface: str = "eth0") -> str:
        """Connects a host, and gives the name of its port on the switch."""
        port = f"port{next(self._ports)}"
        self.host.ip(
            f"link add name {port} type veth peer name {interface} netns {host.namespaces.pid}\n"
            f"link set dev {port} master {self.name} up"
        )
        host.ip(bring_up(interface, addresses))
        wait_for_carrier(self.host, port)
        wait_for_carrier(self.host, self.name)
        return port
