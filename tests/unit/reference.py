"""The mapping as kubeletdnat/plan/README.md states it, recomputed with none of the planner's code."""

import hashlib
from ipaddress import ip_address

from chains.ruleset import REFUSED


def usable(node, config):
    for entry in node.addresses:
        try:
            address = ip_address(entry.address)
        except ValueError:
            continue
        special = (
            address.is_loopback or address.is_unspecified or address.is_link_local or address.is_multicast
        )
        wanted = not config.node_cidrs or any(address in network for network in config.node_cidrs)
        banned = any(address in network for network in config.exclude_cidrs)
        if wanted and not (special or banned or str(address) == "255.255.255.255"):
            yield entry.type, address


def candidates(node, family, config):
    for kind in config.target_types:
        if found := [
            address for k, address in usable(node, config) if k == kind and address.version == family
        ]:
            return list(dict.fromkeys(found))
    return []


def natural(target, network, config):
    bits = network.max_prefixlen - network.prefixlen
    if target.version == 4:
        bits = min(bits, 16) if config.host_bits is None else config.host_bits
    return network[int(target) & (2**bits - 1)]


def tries(target, network, config):
    yield natural(target, network, config)
    if config.on_clash == "reassign":
        digest = hashlib.sha256(target.packed).hexdigest()
        start, step = int(digest[:32], 16), int(digest[32:], 16) | 1
        for attempt in range(min(network.num_addresses, 1024)):
            yield network[(start + attempt * step) % network.num_addresses]


def with_extra_ports(node, kubelet_ports, config):
    """The addresses that get the extra ports."""
    targets = [each for family in config.access_by_family for each in candidates(node, family, config)[:1]]
    families = {target.version for target in targets}
    listed = [address for _, address in usable(node, config) if address.version in families]
    addresses = list(dict.fromkeys(targets + listed))
    fixed, extras = len(addresses) * len(kubelet_ports), set(config.extra_ports) - set(kubelet_ports)
    return {
        address
        for count, address in enumerate(addresses, 1)
        if address in targets or fixed + count * len(extras) <= 4096
    }


def transit(address, config):
    for network, onto in sorted(config.remote_networks, key=lambda each: -each.network.prefixlen):
        if address in network:
            return onto[int(address) - int(network[0])]
    return None


def hand_out(nodes, network, config):
    """Each node's access address or None, in the order given."""
    held, given = {}, {}
    for node in nodes:
        for target in candidates(node, network.version, config)[:1]:
            free = (each for each in tries(target, network, config) if held.get(each, target) == target)
            given[node.name] = address = next(free, None)
            if address:
                held[address] = target
    return given, held


def recompute(nodes, config, protected=frozenset()):
    """The translations as {(address, port): address}, each node's access addresses, and its conflicts."""
    by_age = sorted(nodes, key=lambda node: (node.created, node.name))
    by_rank = sorted(by_age, key=lambda node: not node.ready)
    reassigns, dials = config.on_clash == "reassign", config.role.name == "control-plane"
    translations, conflicts = {}, {node.name: set() for node in nodes}
    access, ways = ({node.name: {} for node in nodes} for _ in range(2))

    for network in config.access_networks:
        family = network.version
        given, held = hand_out(by_age, network, config)
        targets = {node.name: each for node in nodes for each in candidates(node, family, config)[:1]}
        # Version 0.1 puts Ready nodes first, unless it reassigns.
        released = held if reassigns else hand_out(by_rank, network, config)[1]
        unused = {address for address in held if held[address] != released[address]}
        lost = {natural(targets[name], network, config) for name in given if not given[name]}
        for name, target in targets.items():
            address = None if given[name] in unused else given[name]
            is_contested = not address or (address in lost and not reassigns)
            if address:
                access[name][family] = address
            if way := (is_contested and transit(target, config)) or address:
                ways[name][family] = way
            else:
                conflicts[name].add("network-full" if reassigns else "clash")
        if not dials:
            for node in by_rank:
                for standby in candidates(node, family, config)[1:]:
                    held.setdefault(natural(standby, network, config), standby)
            translations |= {(each, 0): target for each, target in held.items() if each not in unused}

    refused = set()
    for node in by_rank if dials else ():
        port = node.port if node.port > 0 else config.default_port
        is_usual = port >= 10000 or port == config.default_port
        is_allowed = bool({port, 0} & {*config.allowed_ports}) if config.allowed_ports else is_usual
        kubelet = [port] if port < 65536 and is_allowed else []
        roomy = with_extra_ports(node, kubelet, config)
        for _, address in usable(node, config):
            for each in kubelet + list(config.extra_ports if address in roomy else ()):
                if (to := ways[node.name].get(address.version)) is None:
                    is_carried = transit(address, config) or any(address in net for net in config.routes)
                    if kubelet and address.version in config.families and not is_carried:
                        refused.add((address, each))
                elif (address, each) in protected:
                    conflicts[node.name].add("protected")
                elif translations.setdefault((address, each), to) != to:
                    conflicts[node.name].add("address-taken")
    for address, port in refused - protected if config.refuses else ():
        translations.setdefault((address, port), REFUSED[address.version])
    return translations, access, conflicts
