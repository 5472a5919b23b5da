"""The tunnel's peers, kept up to date through an index of claims on keys and prefixes."""

from collections import Counter

from chains.addresses import Address, Destination, Network, host_network
from chains.ruleset import Changes
from kubeletdnat.cluster.member import Gateway, Member, Report
from kubeletdnat.cluster.node import Node
from kubeletdnat.config import Config
from kubeletdnat.plan import doubts, gateways, topology, unreached
from kubeletdnat.plan.claims import Claim, Claims, Rank
from kubeletdnat.plan.desired import MeshLink
from kubeletdnat.plan.far_end import FarEnd
from kubeletdnat.plan.fixed import WIREGUARD_OVERHEAD
from kubeletdnat.plan.frozen_map import FrozenMap
from kubeletdnat.plan.gateways import Choice, GatewayPeer, Gateways, Lane
from kubeletdnat.plan.observations import Observations
from kubeletdnat.plan.prefixes import PrefixClaims
from kubeletdnat.plan.problems import Problem, Reason
from kubeletdnat.plan.topology import Candidate, Peer, PeerKind
from kubeletdnat.plan.translations import TranslationTable, Withheld

_USUAL_MTU, _LEAST_IPV6_MTU = 1420, 1280


class Mesh:
    def __init__(self, config: Config, own_key: str | None, table: TranslationTable) -> None:
        self.peers: FrozenMap[str, Peer] = FrozenMap()  # by key
        # On a node: those that its pods dial outside the mesh, with how many nodes list each.
        self.node_addresses: FrozenMap[Address, int] = FrozenMap()
        self.has_joined = False
        self.replicas: dict[str, Member] = {}
        self.balancers: tuple[Destination, ...] = ()
        self.balanced: tuple[Peer, ...] = ()
        self.gateways = Gateways()
        self.why_unreached: unreached.Unreached | None = None
        self.needs_agents = True  # on every node
        self._has_seen_agent = False  # for good, or one Node's change could change every other's problems
        self._gateways: dict[str, Member] = {}
        self._lanes = gateways.lanes(config)
        self._carried = self._lanes[Lane.ZERO] | self._lanes[Lane.ROUTED]
        self._held_by_nodes: set[Network] = set()  # of those, as when one node has all the pods
        self._has_lane_1 = True
        self._config, self._own_key, self._table = config, own_key, table
        self._far_end = FarEnd(config, table)
        self._candidates: dict[str, Candidate] = {}
        self._keys: Claims[str, None] = Claims()
        self._prefixes = PrefixClaims()
        self._listed: dict[str, list[Address]] = {}  # each node's part of `node_addresses`
        self._own_addresses: tuple[Address, ...] = ()

    def bar_lane_1(self, why: str) -> None:
        self._has_lane_1 = not why

    def apply(self, affected: set[str], observations: Observations) -> tuple[set[str], dict[Address, bool]]:
        """Take in Leases, and the nodes that the table says are `affected`. Adds whom that affects in turn.

        Returns the keys of the peers that changed, and whether each changed node address has come or gone.
        """
        config = self._config
        addresses = self._list_addresses(affected) if config.role.has_node and config.cluster_cidrs else {}
        candidates = {
            name: topology.node_candidate(entry.node, entry.access, config) if entry else None
            for name in (() if config.role.relays else affected)
            for entry in [self._table.nodes.get(name)]
        }
        self._has_seen_agent |= any(new and new.key for new in candidates.values())
        for kind, leases, known in (
            (PeerKind.REPLICA, observations.of(Member), self.replicas),
            (PeerKind.GATEWAY, observations.of(Gateway), self._gateways),
        ):
            for lease, member in leases.items():
                known.pop(name := kind.value + lease, None)
                known.update({name: member} if member else {})
                candidates[name] = topology.member_candidate(member, config) if member else None
        keys = {key for name, new in candidates.items() for key in self._claim(name, new)}
        affected.update(candidates, self._prefixes.settle())
        affected.update(claim.rank.name for key in keys for claim in self._keys.queue(key))

        if observations.of(Member):
            self._find_balancers()
            affected.update(self.replicas)
        keys.update(one.key for name in affected if (one := self._candidates.get(name)) and one.key)
        own = self._find_ourselves()
        held, lane = self._held_by_nodes.copy(), self.gateways.choice.lane
        before = self._review(keys)
        if config.role.dials:
            # No Node can displace a gateway.
            if observations.by_kind.keys() != {Node} or held != self._held_by_nodes:
                before = self._review(self._find_gateways(observations)) | before
            leases = {each.key: self._gateways[each.name] for each in self.gateways.known}
            affected |= self._far_end.apply(observations, leases, self.gateways.choice, own)
            affected.update(self._table.nodes if lane != self.gateways.choice.lane else ())
        if self.needs_agents != (needs_agents := self._needs_agents()):
            self.needs_agents = needs_agents
            affected.update(self._table.nodes)
        if config.role.dials:
            self.why_unreached = self._why_unreached(own)
        if self.balancers or self.balanced:
            replicas = map(self.peer_named, sorted(self.replicas))
            self.balanced = tuple(peer for peer in replicas if peer and peer.balancers)
        return {key for key, old in before.items() if old != self.peers.get(key)}, addresses

    def steer(self, affected: set[str]) -> Changes:
        """Put these nodes on the open lane, and keep each from an access address that may not lead to it."""
        if not self._config.role.dials:
            return {}
        names = (name for name in affected if name in self._table.nodes)
        nodes = {name: (self._withheld(name), bool(self.peer_named(name))) for name in names}
        twins = self._config.twins if self.gateways.choice.lane == Lane.ONE else ()
        changes, also_affected = self._table.steer(nodes, tuple(self._far_end.shadows), twins)
        affected |= also_affected
        return changes

    @property
    def report(self) -> Report:
        if self._config.role.relays and any(each.report.asks for each in self.replicas.values()):
            return Report(maps=doubts.answers(self.replicas.values(), self._table.translations))
        return Report(asks=self._far_end.questions)

    def link(self, underlay_mtu: int) -> MeshLink:
        # Jumbo frames would have to be on every path, and we see only our first hop.
        mtu = min(_USUAL_MTU, underlay_mtu - WIREGUARD_OVERHEAD) if underlay_mtu else _USUAL_MTU
        least = _LEAST_IPV6_MTU if 6 in self._config.families else 0
        return MeshLink(self._own_addresses, self._config.mtu or max(mtu, least))

    def problems(self, name: str) -> tuple[Problem, ...]:
        if not (candidate := self._candidates.get(name)):
            return ()
        is_served = not self.needs_agents and name in self._table.nodes and name != self._config.own_node
        problems = [each for each in candidate.problems if not (is_served and each.reason == Reason.NO_KEY)]
        if candidate.key and (holder := self._keys.queue(candidate.key)[0].rank.name) != name:
            problems.append(Problem(Reason.KEY_TAKEN, f"its public key is held by {holder}", holder))
        for prefix in candidate.prefixes:
            if blocker := self._prefixes.blocker(name, prefix):
                problems.append(
                    Problem(Reason.PREFIX_TAKEN, f"{prefix} overlaps a prefix of {blocker}", blocker)
                )
        return tuple(problems)

    def peer_named(self, name: str) -> Peer | None:
        candidate = self._candidates.get(name)
        peer = self.peers.get(candidate.key or "") if candidate else None
        return peer if peer and peer.name == name else None

    def _withheld(self, name: str) -> Withheld:
        withheld: Withheld = {}
        for access in self._table.nodes[name].access:
            # Nodes with one target share an access address, but WireGuard leads it to only one of them.
            if self._prefixes.blocker(name, host_network(access)):
                withheld[access] = None
            elif (objection := self._far_end.objection(access)) and not self.peer_named(name):
                withheld[access] = objection
        return withheld

    def _review(self, keys: set[str]) -> dict[str, Peer | None]:
        """Returns what each peer that changed was before."""
        after = {key: peer for key in keys if (peer := self._peer(key)) != self.peers.get(key)}
        before = {key: self.peers.get(key) for key in after}
        self.peers = self.peers.updated(after)
        for peers, note in (
            (before.values(), self._held_by_nodes.difference_update),
            (after.values(), self._held_by_nodes.update),
        ):
            for peer in peers:
                if peer and peer.kind != PeerKind.GATEWAY:
                    note(peer.allowed & self._carried)
        return before

    def _find_gateways(self, observations: Observations) -> set[str]:
        """Returns the keys whose peers that may change."""
        before = self.gateways
        is_listed = before.is_listed or Gateway in observations.by_kind
        self.gateways = before._replace(choice=observations.the(Choice) or before.choice, is_listed=is_listed)
        self.gateways = self.gateways._replace(known=tuple(self._usable_gateways()))
        return {each.key for each in before.known + self.gateways.known}

    def _why_unreached(self, own: Member | None) -> unreached.Unreached | None:
        if not self._table.nodes:  # no gateway can run, and none is missed
            return None
        if self.gateways.known:
            others = [replica for replica in self.replicas.values() if replica is not own]
            return unreached.despite_gateways(self._config, self.gateways, own, others)
        return None if self.needs_agents else unreached.without_gateways(self._config)

    def _needs_agents(self) -> bool:
        config = self._config
        if config.role.has_node:
            # An agent that carries pods needs one on each other node. Any other goes by the replicas.
            has_gateway = any(replica.report.gateway for replica in self.replicas.values())
            return bool(config.cluster_cidrs) or not has_gateway
        is_meant = config.gateway_image or (config.remote_networks and config.names_remote_networks)
        if config.role.relays or is_meant or self.gateways.known:
            return False
        return bool(config.cluster_cidrs) or self._has_seen_agent

    def _usable_gateways(self) -> list[GatewayPeer]:
        usable = []
        for name in self._likeliest_gateways():
            if self.peer_named(name) and (addresses := self._granted(self._candidates[name])):
                usable.append(self._gateway(name, tuple(addresses)))
                if len(usable) == gateways.MOST_GATEWAYS:
                    break
        return sorted(usable, key=lambda gateway: self._candidates[gateway.name].rank)

    def _gateway(self, name: str, addresses: tuple[Network, ...]) -> GatewayPeer:
        lease = self._gateways[name]
        disagreement = self._far_end.disagreement(lease.settings)
        barred = self._held_by_nodes.union(disagreement.misread if disagreement else ())
        if disagreement or not (lease.has_lane_1 and self._has_lane_1):
            barred |= self._lanes[Lane.ONE]
        lanes, report = tuple(networks - barred for networks in self._lanes), lease.report
        names = name, lease.holder, lease.announcement.key, lease.created
        return GatewayPeer(*names, addresses, lanes, report.is_leaving, bool(report.trouble), disagreement)

    def _likeliest_gateways(self) -> list[str]:
        """Those that show life come first, and then the newest: a crash loop leaves many Leases behind."""
        choice = self.gateways.choice
        in_use = {choice.in_use, *(replica.report.gateway for replica in self.replicas.values())}

        def promise(name: str) -> tuple[bool, bool, bool, bool, Rank]:
            candidate, hears = self._candidates[name], self._gateways[name].report.hears
            is_answering = candidate.key in choice.health.answering
            is_ours = candidate.key in (choice.in_use, *choice.holders)
            return is_ours, is_answering, self._own_key in hears, candidate.key in in_use, candidate.rank

        return sorted(self._gateways, key=promise, reverse=True)

    def _find_balancers(self) -> None:
        oldest_first = sorted(self._candidates[name] for name in self.replicas)
        self.balancers = topology.balancers(self._config, oldest_first, self.balancers)

    def _granted(self, candidate: Candidate) -> list[Network]:
        return [each for each in candidate.prefixes if not self._prefixes.blocker(candidate.rank.name, each)]

    def _peer(self, key: str) -> Peer | None:
        if not (winner := self._keys.winner(key)):
            return None
        granted = self._granted(candidate := self._candidates[winner.rank.name])
        for gateway in self.gateways.known:
            if (gateway.key, gateway.name) == (key, winner.rank.name):
                granted += gateway.allowed(self.gateways.choice).difference(gateway.addresses)
        return topology.peer(self._config, self._own_key, candidate, granted, self.balancers)

    def _claim(self, name: str, new: Candidate | None) -> list[str]:
        """Returns the keys that it had and has."""
        if (old := self._candidates.pop(name, None)) and old.key:
            self._keys.drop(old.key, Claim(old.rank, None))
        self._prefixes.claim(name, new.rank if new else None, new.prefixes if new else ())
        if new:
            self._candidates[name] = new
            if new.key:
                self._keys.add(new.key, Claim(new.rank, None))
        return [one.key for one in (old, new) if one and one.key]

    def _find_ourselves(self) -> Member | None:
        """Returns our Lease. While the cluster has forgotten us, the interface keeps its addresses."""
        leases = self._gateways if self._config.role.relays else self.replicas
        claimants = (claim.rank.name for claim in self._keys.queue(self._own_key or ""))
        own = next((name for name in claimants if name in leases and self._config.role.has_lease), None)
        if entry := self._table.nodes.get(self._config.own_node or ""):
            self._own_addresses = entry.access
        elif own:  # anybody can write our key into a Lease, so its addresses are checked like any other's
            self._own_addresses = tuple(each.network_address for each in self._candidates[own].prefixes)
        self.has_joined = bool(entry or own)
        return leases[own] if own else None

    def _list_addresses(self, names: set[str]) -> dict[Address, bool]:
        pods, counts, steps = self._config.cluster_cidrs, self.node_addresses, Counter[Address]()
        for name in names:
            steps.subtract(self._listed.pop(name, ()))
            if entry := self._table.nodes.get(name):
                addresses = entry.addressing.addresses
                self._listed[name] = [one for one in addresses if not any(one in network for network in pods)]
                steps.update(self._listed[name])
        after = {address: counts.get(address, 0) + step or None for address, step in steps.items()}
        self.node_addresses = counts.updated(after)
        return {address: bool(now) for address, now in after.items() if bool(now) != (address in counts)}
