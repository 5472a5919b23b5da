"""Lane 1's networks. Both ends derive them from lane 0's, so this is a stored format."""

import itertools
from collections.abc import Collection, Iterable
from ipaddress import ip_network

from chains.addresses import Address, Network, overlap
from chains.ruleset import Remap

# A twin differs from its network in the first byte alone. All of these are reserved and unused.
_OF_ACCESS, _OF_OTHER_TRANSIT = {4: 244, 6: 0xFA}, {4: 249, 6: 0xF9}
_OF_DEFAULT_TRANSIT = {(4, 250): 245, (4, 251): 246, (4, 252): 247, (4, 253): 248, (6, 0xFC): 0xFB}
_FIRST_BYTES = {4: range(244, 250), 6: range(0xF9, 0xFC)}


def derive(
    access: Iterable[Network], transit: Iterable[Network], used: Collection[Network]
) -> tuple[Remap, ...]:
    """From each network to its twin. There are none unless all can have one that is not `used`."""
    firsts = {network: _OF_ACCESS[network.version] for network in access}
    for network in transit:
        kind = network.version, network.network_address.packed[0]
        firsts[network] = _OF_DEFAULT_TRANSIT.get(kind, _OF_OTHER_TRANSIT[network.version])
    if any(network.prefixlen < 8 for network in firsts):
        return ()
    twins = tuple(
        Remap(network, ip_network((bytes([first]) + network.network_address.packed[1:], network.prefixlen)))
        for network, first in firsts.items()
    )
    pairs = itertools.combinations(twins, 2)
    is_ambiguous = any(
        overlap(one.to, other.to) != overlap(one.network, other.network) for one, other in pairs
    )
    return () if is_ambiguous or any(overlap(each.to, net) for each in twins for net in used) else twins


def are_twins(one: Address, other: Address) -> bool:
    is_on_lane_1 = any(each.packed[0] in _FIRST_BYTES[each.version] for each in (one, other))
    return is_on_lane_1 and one.packed[1:] == other.packed[1:]
