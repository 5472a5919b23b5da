"""The steps that keep our routes right."""

from chains.addresses import Address, host_network
from kubeletdnat.config import Config
from kubeletdnat.host import routes
from kubeletdnat.host.netlink import Netlink
from kubeletdnat.host.routes import RouteDiff
from kubeletdnat.plan.desired import Desired
from kubeletdnat.plan.network import Link, LocalNetwork, Route
from kubeletdnat.plan.routes import Routing, into_tunnel, question
from kubeletdnat.sync import captured
from kubeletdnat.sync.outcomes import EXAMPLES, Outcome, Result


class Routes:
    """`read` takes a picture of the kernel, from which the differences follow."""

    def __init__(self, config: Config, netlink: Netlink) -> None:
        self.network = LocalNetwork()
        self._netlink, self._question = netlink, question(config)
        self._to_networks: set[Route] = set()
        self._to_nodes: dict[Address, Route] = {}
        self._astray: list[Route] = []  # to nodes, but not by the tunnel
        self._circumstances: tuple[Link | None, Routing] | None = None  # of the last run

    def read(self) -> LocalNetwork:
        self.network, self._to_networks, to_nodes = routes.read(self._netlink, self._question)
        right = to_nodes.intersection(into_tunnel((route.network for route in to_nodes), self.network))
        self._to_nodes = {route.network.network_address: route for route in right}
        self._astray = list(to_nodes - right)
        return self.network

    def diff(self, desired: Desired) -> RouteDiff:
        networks = RouteDiff.between(self._to_networks, desired.routing.routes)
        nodes = self._node_diff(desired)
        return RouteDiff(networks.add + nodes.add, networks.delete + nodes.delete)

    def drop_stale(self, desired: Desired) -> Outcome:
        wanted = {route.network for route in desired.routing.routes}
        return self._apply(
            RouteDiff([], [route for route in self._to_networks if route.network not in wanted])
        )

    def write(self, desired: Desired, _: object) -> Outcome:
        before, self._circumstances = self._circumstances, (self.network.tunnel, desired.routing)
        diff = RouteDiff.between(self._to_networks, desired.routing.routes)
        if diff.add or before is None:
            captured.warn_of_routes(desired, self.network)
        return self._apply(diff)._replace(is_repair=before == self._circumstances)

    def write_to_nodes(self, desired: Desired, _: object) -> Outcome:
        outcome = self._apply(diff := self._node_diff(desired))
        for route in diff.delete:
            self._to_nodes.pop(route.network.network_address, None)
        self._to_nodes |= {route.network.network_address: route for route in diff.add}
        self._astray = []
        return outcome

    def _node_diff(self, desired: Desired) -> RouteDiff:
        wanted, present = desired.node_routes, self._to_nodes.keys()
        add = into_tunnel(map(host_network, wanted - present), self.network)
        return RouteDiff(add, [*self._astray, *(self._to_nodes[address] for address in present - wanted)])

    def _apply(self, diff: RouteDiff) -> Outcome:
        if not diff:
            return Outcome()
        diff.apply(self._netlink)
        added, deleted = (
            [routes.describe(one, self.network.tunnel) for one in side[:EXAMPLES]] for side in diff
        )
        return Outcome(
            Result.WROTE, {"changed": len(diff.add + diff.delete), "added": added, "deleted": deleted}
        )
