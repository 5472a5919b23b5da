"""From one Node to its addresses, and from those to its translations, as if it were alone in the cluster."""

from collections.abc import Iterator, Mapping
from ipaddress import IPv4Address, IPv6Address
from typing import NamedTuple

from chains.addresses import (
    ANY_PORT,
    Address,
    Destination,
    host_network,
    is_unicast,
    is_within,
    parse_address,
)
from kubeletdnat.cluster.node import Node
from kubeletdnat.config import Config
from kubeletdnat.plan.problems import Problem, Reason, quoted

# Bounds the rules that one node can cause. The largest AWS instances list about 750.
MOST_ADDRESSES = 1024
# Each --extra-port multiplies them, and other nodes wait while they are written.
MOST_TRANSLATIONS = 4096
# By default. Below it lie the ports of etcd, databases and webhooks, which a Node could capture.
_LEAST_KUBELET_PORT = 10000
# The tiers of a claim to a translation. With the second, a node that has no way keeps a destination unused.
NEEDED, UNUSED, STANDBY = 0, 1, 2


class Addressing(NamedTuple):
    addresses: tuple[Address, ...] = ()  # the usable ones
    targets: tuple[Address, ...] = ()  # at most one for each family
    standbys: tuple[Address, ...] = ()  # each would be a target if the Node listed it first
    port: int | None = None  # the kubelet's, unless it is refused
    problems: tuple[Problem, ...] = ()
    kubelet_only: frozenset[Address] = frozenset()  # the addresses with no room for the extra ports


def natural_access_address(target: Address, config: Config) -> Address:
    """The access network plus the target's low bits."""
    network = config.access_by_family[target.version]
    if target.version == 6:
        return IPv6Address(int(network.network_address) | int(target) % 2 ** (128 - network.prefixlen))
    return IPv4Address(int(network.network_address) | int(target) % 2 ** (config.kept_bits or 0))


def translations_for(
    name: str, addressing: Addressing, access: Mapping[int, Address], config: Config
) -> Iterator[tuple[Destination, Address, int]]:
    """The translations that a node wants, given its address in the tunnel in each family, and their tier."""
    if config.role.dials:
        for family, to in access.items():
            for destination in dialled(addressing, family, config):
                yield destination, to, NEEDED
    elif config.role.relays or name == config.own_node:
        for target in addressing.targets:
            if target.version in access:
                yield Destination(access[target.version]), target, NEEDED
        # The other end may see a reordered list before we do.
        for standby in addressing.standbys:
            yield Destination(natural_access_address(standby, config)), standby, STANDBY


def dialled(addressing: Addressing, family: int, config: Config) -> Iterator[Destination]:
    """Where connections that start on this host look for the node."""
    kubelet = () if addressing.port is None else (addressing.port,)
    if config.has_socket and kubelet and _refuse_port(kubelet[0], config):
        kubelet = ()  # it is reached like any other port of the node
    ports = config.extra_ports if addressing.port in config.extra_ports else kubelet + config.extra_ports
    for address in addressing.addresses if config.role.dials else ():
        if address.version == family:
            for port in kubelet if address in addressing.kubelet_only else ports:
                yield Destination(address, port)


