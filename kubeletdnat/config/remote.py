"""The values of --remote-network and --keep-local."""

import itertools
from collections.abc import Collection, Iterable
from ipaddress import ip_network

from chains.addresses import Network, host_network, is_within, overlap, parse_destination
from chains.ruleset import Exemption, Remap
from kubeletdnat.config import values
from kubeletdnat.errors import InputError

# The first byte of the default transit network, for each private range. Versions share this format.
# In IPv4 those bytes are reserved and unused. In IPv6 they are the unassigned half of the unique local range.
_FIRST_BYTES = {
    ip_network("10.0.0.0/8"): 250,
    ip_network("172.16.0.0/12"): 251,
    ip_network("192.168.0.0/16"): 252,
    ip_network("100.64.0.0/10"): 253,
    ip_network("fd00::/8"): 0xFC,
}
# This host, link-local and multicast. A network that only holds one of them would capture it too.
_SPECIAL = tuple(
    map(
        ip_network,
        ("0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "224.0.0.0/4", "::/127", "fe80::/10", "ff00::/8"),
    )
)
# DNS and etcd.
ALWAYS_LOCAL = (Exemption(port=53), Exemption(port=2379))
# Stands among the parsed values, until the other flags are known.
PRIVATE = "private"


def expand(
    given: Collection[Remap | str], others: Iterable[Network], routed: Collection[Network]
) -> tuple[Remap, ...]:
    """Puts the private ranges in place of `private`, but for those that the flags give another way.

    `others` are the other networks that cross the tunnel, which tell whether IPv6 is in use.
    """
    named = [each for each in given if isinstance(each, Remap)]
    networks = [each.network for each in named]
    families = {4, *(network.version for network in (*networks, *others))}
    ranges = [
        Remap(network, _default_transit(network))
        for network in (_FIRST_BYTES if PRIVATE in given else ())
        if network.version in families and network not in networks and not is_within(network, routed)
    ]
    return *ranges, *named


def collides(remap: Remap, routed: Network) -> bool:
    """A whole private range leaves room for narrower networks, which keep their routes."""
    if remap.network in _FIRST_BYTES and routed.prefixlen > remap.network.prefixlen:
        return overlap(remap.to, routed)
    return any(overlap(each, routed) for each in remap)


def disagree(one: Remap, other: Remap) -> bool:
    """Whether some transit address stands for different addresses in the two."""
    wide, narrow = sorted((one, other), key=lambda each: each.to.prefixlen)
    if not overlap(wide.to, narrow.to):
        return False
    return Remap(wide.to, wide.network).apply(narrow.to.network_address) != narrow.network.network_address


def remote_network(text: str) -> Remap | str:
    if text.lower() == PRIVATE:
        return PRIVATE
    given, equals, transit = text.partition("=")
    network = values.network(given.strip())
    remap = Remap(network, values.network(transit.strip()) if equals else _default_transit(network))
    if (network.version, network.prefixlen) != (remap.to.version, remap.to.prefixlen):
        raise ValueError(
            f"of two sizes: the transit network must be an IPv{network.version} /{network.prefixlen}"
        )
    for each in remap:
        if any(overlap(each, special) for special in _SPECIAL):
            raise ValueError(f"not possible: {each} cannot be routed into a tunnel")
    return remap


def _default_transit(network: Network) -> Network:
    for private, first in _FIRST_BYTES.items():
        if is_within(network, [private]):
            return ip_network((bytes([first]) + network.network_address.packed[1:], network.prefixlen))
    raise ValueError(
        f"outside the ranges that have a default transit network; give one, as in {network}=CIDR"
    )


def is_default(remap: Remap) -> bool:
    return is_within(remap.network, _FIRST_BYTES) and remap.to == _default_transit(remap.network)


def spell(remap: Remap) -> str:
    return str(remap.network) if is_default(remap) else f"{remap.network}={remap.to}"


def exemption(text: str) -> Exemption:
    if "/" in text:
        return Exemption(values.network(text))
    if text.startswith(":") and text[1:].isdigit():
        return Exemption(port=values.port(text[1:]))
    if (destination := parse_destination(text)) is None:
        raise ValueError("not a CIDR, ADDRESS:PORT or :PORT")
    return Exemption(host_network(destination.address), destination.port)


def check(
    remaps: tuple[Remap, ...], access: Iterable[Network], routes: Iterable[Network], *, dials: bool
) -> None:
    for one, other in itertools.combinations(remaps, 2):
        if one.network == other.network:
            raise InputError(f"--remote-network {one.network} has two transit networks")
    for remap in remaps:
        taken = [
            *(("--node-access-network", network) for network in access),
            *(("--route", network) for network in routes),
            *(("--remote-network", each.network) for each in remaps),
            *(
                (f"the transit network of {each.network},", each.to)
                for each in remaps
                if disagree(each, remap)
            ),
        ]
        for name, network in taken:
            if overlap(remap.to, network):
                raise InputError(
                    f"the transit network {remap.to} overlaps {name} {network}; "
                    f"give another, as in --remote-network {remap.network}=CIDR"
                )
        # A gateway may have both, to serve control planes while they move from one flag to the other.
        for network in routes if dials else ():
            if collides(remap, network):
                raise InputError(
                    f"--route {network} overlaps --remote-network {remap.network}, which needs no route"
                )
