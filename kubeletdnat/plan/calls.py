"""The connects by which this host can test its way to a node."""

from typing import NamedTuple

from chains.addresses import Address, Destination
from kubeletdnat.config import Config
from kubeletdnat.plan.desired import Desired, NodePlan
from kubeletdnat.plan.ways import find


class Call(NamedTuple):
    """A connect to make, and what should happen to it."""

    node: str  # empty for any other target
    destination: Destination
    sent_to: Address  # once translated
    through: str | None  # the interface that it must leave by, if that is ours to say
    by: str | None = None  # the egress socket, if it is asked for there

    @property
    def direct(self) -> "Call":
        """As this host's kernel sees it."""
        return (
            self._replace(destination=Destination(self.sent_to, self.destination.port), by=None)
            if self.by
            else self
        )


def calls_to(planned: NodePlan, config: Config, most: int = 1) -> list[Call]:
    """To the node's kubelet, at up to `most` addresses in each family."""
    name, port = planned.node.name, planned.addressing.port or config.default_port
    calls = []
    for target, access in planned.via.items():
        if config.has_socket:
            ways, key = planned.translations, Destination(target, port)
            if to := ways.get(key) or ways.get(Destination(target)):
                calls.append(Call(name, key, to, config.interface, config.egress_socket))
        elif config.role.dials:
            keys = [
                key
                for key in planned.translations
                if (key.port, key.address.version) == (port, access.version)
            ]
            keys.sort(key=lambda key: key.address != target)
            calls += [Call(name, key, planned.translations[key], config.interface) for key in keys[:most]]
        elif config.role.relays or name == config.own_node:
            calls.append(Call(name, Destination(target, port), target, None))
        elif planned.peer or config.cluster_cidrs:  # otherwise we have nothing to send it
            calls.append(Call(name, Destination(access, port), access, config.interface))
    return calls


def call_to(destination: Destination, desired: Desired, config: Config) -> Call | None:
    """To anything in the hosted cluster. None if no flag leads there, or if it is kept local."""
    address = destination.address
    if not config.role.dials:
        is_listed = any(
            address in network
            for network in (*config.routed_networks, *(each.network for each in config.remote_networks))
        )
        is_a_node = destination.port in config.extra_ports and address in desired.translations.values()
        return Call("", destination, address, None) if is_listed or is_a_node else None
    if config.has_socket:
        to = find(desired.ways, desired.outlook, str(address), destination.port).address
        return Call("", destination, to, config.interface, config.egress_socket) if to else None
    if destination in desired.refused:
        return None
    if sent_to := desired.translations.get(destination) or desired.frame.remap(destination):
        return Call("", destination, sent_to, config.interface)
    is_routed = any(address in network for network in config.routed_networks)
    return Call("", destination, address, config.interface) if is_routed else None
