"""From observations to the desired state, at a cost that depends on the change and not on the fleet."""

from collections import Counter
from collections.abc import Set

from chains.addresses import Address, Destination, Network
from chains.ruleset import FIRST_EPHEMERAL_PORT, merge
from kubeletdnat.cluster.member import Report
from kubeletdnat.cluster.node import Node
from kubeletdnat.config import Config
from kubeletdnat.plan import fixed, routes
from kubeletdnat.plan.desired import Delta, Desired, MeshLink, NodePlan
from kubeletdnat.plan.frozen_map import FrozenMap
from kubeletdnat.plan.gateways import Gateways, Lane
from kubeletdnat.plan.mesh import Mesh
from kubeletdnat.plan.network import LocalNetwork
from kubeletdnat.plan.observations import ApiServer, Observations
from kubeletdnat.plan.problems import Problem
from kubeletdnat.plan.seed import CalledInIPv6, Seed, Sidecar
from kubeletdnat.plan.topology import Peer
from kubeletdnat.plan.translations import TranslationTable
from kubeletdnat.plan.way_table import WayTable
from kubeletdnat.plan.ways import Entry, Key, Outlook

_NO_LINK, _NO_PEERS, _NO_GATEWAYS, _NO_REPORT = MeshLink(), FrozenMap[str, Peer](), Gateways(), Report()
_NO_TRANSLATIONS, _NO_OUTLOOK = FrozenMap[Destination, Address](), Outlook()


class Planner:
    def __init__(self, config: Config, own_key: str | None = None) -> None:
        self._config, self._frame, self._sysctls = config, fixed.frame(config), fixed.sysctls(config)
        self._api = ApiServer(frozenset())
        self._network: LocalNetwork | None = None  # and no routes, until it has been read
        self._table = TranslationTable(config)
        self._mesh = Mesh(config, own_key, self._table) if config.wireguard else None
        self._ways = WayTable(config, self._table) if config.has_socket else None
        self._is_listed, self._seed = False, Seed()
        self._problems: FrozenMap[str, tuple[Problem, ...]] = FrozenMap()
        self._first_problems: Counter[str] = Counter()
        self._nodes: FrozenMap[str, NodePlan] = FrozenMap()
        self._routing = routes.Routing()
        self._unrouted = routes.Unrouted(config, {}, None, self._routing)

    def update(self, observations: Observations) -> Desired:
        nodes, table, mesh = observations.of(Node), self._table, self._mesh
        framed_for, routed_for = self._frame_inputs(), self._route_inputs()
        self._api = observations.the(ApiServer) or self._api
        self._network = observations.the(LocalNetwork) or self._network

        changes, affected = table.apply(nodes, self._api.endpoints)
        peers: Set[str] = frozenset()
        addresses: dict[Address, bool] = {}
        if mesh:
            if self._network and routed_for != self._route_inputs():
                mesh.bar_lane_1(routes.why_no_twins(self._config, self._network, self._api.endpoints))
            peers, addresses = mesh.apply(affected, observations)
            merge(changes, mesh.steer(affected))
        problems = self._review_problems(affected)
        self._is_listed |= Node in observations.by_kind
        changed_ways: dict[Key, Entry | None] = {}
        if ways := self._ways:
            changed_ways, changes = ways.apply(changes, affected, self._problems), {}
        # A `--route` gives way to a peer's endpoint, so it depends on the peers too.
        is_rerouted = routed_for != self._route_inputs() or bool(peers and self._config.routes)
        node_routes = self._reroute() if is_rerouted else self._unrouted.apply(changes)
        inputs = self._frame_inputs()
        if inputs != framed_for and (frame := fixed.frame(self._config, *inputs)) != self._frame:
            self._frame = frame
        self._nodes = self._nodes.updated({name: self._node_plan(name) for name in affected})
        self._seed = self._seed.updated(observations.of(Sidecar))
        if observations.the(CalledInIPv6):
            self._sysctls = fixed.sysctls(self._config, [6])

        role = self._config.role
        return Desired(
            frame=self._frame,
            translations=self._in_the_kernel(),
            refused=(_NO_TRANSLATIONS if ways else table.refused).keys(),
            node_addresses=mesh.node_addresses.keys() if mesh else (),
            routing=self._routing,
            node_routes=self._unrouted.addresses.keys(),
            link=mesh.link(self._network.underlay_mtu if self._network else 0) if mesh else _NO_LINK,
            peers=mesh.peers if mesh else _NO_PEERS,
            balanced=mesh.balanced if mesh else (),
            gateways=mesh.gateways if mesh else _NO_GATEWAYS,
            report=mesh.report if mesh else _NO_REPORT,
            sysctls=self._sysctls,
            ways=ways.entries if ways else {},
            outlook=ways.outlook(mesh, self._network, is_listed=self._is_listed) if ways else _NO_OUTLOOK,
            seed=self._seed,
            delta=Delta(changes, addresses, node_routes, peers, nodes.keys(), problems, changed_ways),
            nodes=self._nodes,
            holders=table.holders,
            problems=self._problems,
            first_problems=self._first_problems.copy(),
            has_joined=not mesh or mesh.has_joined,
            replicas=mesh.replicas.copy() if mesh else {},
            needs_agents=bool(mesh and mesh.needs_agents),
            has_gateway=bool(mesh and (mesh.gateways.choice.in_use or role.relays)),
            expects_gateways=bool(mesh and role.dials and not mesh.needs_agents),
            why_unreached=mesh.why_unreached if mesh else None,
        )

    def _in_the_kernel(self) -> FrozenMap[Destination, Address]:
        return _NO_TRANSLATIONS if self._ways else self._table.translations

    def _frame_inputs(
        self,
    ) -> tuple[Set[Destination], tuple[Destination, ...], tuple[Network, ...], int, Lane]:
        first_own_port = self._network.first_own_port if self._network else FIRST_EPHEMERAL_PORT
        balancers, lane = (
            (self._mesh.balancers, self._mesh.gateways.choice.lane) if self._mesh else ((), Lane.ZERO)
        )
        return self._api.endpoints, balancers, self._routing.closed, first_own_port, lane

    def _route_inputs(self) -> tuple[ApiServer, LocalNetwork | None, bool]:
        return self._api, self._network, bool(self._mesh and self._mesh.gateways.choice.in_use)

    def _reroute(self) -> bool:
        api, network, has_gateway = self._route_inputs()
        if network is None:
            return False
        peers = self._mesh.peers.values() if self._mesh else ()
        self._routing = routes.routing(self._config, network, api.endpoints, peers, has_gateway)
        self._unrouted = routes.Unrouted(self._config, self._in_the_kernel(), network, self._routing)
        return True

    def _review_problems(self, names: set[str]) -> dict[str, tuple[Problem, ...]]:
        """Returns those that changed."""
        changed = {}
        for name in names:
            now = self._table.problems(name) + (self._mesh.problems(name) if self._mesh else ())
            if now != (before := self._problems.get(name, ())):
                changed[name] = now
                if name in self._table.nodes or name in self._nodes:  # it is a node, or was one
                    self._first_problems.subtract(problem.reason for problem in before[:1])
                    self._first_problems.update(problem.reason for problem in now[:1])
        self._problems = self._problems.updated({name: now or None for name, now in changed.items()})
        return changed

    def _node_plan(self, name: str) -> NodePlan | None:
        if not (entry := self._table.nodes.get(name)):
            return None
        peer = self._mesh.peer_named(name) if self._mesh else None
        translations, problems = self._table.granted(name), self._problems.get(name, ())
        return NodePlan(entry.node, entry.addressing, entry.access, entry.via, translations, problems, peer)
