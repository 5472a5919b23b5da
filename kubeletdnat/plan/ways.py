"""Where the egress socket sends a call. The relay's process holds a copy, so this imports little."""

from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple

from chains.addresses import Address, Destination, parse_address
from chains.ruleset import Remap, remap_address

# A Node's address, with a port or for any, leads to an address in the tunnel or to the reason why not.
# A Node's name leads to its address, or to `UNLISTED`.
Key = Destination | str
Entry = Address | str
UNLISTED = ""


class Kind(StrEnum):
    KUBELET = "kubelet"  # or an --extra-port
    NODE = "node"
    NETWORK = "network"  # a Service or a pod, or any other address of a remote network
    NONE = "none"


class Outlook(NamedTuple):
    """What holds for every call."""

    remaps: tuple[Remap, ...] = ()  # onto the open lane. A routed network maps onto itself
    unserved: tuple[Remap, ...] = ()  # the remote networks, while there is no gateway for them
    is_listed: bool = False  # until the Nodes are, an unknown address may yet be one's
    gateway: Address | None = None  # the one in use, once it has answered
    trouble: str = ""  # why the tunnel carries nothing, if we know
    awaits_gateways: bool = False  # or else agents alone serve us


class Way(NamedTuple):
    kind: Kind
    address: Address | None = None  # in the tunnel
    why_not: str = ""

    @property
    def needs_look_up(self) -> bool:
        """Only the hosted cluster's DNS knows where this Node is."""
        return not (self.address or self.why_not)


def find(entries: Mapping[Key, Entry], outlook: Outlook, host: str, port: int) -> Way:
    address = parse_address(host) or entries.get(host.lower().removesuffix("."))
    if address is None:
        return Way(Kind.NONE, why_not="that is neither an IP address nor the name of a Node")
    if isinstance(address, str):
        return Way(Kind.NODE)
    if (to := entries.get(Destination(address, port))) and not isinstance(to, str):
        return Way(Kind.KUBELET, to)
    # Before a Node's other ports, or one that lists a Service's address would get that Service's calls.
    if to := remap_address(address, outlook.remaps):
        return Way(Kind.NETWORK, to)
    is_unserved = remap_address(address, outlook.unserved)
    if not (is_unserved and outlook.awaits_gateways) and (to := entries.get(Destination(address))):
        return Way(Kind.NODE, why_not=to) if isinstance(to, str) else Way(Kind.NODE, to)
    if is_unserved:
        return Way(Kind.NETWORK, why_not=outlook.trouble or "no gateway leads there")
    return Way(Kind.NONE, why_not="that is no Node's address, and lies in no remote network")
