"""What the checks examine: one reading of the cluster and of the kernel."""

import contextlib
from dataclasses import dataclass
from functools import cached_property

from chains.addresses import Address, Destination
from chains.conntrack import Conntrack
from chains.ruleset import Difference
from kubeletdnat.config import NODE, Config
from kubeletdnat.doctor.findings import sample
from kubeletdnat.host.netlink import Link, Netlink
from kubeletdnat.observe.dial import Call, Result
from kubeletdnat.observe.probe import probe_all
from kubeletdnat.plan.planner import Outcome
from kubeletdnat.plan.whole import Plan
from kubeletdnat.sync import Sync

RESTORE = (
    "A running sidecar repairs this by itself: check that it runs with these flags, and read its log. "
    "`kubeletdnat reconcile` repairs it once."
)
_MOST_FOLLOWED = 200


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

    @property
    def tunnel(self) -> Link | None:
        return self.sync.network.routes.link

    @cached_property
    def interface_names(self) -> dict[int | None, str]:
        return {link.number: link.name for link in self.netlink.links()}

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

    @cached_property
    def followed(self) -> list[tuple[Outcome, Destination, Address]]:
        """The translations that we follow through routes and other people's rules, which takes time."""
        return list(sample(self.translations, _MOST_FOLLOWED))

    def dial(self, calls: list[Call]) -> list[tuple[Call, Result]]:
        with contextlib.closing(Conntrack()) as conntrack:
            return list(probe_all(calls, self.netlink, conntrack))
