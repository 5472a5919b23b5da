"""What the kernel should hold, worked out afresh from the API server's Nodes.

It covers the default flags and well-formed addresses, which is all that the soak uses.
"""

from collections.abc import Iterable

from tests.lab import ACCESS_V4, ACCESS_V6, KUBELET_PORT, access_address
from tests.lab.nodes import Object

CONTROL_PLANE, GATEWAY = "control-plane", "gateway"

# What is dialled, as an address and a port (None for all), and the address that it is sent to.
Translations = dict[tuple[str, int | None], str]


def family(address: str) -> int:
    return 6 if ":" in address else 4


def translations(role: str, nodes: Iterable[Object]) -> Translations:
    """The nodes choose in order of rank, and what is taken stays taken."""
    outbound: Translations = {}
    inbound: Translations = {}
    further: list[str] = []
    for node in sorted(nodes, key=_rank):
        port = node["status"]["daemonEndpoints"]["kubeletEndpoint"].get("Port") or KUBELET_PORT
        for version in (4, 6):
            if not (internal := _addresses(node, version, "InternalIP")):
                continue
            further += internal[1:]
            access = access_address(internal[0])
            if inbound.setdefault((access, None), internal[0]) == internal[0]:
                for address in internal + _addresses(node, version, "ExternalIP"):
                    outbound.setdefault((address, port), access)
    for address in further:
        inbound.setdefault((access_address(address), None), address)
    return outbound if role == CONTROL_PLANE else inbound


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
    return not ready, node["metadata"]["creationTimestamp"], node["metadata"]["name"]


def _addresses(node: Object, version: int, kind: str) -> list[str]:
    listed = (entry["address"] for entry in node["status"]["addresses"] if entry["type"] == kind)
    return [address for address in listed if family(address) == version]
