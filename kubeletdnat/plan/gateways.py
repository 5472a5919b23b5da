"""A replica's gateways, and the lanes that lead to them."""

from collections.abc import Mapping
from enum import IntEnum
from ipaddress import ip_network
from typing import NamedTuple

from chains.addresses import Address, Network
from kubeletdnat.cluster.member import Report
from kubeletdnat.config import Config
from kubeletdnat.plan.disagreement import Disagreement

# Each is checked several times a second, whatever its Lease says.
MOST_GATEWAYS = 32
# An allowed IP of the gateway in use while that has lane 1. It carries nothing, and tells the next process.
LANE_1_IS_OPEN: Network = ip_network("255.255.255.255/32")


class Lane(IntEnum):
    """Networks that lead to one gateway. A connection stays on the lane on which it opened."""

    ZERO = 0  # the access and transit networks
    ONE = 1  # their twins
    ROUTED = 2  # those that cross the tunnel with their own addresses, and so have no twin

    @property
    def other(self) -> "Lane":
        return Lane(1 - self)


class Health(NamedTuple):
    """By public key. A gateway that has only just been announced neither answers nor is silent."""

    answering: frozenset[str] = frozenset()
    silent: frozenset[str] = frozenset()
    failing: Mapping[str, str] = {}  # something that it does not reach, and that another gateway does


class Choice(NamedTuple):
    """An observation: what `wireguard/steering.py` has decided. It names gateways by their keys."""

    in_use: str | None = None
    lane: Lane = Lane.ZERO  # the open one, on which new connections begin
    holders: tuple[str | None, ...] = (None,) * len(Lane)  # by lane
    draining: frozenset[str] = frozenset()  # we have streams there, and would rather not
    health: Health = Health()
    has_answered: bool = False  # the one in use, at some time since it was chosen
    failovers: int = 0

    @property
    def report(self) -> Report:
        gateway = (self.has_answered and self.in_use) or ""
        return Report(gateway=gateway, failovers=self.failovers, drains=tuple(sorted(self.draining)))

    def lanes_of(self, key: str) -> list[Lane]:
        return [lane for lane in Lane if self.holders[lane] == key]


class GatewayPeer(NamedTuple):
    name: str
    holder: str
    key: str
    created: str
    addresses: tuple[Network, ...]  # its own, in the tunnel
    lanes: tuple[frozenset[Network], ...]  # what it would get with each. With none, it cannot have lane 1
    is_leaving: bool = False
    has_trouble: bool = False
    disagreement: Disagreement | None = None

    @property
    def address(self) -> Address:
        """Where its kernel answers our checks."""
        return self.addresses[0].network_address

    @property
    def differences(self) -> str:
        """Between its settings and ours."""
        return "; ".join(self.disagreement.differences) if self.disagreement else ""

    def can_hold(self, lane: Lane) -> bool:
        return lane != Lane.ONE or bool(self.lanes[lane])

    def allowed(self, choice: Choice) -> frozenset[Network]:
        held = (self.lanes[lane] for lane in choice.lanes_of(self.key))
        is_marked = choice.lane == Lane.ONE and choice.holders[Lane.ONE] == self.key
        return frozenset(self.addresses).union(*held, [LANE_1_IS_OPEN] if is_marked else [])


class Gateways(NamedTuple):
    """A replica's view."""

    known: tuple[GatewayPeer, ...] = ()
    choice: Choice = Choice()
    is_listed: bool = False  # until their Leases have been, what we found in use stands

    def state(self, gateway: GatewayPeer) -> str:
        if gateway.key not in self.choice.health.answering:
            return "silent"
        return "leaving" if gateway.is_leaving else "answering"


def lanes(config: Config) -> tuple[frozenset[Network], ...]:
    """The networks of each. They follow from our flags alone, so no Lease can add to them."""
    zero = frozenset(config.access_networks + config.transit_networks)
    return zero, frozenset(config.twin_networks), frozenset(config.routed_networks)


def found(config: Config, allowed: Mapping[str, frozenset[Network]]) -> Choice:
    """What an earlier process has left, by each peer's allowed IPs. No node has a whole access network."""
    networks = lanes(config)
    gateways = {
        key: each for key, each in allowed.items() if each & (networks[Lane.ZERO] | networks[Lane.ONE])
    }
    holders = tuple(next((key for key in gateways if gateways[key] & each), None) for each in networks)
    lane = Lane.ONE if LANE_1_IS_OPEN in gateways.get(holders[Lane.ONE] or "", ()) else Lane.ZERO
    return Choice(holders[lane], lane, holders)
