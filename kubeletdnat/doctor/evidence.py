"""What the checks examine: an inspection, narrowed to what doctor is asked about."""

from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

from chains.addresses import Address, Destination, Network
from chains.conntrack import Conntrack
from chains.errors import KernelError
from chains.ruleset import Remap
from kubeletdnat.cluster.snapshot import Snapshot
from kubeletdnat.config import Config
from kubeletdnat.doctor.findings import sample
from kubeletdnat.doctor.inspection import Inspection
from kubeletdnat.doctor.subject import Question, look_up
from kubeletdnat.host.netlink import Netlink
from kubeletdnat.observe.dial import is_routed_into
from kubeletdnat.plan import routes
from kubeletdnat.plan.calls import Call, call_to, calls_to
from kubeletdnat.plan.desired import NodePlan
from kubeletdnat.plan.longest_prefix import first_host
from kubeletdnat.plan.network import Route
from kubeletdnat.plan.topology import PeerKind
from kubeletdnat.sync.kernel import Drift, Kernel
from kubeletdnat.sync.outcomes import Step
from kubeletdnat.wireguard import wg

RESTORE = (
    "A running sidecar repairs this by itself: check that it runs with these flags, and read its log. "
    "`kubeletdnat reconcile` repairs it once."
)
_MOST_FOLLOWED = 200
_HTTPS = 443


class Crossing(NamedTuple):
    """A connection for a remote network, as our rules on this host meet it."""

    dialled: Destination
    sent_to: Address
    is_guess: bool = False  # it stands for a network in which we know no target


class Evidence(Inspection):
    def __init__(
        self, config: Config, kernel: Kernel, snapshot: Snapshot | None, question: Question, deadline: float
    ) -> None:
        super().__init__(config, kernel, snapshot)
        self.netlink, self.conntrack, self.public_key = Netlink(), Conntrack(), kernel.public_key
        self.frame, self.tunnel = self.desired.frame, self.network.tunnel
        self.subject = look_up(question, self, self.enters_tunnel, deadline)
        self.asked_for = self.subject.node  # or none in particular
        self.rules = self.drift_in(Step.RULES).rules

    def enters_tunnel(self, address: Address) -> bool:
        return is_routed_into(self.netlink, self.tunnel, address)

    @property
    def live_peers(self) -> Mapping[str, wg.LivePeer]:
        self.drift_in(Step.PEERS)
        return self.peers

    @property
    def beyond(self) -> tuple[Network, ...]:
        """Those that belong in the tunnel. A replica checks its gateways in the member network."""
        config, has_gateway = self.config, self.desired.gateways.choice.in_use or self.found.in_use
        twins = () if self.desired.routing.why_no_twins else routes.question(config).twins
        return routes.networks_beyond(config) + (config.tunnel_networks if has_gateway else ()) + twins

    def goes_by_gateway(self, sent_to: Address) -> bool:
        """On a replica: whether no node's agent takes it."""
        agents = (peer for peer in self.desired.peers.values() if peer.kind != PeerKind.GATEWAY)
        is_direct = any(sent_to in network for peer in agents for network in peer.allowed)
        return self.config.role.dials and not is_direct

    @property
    def networks(self) -> list[Network]:
        """Those that the flags route into the tunnel, and that are not refused."""
        return [each for each in self.beyond if each not in self.desired.routing.conflicts]

    @cached_property
    def routes(self) -> list[Route]:
        return self.netlink.routes()

    def drift_in(self, step: Step) -> Drift:
        """Raises if this step's part could not be read."""
        if step in self.unreadable:
            raise KernelError(self.unreadable[step])
        return self.drift

    def name_of(self, number: int | None) -> str | None:
        link = self.netlink.link(number) if number else None
        return link.name if link else None

    @cached_property
    def nodes(self) -> list[NodePlan]:
        if self.asked_for or not self.subject.is_a_target:
            return [planned for planned in self.all_nodes if self.asked_for in (None, planned.node.name)]
        calls = self.subject.calls
        return [planned for planned in self.all_nodes if any(self._goes_by(planned, call) for call in calls)]

    def _goes_by(self, planned: NodePlan, call: Call) -> bool:
        is_translated = call.destination in planned.translations or (
            call.sent_to in planned.translations.values() and not self.is_remote(call.destination)
        )
        return is_translated or bool(
            planned.peer and any(call.sent_to in net for net in planned.peer.allowed)
        )

    @cached_property
    def expected_up(self) -> list[NodePlan]:
        return [planned for planned in self.nodes if self.asked_for or planned.node.ready]

    @cached_property
    def translations(self) -> list[tuple[NodePlan, Destination, Address]]:
        """Those that a connection to these nodes meets on this host."""
        own = self.desired.nodes.get(self.config.own_node or "")
        nodes = [own] if own else self.nodes
        if self.config.has_socket:  # its dials are not translated
            calls = ((each, call.direct) for each in nodes for call in calls_to(each, self.config))
            return [(planned, call.destination, call.sent_to) for planned, call in calls]
        return [(planned, key, to) for planned in nodes for key, to in planned.translations.items()]

    @cached_property
    def followed(self) -> list[tuple[NodePlan, Destination, Address]]:
        """The translations that we follow through routes and other people's rules, which takes time."""
        return list(sample(self.translations, _MOST_FOLLOWED))

    def is_remote(self, destination: Destination) -> bool:
        return any(destination.address in network for network, _ in self.config.remote_networks)

    @cached_property
    def crossings(self) -> list[Crossing]:
        """Those to the targets and, asked about everything, one for each remote network that has none."""
        known = [call.destination for call in self.subject.calls]
        # A gateway has no translation of its own for a node that goes by its transit address.
        by_transit = (planned for planned in self.nodes if planned.transit and not self.config.role.dials)
        known += [call.destination for planned in by_transit for call in calls_to(planned, self.config)]
        found = list(filter(None, map(self._crossing, dict.fromkeys(known))))
        for network, _ in self.config.remote_networks if self.subject.question is None else ():
            if not any(destination.address in network for destination in known):
                guesses = (first_host(network), network[network.num_addresses // 2], network[-1])
                ways = filter(None, (self._crossing(Destination(address, _HTTPS)) for address in guesses))
                found += [way._replace(is_guess=True) for way in ways][:1]
        return list(sample(found, _MOST_FOLLOWED))

    def _crossing(self, destination: Destination) -> Crossing | None:
        address, port = destination
        if self.config.has_socket:
            call = call_to(destination, self.desired, self.config)
            return call and Crossing(call.direct.destination, call.sent_to)
        if self.config.role.dials:
            to = None if destination in self.desired.translations else self.frame.remap(destination)
            return Crossing(destination, to) if to else None
        for transit, network in self.frame.remapped:
            if address in network:
                return Crossing(Destination(Remap(network, transit).apply(address), port), address)
        return None

    @cached_property
    def host_node(self) -> str | None:
        """The node in whose own network this gateway runs, if it has remote networks."""
        if not (self.config.role.relays and self.config.remote_networks):
            return None
        own = self.netlink.addresses()
        return next((each.node.name for each in self.all_nodes if own & {*each.addressing.addresses}), None)
