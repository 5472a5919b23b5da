"""Routes for node addresses that have no other.

The kernel looks for a route before it translates, so an address that has none needs one. An address
that any other route covers gets none of ours, so these never capture traffic.
"""

from collections import Counter

from chains.addresses import Address, host_network
from chains.ruleset import Changes
from kubeletdnat.host.netlink import Netlink
from kubeletdnat.host.routes import RouteEdit, Routes


class NodeRoutes:
    def __init__(self, netlink: Netlink, routes: Routes) -> None:
        self._netlink, self._routes = netlink, routes
        self._dialled: Counter[Address] = Counter()  # the translations of each address
        self._unsettled: set[Address] = set()
        self._all_are_unsettled = True

    def track(self, changes: Changes) -> bool:
        """Follow the addresses that are dialled here. Returns whether there may be work."""
        for (address, _), (before, after) in changes.items():
            if count := self._dialled.pop(address, 0) + (after is not None) - (before is not None):
                self._dialled[address] = count
            if not self._all_are_unsettled and address.version not in self._routes.has_default:
                self._unsettled.add(address)
        return self._all_are_unsettled or bool(self._unsettled)

    def unsettle(self) -> None:
        """The routes have been read afresh."""
        self._all_are_unsettled = True

    def edit(self) -> RouteEdit:
        routes = self._routes
        if self._all_are_unsettled:
            addresses, present = list(self._dialled), routes.to_nodes
        else:
            addresses = [address for address in self._unsettled if address in self._dialled]
            present = routes.to_nodes.intersection(routes.into_tunnel(map(host_network, self._unsettled)))
        wanted = set(routes.into_tunnel(host_network(each) for each in addresses if not routes.covers(each)))
        return RouteEdit(list(wanted - present), list(present - wanted))

    def settle(self) -> RouteEdit:
        edit = self.edit()
        self._netlink.delete_host_routes(edit.delete)
        self._netlink.add_host_routes(edit.add)
        self._routes.to_nodes.difference_update(edit.delete)
        self._routes.to_nodes.update(edit.add)
        self._unsettled, self._all_are_unsettled = set(), False
        return edit
