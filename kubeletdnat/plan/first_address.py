"""The API server dials a Node's first address of the type that it prefers, and tries no other."""

from collections.abc import Iterator

from chains.addresses import host_network, is_within, parse_address
from kubeletdnat.cluster.node import Node
from kubeletdnat.config import Config
from kubeletdnat.plan.problems import Problem, Reason


def unmapped_first(node: Node, kind: str, config: Config) -> Iterator[Problem]:
    """If that address is of a family that we do not map, and no other flag leads to it."""
    text = next((entry.address for entry in node.addresses if entry.type == kind), "")
    if not config.role.dials or (6 if ":" in text else 4) in config.access_by_family:
        return
    address = parse_address(text)
    carried = config.routes + tuple(each.network for each in config.remote_networks)
    if address is not None and not is_within(host_network(address), carried):
        yield Problem(
            Reason.UNMAPPED_FIRST,
            f"an API server that prefers an {kind} dials {address}, "
            f"and there is no IPv{address.version} access network",
        )
