"""What netfilter should do, and how that differs from what it does. Values only, with no I/O.

A ruleset has two parts. The *frame* is the few fixed rules, which hardly ever change.
The *translations* are the many that come and go.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from enum import Enum, auto
from ipaddress import IPv4Address, IPv6Address
from typing import ClassVar, NamedTuple

from chains.addresses import ANY_PORT, Address, Destination, Network

# TCP to a destination goes to the address, at the same port. With ANY_PORT, all traffic does.
Translations = Mapping[Destination, Address]

# By family, the translation that refuses: a connect is reset at once, and no packet leaves this host.
REFUSED: Mapping[int, Address] = {4: IPv4Address("127.0.0.1"), 6: IPv6Address("::1")}
# It goes to the discard port, where nothing listens. The port that was dialled may well have a listener here.
_CLOSED_PORT = 9
# Linux dials from here up, unless net.ipv4.ip_local_port_range says otherwise.
FIRST_EPHEMERAL_PORT = 32768

# The nodes' own addresses, for `NodeFrame.pod_networks`; and whether each has come or gone.
Nodes = Collection[Address]
NodeChanges = Mapping[Address, bool]

# Set on connections that we relay. It is a connection mark, so policy routing never sees it.
RELAY_MARK = 0x2000
# The packet mark of our own connects to an access address, by which a replica tries its gateways.
TRIAL_MARK = 0x1000
HEADER_BYTES = {4: 40, 6: 60}  # of IP and TCP together, by family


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


def remap_address(address: Address, remaps: Iterable[Remap]) -> Address | None:
    """By the narrowest that holds it."""
    holding = [each for each in remaps if address in each.network]
    return max(holding, key=lambda each: each.network.prefixlen).apply(address) if holding else None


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


class Seal(Enum):
    """In which families nothing but answers may come in by the interface."""

    CARRIED = auto()
    # The interface may carry a family that we do not. One nftables chain seals both in any case.
    BOTH = auto()


@dataclass(frozen=True)
class _Common:
    chain: str
    interface: str
    families: tuple[int, ...]
    _: KW_ONLY
    # Clamp the segment size of TCP that crosses the interface to fit this MTU. Inbound, only if forwarded.
    path_mtu: int = 0
    traces: Traces = field(default_factory=Traces, compare=False)

    def mss(self, family: int) -> int:
        return self.path_mtu - HEADER_BYTES[family]

    def remap(self, destination: Destination) -> Address | None:
        """Where a connection goes that no translation matches, if not to where it was dialled."""
        return None

    @property
    def remaps_outbound(self) -> bool:
        return False

    @property
    def pod_families(self) -> list[int]:
        """Those in which we keep the `Nodes`."""
        return []


@dataclass(frozen=True, kw_only=True)
class OutboundFrame(_Common):
    """Translates the TCP ports that this host dials, and masquerades what leaves by the interface."""

    # TCP that no translation matches is mapped by the first of these that holds it.
    remapped: tuple[Remap, ...] = ()
    confined: tuple[Network, ...] = ()  # what is translated into these has no way out but the interface
    exempt: tuple[Exemption, ...] = ()  # from translations and from `remapped`
    routed: tuple[Network, ...] = ()  # parts of `remapped` that enter the interface as they are
    tried: tuple[Network, ...] = ()  # and those that do so only with `TRIAL_MARK`
    refuses: bool = False  # a translation may be `REFUSED`
    refused_networks: tuple[Network, ...] = ()  # where no translation matches
    seal: Seal | None = None
    # The source ports of what this host has dialled. Answers come from lower ones, those of its listeners.
    own_ports: range = range(FIRST_EPHEMERAL_PORT, 65536)

    balancers: ClassVar[tuple[Balancer, ...]] = ()

    def remap(self, destination: Destination) -> Address | None:
        is_exempt = any(exemption.covers(destination) for exemption in self.exempt)
        is_routed = any(destination.address in network for network in self.routed)
        return None if is_exempt or is_routed else remap_address(destination.address, self.remapped)

    @property
    def remaps_outbound(self) -> bool:
        return bool(self.remapped)

    @property
    def confines(self) -> bool:
        """Whether we drop the packets that have escaped translation, and would leave by another way."""
        return bool(self.seal or self.remapped)

    @property
    def closed(self) -> tuple[Network, ...]:
        """What this host has dialled in these networks is translated, exempt or refused."""
        return *(network for network, _ in self.remapped), *self.refused_networks


@dataclass(frozen=True, kw_only=True)
class RelayFrame(_Common):
    """Translates whole addresses as they arrive by the interface, and masquerades them on to other hosts."""

    # Relayed only where a translation matches. The rest is dropped, not rejected,
    # so that a connect which is just ahead of its rule succeeds on a retransmit.
    guarded: tuple[Network, ...]
    relayed: tuple[Network, ...] = ()  # with their own addresses
    remapped: tuple[Remap, ...] = ()  # what no translation matches, by the first of these that holds it
    is_strict: bool = False  # drop all that is not relayed, even with nothing `remapped`
    balancers: tuple[Balancer, ...] = ()  # in either family, whatever `families` has

    exempt: ClassVar[tuple[Exemption, ...]] = ()

    def remap(self, destination: Destination) -> Address | None:
        return remap_address(destination.address, self.remapped)

    @property
    def drops_unlisted(self) -> bool:
        return self.is_strict or bool(self.remapped)


@dataclass(frozen=True, kw_only=True)
class NodeFrame(_Common):
    """Translates whole addresses as they arrive by the interface, and masquerades what leaves by it."""

    # These keep their addresses in the interface. What they send outside it to one of the `Nodes`
    # is masqueraded, if nobody else has done so.
    pod_networks: tuple[Network, ...] = ()
    balancers: tuple[Balancer, ...] = ()

    remapped: ClassVar[tuple[Remap, ...]] = ()
    exempt: ClassVar[tuple[Exemption, ...]] = ()

    @property
    def pod_families(self) -> list[int]:
        return [n for n in self.families if any(network.version == n for network in self.pod_networks)]


class Admission(NamedTuple):
    """The datagrams that may reach a socket, and how many a second."""

    opening: bytes
    size: int
    per_source: int  # an address, or an IPv6 /64
    in_all: int


@dataclass(frozen=True, kw_only=True)
class RouterFrame(_Common):
    """Guards a UDP port whose flows `chains.flows` translates. It has no translations, and needs nftables."""

    port: int
    admission: Admission

    remapped: ClassVar[tuple[Remap, ...]] = ()
    exempt: ClassVar[tuple[Exemption, ...]] = ()
    balancers: ClassVar[tuple[Balancer, ...]] = ()


# Each can be asked for `remapped`, `exempt` and `balancers`. Where one is a ClassVar, it cannot be given.
Frame = OutboundFrame | RelayFrame | NodeFrame | RouterFrame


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


class Purpose(Enum):
    """What a fixed rule is for."""

    JUMP = auto()  # it leads packets to the translations, or deals with those that none matches
    PREFIX = auto()  # it maps a whole network
    EXEMPTION = auto()
    MASQUERADE = auto()
    FILTER = auto()  # it drops, or clamps
    FLOW = auto()  # to a balancer


class FixedRule(NamedTuple):
    """A rule of the frame, or a stranger among ours."""

    text: str  # in the backend's own words
    purpose: Purpose | None = None  # of a surplus rule, known only if it is a flow's
    network: Network | None = None  # if it is only for packets to this one
    is_declaration: bool = False  # of a chain or a set

    def __str__(self) -> str:
        return self.text


@dataclass
class Difference:
    """How the kernel differs from a ruleset. False when it does not."""

    translations: Changes = field(default_factory=dict)
    missing: list[FixedRule] = field(default_factory=list)
    surplus: list[FixedRule] = field(default_factory=list)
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
