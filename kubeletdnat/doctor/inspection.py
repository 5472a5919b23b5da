"""One reading of the cluster and of the kernel, from which `plan`, `status` and `doctor` all start."""

import time
from dataclasses import replace
from functools import cached_property
from ipaddress import ip_network

from chains.addresses import Address, Network, is_within
from chains.errors import KernelError
from chains.ruleset import Purpose, remap_address
from kubeletdnat.cluster.member import Gateway
from kubeletdnat.cluster.snapshot import Snapshot
from kubeletdnat.config import Config
from kubeletdnat.doctor.members import SeenGateway, SeenReplica
from kubeletdnat.plan.desired import NodePlan
from kubeletdnat.plan.gateways import Lane
from kubeletdnat.plan.observations import Observations
from kubeletdnat.plan.planner import Planner
from kubeletdnat.plan.topology import Peer
from kubeletdnat.sync import captured
from kubeletdnat.sync.kernel import Drift, Kernel
from kubeletdnat.sync.outcomes import Step
from kubeletdnat.wireguard import wg


class Inspection:
    """It changes nothing, and takes no lock."""

    def __init__(
        self, config: Config, kernel: Kernel, snapshot: Snapshot | None, *, steers: bool = False
    ) -> None:
        """If it `steers`, the plan has the gateway that we would choose, and not the one that is in use."""
        observations = Observations.of_snapshot(snapshot) if snapshot else Observations()
        self.config, self.network = config, kernel.routes.read()
        self.backend, self.why_backend = kernel.choice.backend.name, kernel.choice.why
        planner = Planner(config, kernel.public_key)
        tunnel, self.found = kernel.tunnel, kernel.tunnel.choice  # as the kernel has it
        for each in (Observations().set(self.found), observations, Observations().set(self.network)):
            self.desired = planner.update(each)
        tunnel.observe(self.desired)
        if (choice := tunnel.examine(steers=steers)) != self.found:
            self.desired = planner.update(Observations().set(choice))

        kernel.reframe(self.desired.frame)
        self.whole_drift, self.unreadable = kernel.compare(self.desired, Step)
        self.captured = captured.by_remote_networks(self.desired)
        self.peers, self._round_trips = tunnel.peers.live, tunnel.round_trips()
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
        gateways, found, choice = self.desired.gateways, self.found, self.desired.gateways.choice
        drains = self.own_lease.report.drains if self.own_lease else ()
        return [
            SeenGateway(
                peer,
                self._gateway_leases[peer.key],
                gateways.state(peer),
                is_answering=peer.key in choice.health.answering,
                is_in_use=peer.key == found.in_use,
                round_trip=self._round_trips.get(peer.key),
                lanes=[lane for lane in found.lanes_of(peer.key) if lane != Lane.ROUTED],
                is_draining=peer.key in drains,
                misses=choice.health.failing.get(peer.key, ""),
            )
            for peer in gateways.known
        ]

    @property
    def gateway_in_use(self) -> SeenGateway | None:
        return next((gateway for gateway in self.gateways if gateway.is_in_use), None)

    def is_carried(self, network: Network) -> bool:
        """Whether the interface sends it to a gateway, unless a node has a part of it."""
        live, twins = self.peers.get(self.found.in_use or ""), self.config.twins
        if self.found.lane == Lane.ONE and (twin := remap_address(network.network_address, twins)):
            network = ip_network((twin, network.prefixlen))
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


def inspect_all(config: Config, snapshot: Snapshot, *, steers: bool = False) -> Inspection:
    """For `plan` and `status`, which say nothing unless all could be read."""
    seen = Inspection(config, Kernel(config), snapshot, steers=steers)
    for failure in seen.unreadable.values():
        raise KernelError(failure)
    return seen
