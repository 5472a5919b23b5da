"""What netfilter should do, and how that differs from what it does. Values only, with no I/O.

A ruleset has two parts. The *frame* is the few fixed rules, which hardly ever change.
The *translations* are the many that come and go.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv6Address
from typing import NamedTuple

from chains.addresses import ANY_PORT, Address, Destination, Network

# TCP to a destination goes to the address, at the same port. With ANY_PORT, all traffic does.
Translations = Mapping[Destination, Address]

# By family, the translation that refuses: a connect is reset at once, and no packet leaves this host.
REFUSED: Mapping[int, Address] = {4: IPv4Address("127.0.0.1"), 6: IPv6Address("::1")}
# It goes to the discard port, where nothing listens. The port that was dialled may well have a listener here.
_CLOSED_PORT = 9
# The source ports of what this host has dialled. Answers come from lower ones, those of its listeners.
EPHEMERAL_PORTS = range(32768, 65536)

# The nodes' own addresses, for `Frame.pod_networks`; and whether each has come or gone.
Nodes = Collection[Address]
NodeChanges = Mapping[Address, bool]

# Set on connections that we relay. It is a connection mark, so policy routing never sees it.
RELAY_MARK = 0x2000


def is_refusal(to: Address | None) -> bool:
    return to is not None and to == REFUSED[to.version]


def closed_port(family: int) -> Destination:
    """Where we send what we refuse. This host's own TCP answers with the reset."""
    return Destination(REFUSED[family], _CLOSED_PORT)


class Remap(NamedTuple):
    """One network onto another of the same size. The host bits and the port stay."""

    network: Network
    to: Network

    def apply(self, address: Address) -> Address:
        return self.to[int(address) - int(self.network.network_address)]


class Exemption(NamedTuple):
    """TCP that is never translated: to a network, to a port, or to both."""

    network: Network | None = None
    port: int = ANY_PORT

    def __str__(self) -> str:
        """As --keep-local takes it, where it can."""
        if self.network and self.network.num_addresses == 1:
            return str(Destination(self.network.network_address, self.port))
        return f"{self.network or ''}{f':{self.port}' if self.port else ''}"

    def covers(self, destination: Destination) -> bool:
        is_inside = self.network is None or destination.address in self.network
        return is_inside and self.port in (ANY_PORT, destination.port)


class Balancer(NamedTuple):
    """UDP from `source_port` to any of `ports` at the endpoint's address goes to the endpoint.

    Each of those ports is a flow of its own, with a random source port.
    """

    endpoint: Destination
    ports: range
    source_port: int


class Traces(NamedTuple):
    """What a run with other flags is known to have used. By them, iptables rules with no mark are ours."""

    interfaces: tuple[str, ...] = ()
    networks: tuple[Network, ...] = ()  # that it may have translated into


@dataclass(frozen=True)
class Frame:
    chain: str
    interface: str
    families: tuple[int, ...]
    # Translate whole addresses as they arrive by the interface. Otherwise: TCP ports that this host dials.
    inbound: bool = False
    # Masquerade what leaves by the interface, unless it comes from `keep_sources`.
    masquerade: bool = False
    keep_sources: tuple[Network, ...] = ()
    # Masquerade what arrives by the interface for these networks.
    relayed: tuple[Network, ...] = ()
    # Relay these too, but only where a translation matches. The rest is dropped, not rejected,
    # so that a connect which is just ahead of its rule succeeds on a retransmit.
    guarded: tuple[Network, ...] = ()
    # Clamp the segment size of TCP that crosses the interface to fit this MTU. Inbound, only if forwarded.
    path_mtu: int = 0
    # Let nothing in by the interface but answers.
    sealed: bool = False
    # The interface may carry a family that we do not. One nftables chain seals both in any case.
    seals_other_family: bool = False
    traces: Traces = field(default_factory=Traces, compare=False)
    # Masquerade what these send to one of the `Nodes` outside the interface, if nobody else has.
    pod_networks: tuple[Network, ...] = ()
    # What no translation matches is mapped by the first of these that holds it. Outbound, that is only TCP
    # that this host opens, and it can leave by no other way. Inbound, all else that arrives is dropped.
    remapped: tuple[Remap, ...] = ()
    exempt: tuple[Exemption, ...] = ()  # outbound, from translations and from `remapped`
    routed: tuple[Network, ...] = ()  # outbound, parts of `remapped` that enter the interface as they are
    # Inbound, drop all that is not relayed, as `remapped` does too.
    is_strict: bool = False
    balancers: tuple[Balancer, ...] = ()  # in either family, whatever `families` has
    refuses: bool = False  # outbound, a translation may be `REFUSED`
    refused_networks: tuple[Network, ...] = ()  # outbound, where no translation matches

    def remap(self, destination: Destination) -> Address | None:
        """Where `remapped` sends a connection, if anywhere."""
        if any(exemption.covers(destination) for exemption in self.exempt):
            return None
        address = destination.address
        if any(address in network for network in self.routed):
            return None
        return next((each.apply(address) for each in self.remapped if address in each.network), None)

    @property
    def drops_unlisted(self) -> bool:
        return self.inbound and (self.is_strict or bool(self.remapped))

    @property
    def remaps_outbound(self) -> bool:
        return bool(self.remapped) and not self.inbound

    @property
    def confines(self) -> bool:
        """Whether we drop the packets that have escaped translation, and would leave by another way."""
        return not self.inbound and (self.sealed or bool(self.remapped))

    @property
    def closed(self) -> tuple[Network, ...]:
        """Outbound, what this host has dialled in these networks is translated, exempt or refused."""
        return *(network for network, _ in self.remapped), *self.refused_networks

    @property
    def pod_families(self) -> list[int]:
        return [n for n in self.families if any(network.version == n for network in self.pod_networks)]

    def mss(self, family: int) -> int:
        return self.path_mtu - (40 if family == 4 else 60)


class Change(NamedTuple):
    before: Address | None
    after: Address | None


Changes = dict[Destination, Change]


def changes_between(before: Translations, after: Translations) -> Changes:
    candidates = ((key, Change(before.get(key), after.get(key))) for key in {**before, **after})
    return {key: change for key, change in candidates if change.before != change.after}


def merge(earlier: Changes, later: Changes) -> None:
    """Fold `later` into `earlier`. A change that is undone drops out."""
    for key, change in later.items():
        first = earlier.pop(key, change)
        if first.before != change.after:
            earlier[key] = Change(first.before, change.after)


@dataclass
class Difference:
    """How the kernel differs from a ruleset. False when it does not."""

    translations: Changes = field(default_factory=dict)
    # Fixed rules, and strangers among ours, in the backend's own words.
    missing: list[str] = field(default_factory=list)
    surplus: list[str] = field(default_factory=list)
    # The translations are arranged otherwise, and for these networks no jump leads to them.
    rearranged: bool = False
    unlinked: list[Network] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.translations or self.missing or self.surplus or self.rearranged)

    def affects(self, destination: Destination) -> bool:
        return destination in self.translations or any(destination.address in net for net in self.unlinked)

    def extend(self, other: "Difference") -> None:
        self.translations.update(other.translations)
        self.missing += other.missing
        self.surplus += other.surplus
        self.rearranged |= other.rearranged
        self.unlinked += other.unlinked
