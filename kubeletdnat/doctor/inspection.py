"""One reading of the cluster and of the kernel, from which `plan`, `status` and `doctor` all start."""

import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from functools import cached_property

from chains.addresses import Address, Network, is_within
from chains.errors import KernelError
from chains.ruleset import Purpose
from kubeletdnat.cluster.member import Gateway
from kubeletdnat.cluster.snapshot import Snapshot
from kubeletdnat.config import Config
from kubeletdnat.doctor.members import SeenGateway, SeenReplica
from kubeletdnat.plan.desired import NodePlan
from kubeletdnat.plan.observations import Observations
from kubeletdnat.plan.planner import Planner
from kubeletdnat.plan.topology import Peer
from kubeletdnat.sync import captured
from kubeletdnat.sync.kernel import Drift, Kernel
from kubeletdnat.sync.outcomes import Step
from kubeletdnat.wireguard import wg
from kubeletdnat.wireguard.checks import Checker


class Inspection:
    """It changes nothing, and takes no lock."""

    def __init__(self, config: Config, kernel: Kernel, snapshot: Snapshot | None) -> None:
        observations = Observations.of_snapshot(snapshot) if snapshot else Observations()
        self.config, self.network = config, kernel.routes.read()
        self.backend, self.why_backend = kernel.choice.backend.name, kernel.choice.why
        planner = Planner(config, kernel.public_key)
        for each in (kernel.inherited, observations, Observations().set(self.network)):
            self.desired = planner.update(each)
        self._round_trips: Mapping[str, float] = {}
        if known := self.desired.gateways.known:
            with closing(Checker(config.interface)) as checker:
                checker.follow(known)
                self.desired = planner.update(Observations().set(checker.run_once()))
                self._round_trips = checker.round_trips()

        kernel.reframe(self.desired.frame)
        self.whole_drift, self.unreadable = kernel.compare(self.desired, Step)
        self.captured = captured.by_remote_networks(self.desired)
        # As the kernel has them, which the plan may be about to change.
        self.peers, self.key_in_use = kernel.peers.live, kernel.peers.gateway
        self.all_nodes = [self.desired.nodes[name] for name in sorted(self.desired.nodes)]
        self.all_peers = sorted(self.desired.peers.values(), key=lambda peer: peer.name)

        self.knows_nodes, self.knows_leases = bool(snapshot), bool(snapshot and snapshot.members)
        self.own_lease = snapshot.lease(config.own_lease, kernel.public_key) if snapshot else None
        # Only the sidecar can count them, and it notes them in its Lease.
        self.failovers = self.own_lease.report.failovers if self.own_lease else 0
        leases = observations.of(Gateway).values()
        self._gateway_leases = {lease.announcement.key: lease for lease in leases if lease}

    @cached_property
    def drift(self) -> Drift:
        """Less spare rules for flows: only Leases ask for any, and an agent keeps them for one replica."""
        drift = self.whole_drift
        if self.knows_leases and not self.config.role.has_node:
            return drift
        surplus = [rule for rule in drift.rules.surplus if rule.purpose != Purpose.FLOW]
        return drift._replace(rules=replace(drift.rules, surplus=surplus))

    def nodes_at(self, address: Address) -> list[NodePlan]:
        return [each for each in self.all_nodes if address in each.addressing.addresses + each.access]

    @cached_property
    def gateways(self) -> list[SeenGateway]:
        found = self.desired.gateways._replace(in_use=self.key_in_use)
        return [
            SeenGateway(
                peer,
                self._gateway_leases[peer.key],
                found.state(peer),
                is_answering=peer.key in found.health.answering,
                is_in_use=peer.key == found.in_use,
                round_trip=self._round_trips.get(peer.key),
            )
            for peer in found.known
        ]

    @property
    def gateway_in_use(self) -> SeenGateway | None:
        return next((gateway for gateway in self.gateways if gateway.is_in_use), None)

    def is_carried(self, network: Network) -> bool:
        """Whether the interface sends it to a gateway, unless a node has a part of it."""
        live = self.peers.get(self.key_in_use or "")
        return bool(live and is_within(network, live.allowed))

    @cached_property
    def replicas(self) -> list[SeenReplica]:
        peers = {peer.name: peer for peer in self.all_peers}
        return [
            SeenReplica(
                name,
                lease,
                peers.get(name),
                is_found=name in peers and self.hears(peers[name]),
                gateway=self._gateway_leases.get(lease.report.gateway) if lease.report.gateway else None,
                uses_us=bool(self.own_lease and lease.report.gateway == self.own_lease.announcement.key),
            )
            for name, lease in sorted(self.desired.replicas.items())
        ]

    def hears(self, peer: Peer) -> bool:
        live = self.peers.get(peer.key)
        return bool(live and wg.handshake_state(live, time.time()) == "fresh")


def inspect_all(config: Config, snapshot: Snapshot) -> Inspection:
    """For `plan` and `status`, which say nothing unless all could be read."""
    seen = Inspection(config, Kernel(config), snapshot)
    for failure in seen.unreadable.values():
        raise KernelError(failure)
    return seen
