"""What the checks examine: one reading of the cluster and of the kernel."""

from dataclasses import dataclass
from functools import cached_property

from chains.addresses import Address, Destination
from chains.ruleset import Difference
from kubeletdnat.config import NODE, Config
from kubeletdnat.host.netlink import Netlink
from kubeletdnat.plan.planner import Outcome
from kubeletdnat.plan.whole import Plan
from kubeletdnat.sync import Sync

RESTORE = (
    "A running sidecar repairs this by itself, so check that it runs and read its log. "
    "`kubeletdnat reconcile` with the same flags repairs it once."
)


@dataclass
class Case:
    sync: Sync
    netlink: Netlink
    rules: Difference
    asked_for: str | None  # one node, or all
    knows_nodes: bool

    @property
    def config(self) -> Config:
        return self.sync.plan.config

    @property
    def plan(self) -> Plan:
        return self.sync.plan

    @cached_property
    def outcomes(self) -> list[Outcome]:
        names = sorted(self.plan.nodes.names())
        return [self.plan.outcome(name) for name in names if self.asked_for in (None, name)]

    @cached_property
    def translations(self) -> list[tuple[Outcome, Destination, Address]]:
        """Those that a connection to these nodes meets on this host."""
        outcomes = self.outcomes
        if self.config.role == NODE and self.plan.nodes.node(own := self.config.node_name or ""):
            outcomes = [self.plan.outcome(own)]
        return [(outcome, key, to) for outcome in outcomes for key, to in outcome.translations.items()]