def addressing_of(node: Node, config: Config) -> Addressing:
    if node.defect:
        return Addressing(problems=(Problem(Reason.MALFORMED, node.defect),))
    problems = []
    if len(node.addresses) > MOST_ADDRESSES:
        detail = f"only the first {MOST_ADDRESSES} of its {len(node.addresses)} addresses are used"
        problems.append(Problem(Reason.TOO_MANY_ADDRESSES, detail))

    usable = [
        (entry.type, address)
        for entry in node.addresses[:MOST_ADDRESSES]
        if (address := parse_address(entry.address)) is not None and is_usable(address, config)
    ]
    port = node.port if node.port > 0 else config.default_port
    if not node.addresses and config.has_socket and config.wireguard and port <= 65535:
        return Addressing(port=port)  # a gateway looks its name up
    if not usable:
        listed = ", ".join(quoted(entry.address) for entry in node.addresses[:4])
        detail = f"none of its addresses is usable: {listed}" if listed else "it lists no IP address"
        return Addressing(problems=(Problem(Reason.NO_ADDRESS, detail),))

    targets: list[Address] = []
    standbys: list[Address] = []
    for family in config.access_by_family:
        if candidates := _candidates(usable, family, config):
            targets.append(candidates[0])
            standbys += candidates[1:]
        elif any(address.version == family for _, address in usable):
            detail = f"it has no usable IPv{family} {' or '.join(config.target_types)}"
            problems.append(Problem(Reason.NO_TARGET, detail))
    if not targets and not problems:
        problems.append(Problem(Reason.NO_TARGET, f"there is no IPv{usable[0][1].version} access network"))
    if targets:
        kind = "InternalIP" if any(kind == "InternalIP" for kind, _ in usable) else "ExternalIP"
        problems += unmapped_first(node, kind, config)

    refusal = "" if config.has_socket and port <= 65535 else _refuse_port(port, config)
    if refusal and config.role.dials:  # the far end translates every port
        problems.append(Problem(Reason.BAD_PORT, refusal))
    addresses = tuple(dict.fromkeys(address for _, address in usable))
    addressing = Addressing(
        addresses, tuple(targets), tuple(standbys), None if refusal else port, tuple(problems)
    )
    return _bounded(addressing, config) if config.extra_ports and config.role.dials else addressing


def unmapped_first(node: Node, kind: str, config: Config) -> Iterator[Problem]:
    """The API server dials a Node's first address of the type that it prefers, and tries no other.

    That is a problem if we do not map its family, and no other flag leads to it.
    """
    text = next((entry.address for entry in node.addresses if entry.type == kind), "")
    if not config.role.dials or config.has_socket or (6 if ":" in text else 4) in config.access_by_family:
        return
    address = parse_address(text)
    carried = config.routes + tuple(each.network for each in config.remote_networks)
    if address is not None and not is_within(host_network(address), carried):
        yield Problem(
            Reason.UNMAPPED_FIRST,
            f"an API server that prefers an {kind} dials {address}, "
            f"and there is no IPv{address.version} access network",
        )


def _bounded(addressing: Addressing, config: Config) -> Addressing:
    """The kubelet's port on every address, and the extra ports on the targets and as many others as fit."""
    families = {target.version for target in addressing.targets}
    others = [
        each for each in addressing.addresses if each.version in families and each not in addressing.targets
    ]
    count, extras = len(addressing.targets) + len(others), len(set(config.extra_ports) - {addressing.port})
    room = MOST_TRANSLATIONS - (0 if addressing.port is None else count)
    fitting = max(len(addressing.targets), room // extras) if extras else count
    if fitting >= count:
        return addressing
    detail = (
        f"only {fitting} of its {count} addresses get the extra ports, to keep to {MOST_TRANSLATIONS} rules"
    )
    problems = (*addressing.problems, Problem(Reason.TOO_MANY_ADDRESSES, detail))
    return addressing._replace(
        problems=problems, kubelet_only=frozenset(others[fitting - len(addressing.targets) :])
    )


def is_usable(address: Address, config: Config) -> bool:
    if config.node_cidrs and not any(address in network for network in config.node_cidrs):
        return False
    if config.exclude_cidrs and any(address in network for network in config.exclude_cidrs):
        return False
    return is_unicast(address)


def _candidates(usable: list[tuple[str, Address]], family: int, config: Config) -> list[Address]:
    """The family's addresses of the most preferred type that has any."""
    for wanted in config.target_types:
        if found := [address for kind, address in usable if kind == wanted and address.version == family]:
            return found if len(found) == 1 else list(dict.fromkeys(found))
    return []


def _refuse_port(port: int, config: Config) -> str:
    if port > 65535:
        return f"its kubelet port {port} is not a port"
    if allowed := config.allowed_ports:
        is_allowed = port in allowed or ANY_PORT in allowed
    else:
        is_allowed = port >= _LEAST_KUBELET_PORT or port == config.default_port
    return "" if is_allowed else f"its kubelet port {port} is not an --allowed-port"
