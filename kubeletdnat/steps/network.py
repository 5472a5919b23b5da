"""Keeping routes and forwarding right."""

from collections.abc import Callable

from chains.addresses import Destination
from chains.ruleset import Changes
from kubeletdnat.agenda import Agenda, Step
from kubeletdnat.config import CONTROL_PLANE
from kubeletdnat.host import forwarding
from kubeletdnat.host.netlink import Netlink
from kubeletdnat.host.node_routes import NodeRoutes
from kubeletdnat.host.routes import RouteEdit, Routes
from kubeletdnat.observe import journal
from kubeletdnat.plan import roles
from kubeletdnat.plan.whole import Plan
from kubeletdnat.steps.report import Report


class NetworkSteps:
    def __init__(self, plan: Plan, agenda: Agenda, netlink: Netlink, on_new_way: Callable[[], None]) -> None:
        """`on_new_way` is called when packets for the tunnel may have gone elsewhere until now."""
        self._plan, self._agenda, self._config, self._on_new_way = plan, agenda, plan.config, on_new_way
        self.api: frozenset[Destination] = frozenset()  # where we reach the API server
        self.routes = Routes(netlink, self._config.interface, roles.routed_networks(self._config))
        self._node_routes = NodeRoutes(netlink, self.routes)

    @property
    def refusals(self) -> list[str]:
        """Why each network that should have a route has none."""
        return (
            []
            if self._config.no_routes
            else [*self.routes.conflicts.values(), *self.routes.unusable.values()]
        )

    def note(self, changes: Changes) -> None:
        if self._config.role == CONTROL_PLANE and self._node_routes.track(changes):
            self._agenda.ask(Step.NODE_ROUTES)

    def read(self) -> None:
        lifelines = {end.address: "a tunnel endpoint" for end in self._config.tunnel_endpoints}
        # Only `--route` gives way to a peer. Otherwise one node could cut off all the others.
        for peer in self._plan.peers.values() if self._config.routes else ():
            if peer.endpoint:
                lifelines[peer.endpoint.address] = f"the endpoint of {peer.name}"
        self.routes.read(lifelines | {end.address: "the API server" for end in self.api})
        self._node_routes.unsettle()

    def preview_routes(self) -> RouteEdit:
        self.read()
        if self._config.no_routes:
            return RouteEdit([], [])
        networks, nodes = self.routes.edit(), self._node_routes.edit()
        return RouteEdit(networks.add + nodes.add, networks.delete + nodes.delete)

    def preview_forwarding(self) -> list[str]:
        config = self._config
        return forwarding.switched_off(config.families, config.interface) if roles.forwards(config) else []

    def mend_routes(self, report: Report) -> None:
        link, refusals = self.routes.link, self.refusals
        self.read()
        self._agenda.ask(Step.NODE_ROUTES)
        is_first = Step.ROUTES not in self._agenda.done_once
        journal.network(self._config.interface, link, self.routes.link, is_first=is_first)
        journal.refusals(refusals, self.refusals)
        if not self._config.no_routes and (edit := self.routes.edit()):
            self._on_new_way()
            self.routes.apply(edit)
            report.note_write(
                Step.ROUTES, is_unprompted=(link, refusals) == (self.routes.link, self.refusals)
            )
            journal.routes(edit, self.routes.link)

    def write_node_routes(self, report: Report) -> None:
        if Step.NODE_ROUTES in self._agenda.failing:
            self.read()
        if edit := self._node_routes.settle():
            report.note_write(Step.NODE_ROUTES, is_unprompted=False)
            journal.routes(edit, self.routes.link)

    def mend_forwarding(self, report: Report) -> None:
        if names := forwarding.switch_on(self._config.families, self._config.interface):
            report.note_write(Step.FORWARDING, is_unprompted=True)
            journal.wrote("forwarding", turned_on=names)
