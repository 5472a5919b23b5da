"""One round: make the kernel what the plan says. `run`, `reconcile` and `plan` all go through here.

News changes the plan and puts steps on the agenda. A round runs the steps that are due. A step writes
only the changes while it trusts the kernel to be as it left it, and reads the kernel when it does not.
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from chains import choice
from chains.addresses import Address, Destination
from chains.conntrack import Connection, Conntrack
from chains.errors import KernelError, TooLargeError
from chains.lock import WriterLock
from chains.ruleset import Changes, Difference, merge
from kubeletdnat.agenda import Agenda, Step
from kubeletdnat.cluster.member import Member
from kubeletdnat.cluster.node import Node
from kubeletdnat.config import CONTROL_PLANE, Config
from kubeletdnat.host import forwarding, peering, wg
from kubeletdnat.host.keys import KeyPair
from kubeletdnat.host.mesh_link import MeshLink
from kubeletdnat.host.netlink import Netlink
from kubeletdnat.host.peering import PeerEdit
from kubeletdnat.host.routes import RouteEdit, Routes
from kubeletdnat.observe import journal
from kubeletdnat.plan import roles
from kubeletdnat.plan.peers import Peer
from kubeletdnat.plan.whole import Plan, Revision

# A stale conntrack entry matters at the next retransmit, a second away. Until then, writes can share a pass.
_CONNTRACK_DELAY = 0.05


@dataclass
class Report:
    """What a round did."""

    wrote: list[Step] = field(default_factory=list)
    repaired: list[Step] = field(default_factory=list)  # wrote because somebody else had
    failures: dict[Step, KernelError] = field(default_factory=dict)
    compared: bool = False  # read the rules
    rules_written_at: float | None = None
    forgotten: int = 0  # conntrack entries


class Preview(NamedTuple):
    """What a round would do."""

    link: list[str]
    routes: RouteEdit
    rules: Difference
    peers: PeerEdit
    forwarding: list[str]
    leftovers: list[str]

    def __bool__(self) -> bool:
        return any(self)


class Sync:
    def __init__(self, config: Config, netlink: Netlink, pair: KeyPair | None = None) -> None:
        self.plan = Plan(config, pair.public if pair else None)
        self.agenda = Agenda()
        backends = choice.every_backend(roles.frame(config), config.max_chain_rules)
        self.backend, self.why_backend, self.other_backends = choice.choose(config.backend, backends)
        self.routes = Routes(netlink, config.interface, roles.routed_networks(config))
        self.live_peers: Mapping[str, wg.LivePeer] = {}
        self._config = config
        self._lock = WriterLock()
        self._conntrack = Conntrack()
        self._link = MeshLink(config, netlink, pair) if config.wireguard else None
        self._api: frozenset[Destination] = frozenset()
        self._own_addresses: tuple[Address, ...] = ()
        self._unwritten_rules: Changes = {}
        self._unwritten_peers: dict[str, Peer | None] = {}
        self._trusted: set[Step] = set()
        self._done_once: set[Step] = set()
        self._frame_was_broken = False
        self._report = Report()
        self._steps = {
            step: action
            for step, action, applies in (
                (Step.LINK, self._mend_link, config.wireguard),
                (Step.ROUTES, self._mend_routes, True),
                (Step.DRIFT_CHECK, self._check_rules, True),
                (Step.RULES, self._write_rules, True),
                (Step.NODE_ROUTES, self._write_node_routes, self._routes_nodes),
                (Step.PEERS, self._write_peers, config.wireguard),
                (Step.FORWARDING, self._mend_forwarding, roles.forwards(config)),
                (Step.LEFTOVERS, self._remove_leftovers, True),
                (Step.CONNTRACK, self._clean_conntrack, True),
            )
            if applies
        }
        self._ask(Step.LINK, Step.ROUTES, Step.RULES, Step.PEERS, Step.FORWARDING)

    @property
    def is_programmed(self) -> bool:
        """Whether the steps that packets depend on have each succeeded once."""
        return self._done_once >= self._steps.keys() & {Step.LINK, Step.ROUTES, Step.RULES, Step.PEERS}

    # News

    def learn(self, nodes: Mapping[str, Node | None], members: Mapping[str, Member | None]) -> None:
        journal.node_changes(self.plan, nodes)
        self._note(self.plan.apply(nodes, members))

    def protect(self, api: frozenset[Destination]) -> None:
        """`api` is where we reach the API server now."""
        if api != self._api:
            self._ask(Step.ROUTES)
        self._api = api
        self._note(self.plan.protect(api | self._config.protected_endpoints))

    def suspect_network(self) -> None:
        """Links, routes or sysctls may have changed."""
        self._ask(Step.LINK, Step.ROUTES, Step.FORWARDING)

    def suspect_rules(self) -> None:
        self._ask(Step.DRIFT_CHECK)

    def distrust(self, *steps: Step) -> None:
        """Have these steps read the kernel, whatever they believe."""
        self._trusted.difference_update(steps)
        self._ask(*steps)

    def _note(self, revision: Revision) -> None:
        journal.problems(revision.problems, self.plan)
        if revision.translations:
            merge(self._unwritten_rules, revision.translations)
            self._ask(Step.RULES)
            if self._routes_nodes and self.routes.track(revision.translations):
                self._ask(Step.NODE_ROUTES)
        if revision.peers:
            self._unwritten_peers = revision.peers | self._unwritten_peers
            self._ask(Step.PEERS)
            if self._config.routes:  # one may now cover an endpoint
                self._ask(Step.ROUTES)
        if self._link and (own := self.plan.own_addresses()) is not None and own != self._own_addresses:
            self._own_addresses = own
            self.distrust(Step.LINK)

    def _ask(self, *steps: Step) -> None:
        self.agenda.ask(*(step for step in steps if step in self._steps))

    # The round

    def round(self, now: float) -> Report:
        """Run each step that is due by `now`, also those that an earlier one asks for."""
        self._report = report = Report()
        for step, action in self._steps.items():
            if not self.agenda.take(step, now):
                continue
            try:
                with self._lock:
                    action()
            except KernelError as error:
                report.failures[step] = error
                self._trusted.discard(step)
                self.agenda.failed(step, time.monotonic())
            else:
                self._trusted.add(step)
                self._done_once.add(step)
                self.agenda.succeeded(step)
        return report

    def preview(self) -> Preview:
        """Read the kernel and change nothing."""
        config = self._config
        self.read_routes()
        routes = RouteEdit([], []) if config.no_routes else self.routes.networks_edit()
        if self._routes_nodes:
            routes = RouteEdit(
                *(first + second for first, second in zip(routes, self.routes.nodes_edit(), strict=True))
            )
        return Preview(
            link=self.link_faults(),
            routes=routes,
            rules=self.backend.compare(self.plan.translations),
            peers=self.read_peers(),
            forwarding=forwarding.switched_off(config.families, config.interface)
            if roles.forwards(config)
            else [],
            leftovers=choice.holders(self.other_backends),
        )

    def link_faults(self) -> list[str]:
        return self._link.faults(self._own_addresses) if self._link else []

    def read_routes(self) -> None:
        lifelines = {end.address: "a tunnel endpoint" for end in self._config.tunnel_endpoints}
        if self._config.routes:
            # Only `--route` gives way to a peer. Otherwise one node could cut off all the others.
            lifelines |= {
                peer.endpoint.address: f"the endpoint of {peer.name}"
                for peer in self.plan.peers.values()
                if peer.endpoint
            }
        lifelines |= {end.address: "the API server" for end in self._api}
        self.routes.read(lifelines)

    @property
    def refused_routes(self) -> list[str]:
        return [] if self._config.no_routes else list(self.routes.refused.values())

    @property
    def _routes_nodes(self) -> bool:
        return self._config.role == CONTROL_PLANE and not self._config.no_routes

    def _wrote(self, step: Step, *, is_repair: bool) -> None:
        self._report.wrote.append(step)
        if is_repair and step in self._done_once:
            self._report.repaired.append(step)

    # The steps

    def _mend_link(self) -> None:
        if self._link and (done := self._link.mend(self._own_addresses)):
            self._wrote(Step.LINK, is_repair=Step.LINK in self._trusted)
            journal.wrote("the mesh interface", done=done)
            self.distrust(Step.ROUTES, Step.PEERS)

    def _mend_routes(self) -> None:
        link_before, refused_before = self.routes.link, self.refused_routes
        self.read_routes()
        journal.network(
            self._config.interface, link_before, self.routes.link, is_first=Step.ROUTES not in self._done_once
        )
        journal.refusals(refused_before, self.refused_routes)
        if not self._config.no_routes and (edit := self.routes.networks_edit()):
            self.routes.apply(edit)
            self._wrote(
                Step.ROUTES,
                is_repair=link_before == self.routes.link and refused_before == self.refused_routes,
            )
            journal.routes(edit, self.routes.link)
        self._ask(Step.NODE_ROUTES)

    def _write_node_routes(self) -> None:
        if Step.NODE_ROUTES in self.agenda.failing:
            self.read_routes()
        if edit := self.routes.settle_nodes():
            self._wrote(Step.NODE_ROUTES, is_repair=False)
            journal.routes(edit, self.routes.link)

    def _write_rules(self) -> None:
        changes = self._unwritten_rules
        if Step.RULES in self._trusted:
            try:
                if changes:
                    self.backend.update(changes)
                    self._rules_written(Difference(changes), is_repair=False)
                return
            except TooLargeError:
                pass  # `replace` loads in stages
        difference = self.backend.replace(self.plan.translations)
        self._report.compared = True
        is_news = changes and difference.translations.keys() <= changes.keys()
        is_repair = not is_news or bool(difference.missing or difference.surplus)
        self._rules_written(difference, is_repair=is_repair)
        # Whoever changed our rules may have been another of us, with another backend.
        if difference or Step.LEFTOVERS not in self._done_once:
            self._ask(Step.LEFTOVERS, Step.CONNTRACK)

    def _rules_written(self, difference: Difference, *, is_repair: bool) -> None:
        self._unwritten_rules = {}
        if difference:
            self._report.rules_written_at = now = time.monotonic()
            self._frame_was_broken |= bool(difference.missing)
            self._wrote(Step.RULES, is_repair=is_repair)
            self.agenda.ask(Step.CONNTRACK, at=now + _CONNTRACK_DELAY)
            journal.rules(
                difference, self.plan, self.backend.name, is_repair=Step.RULES in self._report.repaired
            )

    def _check_rules(self) -> None:
        if self.backend.touched():
            self.distrust(Step.RULES)

    def _write_peers(self) -> None:
        if self._config.role == CONTROL_PLANE and Step.RULES not in self._done_once:
            raise KernelError("no peer is let in before the rules that seal this pod are written")
        edit = peering.from_changes(self._unwritten_peers, self.plan.peers)
        if Step.PEERS in self._trusted:
            self._apply_peers(edit, is_repair=False)
            return
        # An endpoint that was announced anew is news that the interface cannot tell us.
        announced = {
            setting.key: setting
            for setting in edit.write
            if setting.endpoint and self._unwritten_peers[setting.key]
        }
        found = self.read_peers()
        write = {setting.key: setting for setting in found.write} | announced
        is_repair = not {*write, *found.remove} <= self._unwritten_peers.keys()
        self._apply_peers(PeerEdit(list(write.values()), found.remove), is_repair=is_repair)

    def read_peers(self) -> PeerEdit:
        if not self._link:
            return PeerEdit([], [])
        self.live_peers = self._link.peers()
        is_first = Step.PEERS not in self._done_once
        return peering.from_device(self.live_peers, self.plan.peers, time.time(), is_first_look=is_first)

    def _apply_peers(self, edit: PeerEdit, *, is_repair: bool) -> None:
        if edit:
            edit.apply(self._config.interface)
            self._wrote(Step.PEERS, is_repair=is_repair)
            journal.wrote(
                "peers", written=len(edit.write), removed=len(edit.remove), peers=len(self.plan.peers)
            )
        self._unwritten_peers = {}

    def _mend_forwarding(self) -> None:
        if names := forwarding.switch_on(self._config.families, self._config.interface):
            self._wrote(Step.FORWARDING, is_repair=True)
            journal.wrote("forwarding", turned_on=names)

    def _remove_leftovers(self) -> None:
        """Only now that the chosen backend is programmed, so that no connection finds neither."""
        if Step.RULES in self._trusted and (cleaned := choice.remove_from(self.other_backends)):
            self._wrote(Step.LEFTOVERS, is_repair=True)
            self._ask(Step.CONNTRACK)
            journal.wrote("other backends", removed_from=cleaned)

    def _clean_conntrack(self) -> None:
        is_stale = partial(self._is_stale, all_are_suspect=self._frame_was_broken)
        for family in self._config.access_network:
            self._report.forgotten += self._conntrack.forget_unanswered(family, is_stale)
        self._frame_was_broken = False

    def _is_stale(self, connection: Connection, *, all_are_suspect: bool) -> bool:
        """Judged against the plan and not against a list of changes, which a failure could lose."""
        dialled, sent_to = connection.dialled, connection.sent_to.address
        is_outbound = self._config.role == CONTROL_PLANE
        wanted = self.plan.translations.get(dialled if is_outbound else Destination(dialled.address))
        if wanted is not None:
            # It may have the right translation, and have missed the masquerade.
            return all_are_suspect or sent_to != wanted
        access_address = sent_to if is_outbound else dialled.address
        return sent_to != dialled.address and access_address in self._config.access_network[sent_to.version]
