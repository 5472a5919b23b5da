"""The kernel as a round sees it: a function for each step, and a way to look without writing."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple, TypeVar

from chains import choice
from chains.addresses import Network
from chains.errors import KernelError
from chains.lock import WriterLock
from chains.ruleset import Difference, Frame
from kubeletdnat.config import Config
from kubeletdnat.host import routes, sysctls
from kubeletdnat.host.netlink import Netlink
from kubeletdnat.host.privileges import require_net_admin
from kubeletdnat.host.routes import RouteDiff
from kubeletdnat.plan import fixed
from kubeletdnat.plan.desired import Desired, MeshLink, NodePlan
from kubeletdnat.sync import captured
from kubeletdnat.sync.census import Census
from kubeletdnat.sync.conntrack import Sweeper
from kubeletdnat.sync.outcomes import Outcome, Result, Scope, Step, Trigger
from kubeletdnat.sync.routes import Routes
from kubeletdnat.sync.rules import Rules
from kubeletdnat.wireguard.device import Device, ensure_key, find_key
from kubeletdnat.wireguard.peers import PeerDiff
from kubeletdnat.wireguard.tunnel import Tunnel

T = TypeVar("T")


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

    def shared_faults(self, ignored: Container[Network | None] = ()) -> list[str]:
        """What harms every node and remote network, less the lost rules of `ignored` networks."""
        return [
            *(f"the kernel lacks `{rule}`" for rule in self.rules.missing if rule.network not in ignored),
            *(f"somebody has added `{rule}`" for rule in self.rules.surplus),
            *(f"{sysctls.dotted(name)} is 0" for name in self.forwarding),
        ]

    def faults(self, nodes: Iterable[NodePlan]) -> Iterator[str]:
        """For each node, what keeps it from working though the plan provides for it, or ""."""
        unwritten = {setting.key for setting in self.peers.write}
        shared = next(iter(self.shared_faults()), "")
        for node in nodes:
            if any(map(self.rules.affects, node.translations)):
                yield "its rules are missing from the kernel, or wrong"
            elif node.peer and node.peer.key in unwritten and not (self.rules.missing or self.rules.surplus):
                yield "its peer is not in the interface"
            else:
                yield shared if node.translations or node.transit or node.peer else ""


class Kernel:
    """A step raises KernelError or OSError to be tried again."""

    def __init__(self, config: Config, *, makes_key: bool = False, is_patient: bool = False) -> None:
        """Changes nothing, unless it makes the mesh's key file. With patience, gateways get time to call."""
        require_net_admin()
        self._netlink = netlink = Netlink()
        key = (ensure_key if makes_key else find_key)(config, netlink) if config.wireguard else None
        self._traces = routes.traces(
            netlink, config.access_networks + config.transit_networks + config.twin_networks
        )
        frame = replace(fixed.frame(config), traces=self._traces)
        self.choice = choice.choose(config.backend, choice.every_backend(frame, config.max_chain_rules))
        self.lock = WriterLock()
        self.public_key = key.public if key else None
        self.routes = Routes(config, netlink)
        self._rules, self._sweeper = Rules(self.choice), Sweeper(self._traces.networks)
        self._device = Device(config, netlink, key)
        self.tunnel = Tunnel(config, self._device, self.public_key, is_patient=is_patient)
        self._link = MeshLink()  # as last mended
        self.census = census = Census() if config.role.serves_a_seed else None
        self.steps: Mapping[Step, Callable[[Desired, Scope], Outcome]] = {
            step: action
            for step, action, applies in (
                (Step.LINK, self._mend_link, config.wireguard),
                (Step.ROUTES, self.routes.write, not census),
                (Step.DRIFT_CHECK, self._rules.check_drift, True),
                (Step.RULES, self._rules.write, True),
                (Step.NODE_ROUTES, self.routes.write_to_nodes, not census),
                (Step.PEERS, self._write_peers, config.wireguard),
                (Step.FLOWS, self._follow_rules, config.wireguard),
                (Step.FORWARDING, self._switch_on, fixed.sysctls(config)),
                (Step.LEFTOVERS, self._rules.remove_leftovers, True),
                (Step.CONNTRACK, census.take if census else self._sweeper.sweep, True),
                (Step.STREAMS, captured.reset_unmapped, frame.remaps_outbound),
            )
            if applies
        }

    def note(self, desired: Desired) -> None:
        self._rules.note(desired.delta)
        self._sweeper.note(desired.delta.translations)
        self.tunnel.observe(desired)

    def reframe(self, frame: Frame) -> None:
        self._rules.reframe(replace(frame, traces=self._traces))

    def prepare(self, desired: Desired, *, with_routes: bool) -> dict[Step, Outcome]:
        """What must not wait for the first list of Nodes."""
        with_routes = with_routes or desired.frame.remaps_outbound
        routes = self.routes.write(desired, Scope.KERNEL) if with_routes else self.routes.drop_stale(desired)
        rules = self._rules.write_frame(desired)
        if rules.wrote:
            captured.reset_unmapped(desired, Scope.KERNEL)
        return {Step.ROUTES: routes, Step.RULES: rules}

    def watch(self) -> list[int]:
        """Descriptors that turn readable when the network changes and, if it says so, when rules do."""
        self._network_events = self._netlink.subscribe()
        rules = self.choice.backend.watch()
        return [self._network_events.fileno(), *([] if rules is None else [rules])]

    def hear(self, descriptor: int) -> Trigger | None:
        if descriptor != self._network_events.fileno():
            return Trigger.RULES_COMMITTED
        return Trigger.NETWORK_CHANGED if self._netlink.any_news(self._network_events) else None

    def compare(self, desired: Desired, steps: Iterable[Step]) -> tuple[Drift, dict[Step, str]]:
        """What these steps would write, and why some of them cannot tell."""
        wanted, failures = self.steps.keys() & steps, {}

        def look(step: Step, read: Callable[[], T], nothing: T) -> T:
            try:
                return read() if step in wanted else nothing
            except (KernelError, OSError) as error:
                failures[step] = str(error)
                return nothing

        backend, _, others = self.choice
        drift = Drift(
            link=look(Step.LINK, lambda: self._device.faults(desired.link), []),
            routes=self.routes.diff(desired),
            rules=look(
                Step.RULES,
                lambda: backend.compare(desired.translations, desired.node_addresses),
                Difference(),
            ),
            peers=look(Step.PEERS, lambda: self.tunnel.peers.diff(desired), PeerDiff([], [])),
            forwarding=look(Step.FORWARDING, lambda: sysctls.switched_off(desired.sysctls), []),
            leftovers=look(Step.LEFTOVERS, lambda: choice.holders(others), []),
        )
        return drift, failures

    def _mend_link(self, desired: Desired, scope: Scope) -> Outcome:
        done = self._device.mend(desired.link)
        is_repair, self._link = desired.link == self._link, desired.link
        return Outcome(Result.WROTE, {"done": done}, is_repair) if done else Outcome()

    def _write_peers(self, desired: Desired, scope: Scope) -> Outcome:
        written, removed, is_repair = self.tunnel.write_peers(reads_first=scope != Scope.CHANGES)
        details = {"written": written, "removed": removed, "peers": len(desired.peers)}
        return Outcome(Result.WROTE if written or removed else Result.UNCHANGED, details, is_repair)

    def _follow_rules(self, desired: Desired, scope: Scope) -> Outcome:
        self.tunnel.follow_rules(desired)
        return Outcome()

    def _switch_on(self, desired: Desired, scope: Scope) -> Outcome:
        names = sysctls.switch_on(desired.sysctls, self._netlink.forward_ipv4)
        return Outcome(Result.WROTE, {"turned_on": names}, is_repair=True) if names else Outcome()
