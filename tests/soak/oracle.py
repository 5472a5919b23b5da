"""What the kernel should hold, worked out afresh from the API server's Nodes.

It covers the default flags and well-formed addresses, which is all that the soak uses.
"""

import itertools
from collections.abc import Iterable

from tests.lab import ACCESS_V4, ACCESS_V6, KUBELET_PORT, access_address
from tests.lab.nodes import Object

CONTROL_PLANE, GATEWAY = "control-plane", "gateway"
REFUSED = "refused"  # in place of an address
_LEAST_PORT = 10000

# What is dialled, as an address and a port (None for all), and the address that it is sent to.
Translations = dict[tuple[str, int | None], str]


def family(address: str) -> int:
    return 6 if ":" in address else 4


def translations(role: str, nodes: Iterable[Object]) -> Translations:
    """The nodes choose in order of rank, and what is taken stays taken."""
    ranked = sorted(nodes, key=_rank)
    # An access address goes to the oldest node, but only if the best by readiness has the same target.
    oldest, best = _holders(sorted(ranked, key=_age)), _holders(ranked)
    held = {access: target for access, target in oldest.items() if best[access] == target}
    outbound: Translations = {}
    refused: Translations = {}
    standbys: dict[str, str] = {}
    for node, version in itertools.product(ranked, (4, 6)):
        port = node["status"]["daemonEndpoints"]["kubeletEndpoint"].get("Port") or KUBELET_PORT
        internal = _addresses(node, version, "InternalIP")
        for address in internal[1:]:
            standbys.setdefault(access_address(address), address)
        for address in internal + _addresses(node, version, "ExternalIP") if port >= _LEAST_PORT else ():
            if internal and internal[0] in held.values():
                outbound.setdefault((address, port), access_address(internal[0]))
            else:
                refused[address, port] = REFUSED
    if role == CONTROL_PLANE:
        return refused | outbound
    free = {access: address for access, address in standbys.items() if access not in oldest}
    return {(access, None): target for access, target in (free | held).items()}


def _holders(nodes: list[Object]) -> dict[str, str]:
    """By access address, the target of the first node that wants it."""
    targets = [each for node in nodes for n in (4, 6) for each in _addresses(node, n, "InternalIP")[:1]]
    return {access_address(target): target for target in reversed(targets)}


def routes(role: str, wanted: Translations) -> list[str]:
    if role == GATEWAY:
        return []
    # The pod has no IPv6 default route, so each IPv6 node address needs its own.
    tunnelled = {ACCESS_V4, ACCESS_V6, *(address for address, _ in wanted if family(address) == 6)}
    return [
        *(f"{network} dev tun0 metric 1000000" for network in tunnelled),
        *(f"{network} unreachable metric 1000001" for network in (ACCESS_V4, ACCESS_V6)),
    ]


def _rank(node: Object) -> tuple[bool, str, str]:
    ready = any(c["type"] == "Ready" and c["status"] == "True" for c in node["status"]["conditions"])
    return not ready, *_age(node)


def _age(node: Object) -> tuple[str, str]:
    return node["metadata"]["creationTimestamp"], node["metadata"]["name"]


def _addresses(node: Object, version: int, kind: str) -> list[str]:
    listed = (entry["address"] for entry in node["status"]["addresses"] if entry["type"] == kind)
    return [address for address in listed if family(address) == version]
