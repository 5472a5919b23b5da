"""What a round says of the kernel. It is immutable, so any thread may read it at any time."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from chains.addresses import Destination
from chains.ruleset import Difference
from kubeletdnat.cluster.member import Report
from kubeletdnat.host import sysctls
from kubeletdnat.host.routes import RouteDiff
from kubeletdnat.plan.desired import NodePlan
from kubeletdnat.plan.gateways import Gateways
from kubeletdnat.plan.network import LocalNetwork
from kubeletdnat.plan.unreached import Unreached
from kubeletdnat.sync.outcomes import Outcome, Step
from kubeletdnat.wireguard.peers import PeerDiff
from kubeletdnat.wireguard.wg import LivePeer


class Drift(NamedTuple):
    """How the kernel differs from the desired state. False when it does not."""

    link: list[str]
    routes: RouteDiff
    rules: Difference
    peers: PeerDiff
    forwarding: list[str]
    leftovers: list[str]  # the other backends that hold rules of ours

    def __bool__(self) -> bool:
        return any(self)

    def faults(self, nodes: Iterable[NodePlan]) -> Iterator[str]:
        """For each node, what keeps it from working though the plan provides for it, or ""."""
        unwritten = {setting.key for setting in self.peers.write}
        common = [f"the kernel lacks `{rule}`" for rule in self.rules.missing[:1]]
        common += [f"somebody has added `{rule}`" for rule in self.rules.surplus[:1]]
        off = [f"{sysctls.dotted(name)} is 0" for name in self.forwarding[:1]]
        for node in nodes:
            if any(map(self.rules.affects, node.translations)):
                yield "its rules are missing from the kernel, or wrong"
            elif node.peer and node.peer.key in unwritten and not common:
                yield "its peer is not in the interface"
            else:
                yield next(iter(common + off), "") if node.translations or node.transit or node.peer else ""


class Status(NamedTuple):
    backend: str
    why_backend: str
    network: LocalNetwork = LocalNetwork()
    refusals: tuple[str, ...] = ()  # why each network that should have a route has none
    is_programmed: bool = False  # each step that carries packets has worked once
    failures: Mapping[Step, str] = {}  # of the steps that are failing now
    outcomes: Mapping[Step, Outcome] = {}  # of the steps that ran in this round
    rules: int = 0  # translations in the kernel
    nodes: Mapping[str, int] = {}  # how many are programmed, are pending, or have each first problem
    peers: int = 0
    hears: frozenset[str] = frozenset()  # the keys of the gateways that answer, or the replicas found
    live_peers: Mapping[str, LivePeer] = {}  # as last read
    gateways: Gateways = Gateways()  # with the one that the kernel has in use
    why_unreached: Unreached | None = None
    report: Report = Report()  # the plan's part of what we announce
    round_trips: Mapping[str, float] = {}  # only from `inspect`: to each gateway that answers, by key
    drift: Drift = Drift([], RouteDiff([], []), Difference(), PeerDiff([], []), [], [])  # only from `inspect`
    captured: tuple[Destination, ...] = ()  # likewise: open connections that a remote network would take
