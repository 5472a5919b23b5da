"""The mapping as docs/mapping.md states it, recomputed from nothing, with none of the planner's code."""

import hashlib
from ipaddress import ip_address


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


def recompute(nodes, config, protected=frozenset()):
    """The translations as {(address, port): address}, each node's access addresses, and its conflicts."""
    by_age = sorted(nodes, key=lambda node: (node.created, node.name))
    by_rank = sorted(by_age, key=lambda node: not node.ready)
    translations, access, conflicts = (
        {},
        {node.name: {} for node in nodes},
        {node.name: set() for node in nodes},
    )

    for network in config.access_networks:
        held = {}
        for node in by_age if config.on_clash == "reassign" else by_rank:
            for target in candidates(node, network.version, config)[:1]:
                free = (
                    address
                    for address in tries(target, network, config)
                    if held.get(address, target) == target
                )
                if (address := next(free, None)) is None:
                    conflicts[node.name].add("network-full" if config.on_clash == "reassign" else "clash")
                else:
                    held[address] = target
                    access[node.name][network.version] = address
        if config.role.name == "gateway":
            for node in by_rank:
                for standby in candidates(node, network.version, config)[1:]:
                    held.setdefault(natural(standby, network, config), standby)
            translations |= {(address, 0): target for address, target in held.items()}

    for node in by_rank if config.role.name == "control-plane" else ():
        port = node.port if node.port > 0 else config.default_port
        is_usual = port >= 10000 or port == config.default_port
        is_good = port < 65536 and bool(
            {port, 0} & {*config.allowed_ports} if config.allowed_ports else is_usual
        )
        roomy = with_extra_ports(node, [port] * is_good, config)
        for _, address in usable(node, config):
            for each in [port] * is_good + list(config.extra_ports) * (address in roomy):
                if (to := access[node.name].get(address.version)) is None:
                    continue
                if (address, each) in protected:
                    conflicts[node.name].add("protected")
                elif translations.setdefault((address, each), to) != to:
                    conflicts[node.name].add("address-taken")
    return translations, access, conflicts
