"""What a round says of the kernel. It is immutable, so any thread may read it at any time."""

from collections.abc import Mapping
from typing import NamedTuple

from kubeletdnat.cluster.member import Report
from kubeletdnat.plan.gateways import Gateways
from kubeletdnat.plan.network import LocalNetwork
from kubeletdnat.plan.unreached import Unreached
from kubeletdnat.sync.outcomes import Outcome, Step
from kubeletdnat.wireguard.wg import LivePeer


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
    lost: frozenset[str] = frozenset()  # those of the replicas that have long been missing
    live_peers: Mapping[str, LivePeer] = {}  # as last read
    gateways: Gateways = Gateways()
    why_unreached: Unreached | None = None
    report: Report = Report()  # the plan's part of what we announce
