"""What our table holds for a frame: its maps, its chains and their fixed rules."""

from collections.abc import Iterator
from typing import Literal

from chains.addresses import host_network
from chains.nftables.objects import Chain, Set
from chains.nftables.statements import (
    CLOSING,
    DROP,
    ESTABLISHED,
    INVALID,
    MASQUERADE,
    MASQUERADE_RANDOMLY,
    RETURN,
    SYN,
    TRANSLATED,
    Statement,
    address,
    address_in,
    clamp_mss,
    destination_in,
    dialled,
    dnat_by_map,
    dnat_prefix,
    dnat_to,
    family,
    interface,
    mark,
    marked,
    port,
    ports,
    rule,
    unmark,
)
from chains.ruleset import EPHEMERAL_PORTS, RELAY_MARK, Frame, closed_port

TABLE = "kubeletdnat"
_DIALLED_HERE = ports("tcp", "sport", EPHEMERAL_PORTS)

# Just ahead of iptables' nat table (-100 and 100), as our iptables jump goes ahead of other rules.
DNAT_PRIORITY = -110
SNAT_PRIORITY = 90
_FILTER_PRIORITY = -150
# The first chain that translates a source wins, and that should be the CNI's.
_LAST_SNAT_PRIORITY = 200


def map_name(family: int) -> str:
    return f"dnat{family}"


def refused_name(family: int) -> str:
    return f"refused{family}"


def set_name(family: int) -> str:
    return f"nodes{family}"


def sets(frame: Frame) -> list[Set]:
    key = () if frame.inbound else ("inet_service",)
    maps = [Set(map_name(n), (f"ipv{n}_addr", *key), f"ipv{n}_addr") for n in frame.families]
    refused = [Set(refused_name(n), (f"ipv{n}_addr", *key)) for n in frame.families if frame.refuses]
    return maps + refused + [Set(set_name(n), (f"ipv{n}_addr",)) for n in frame.pod_families]


def chains(frame: Frame) -> list[Chain]:
    entry = "prerouting" if frame.inbound else "output"
    every = [
        Chain("translate", "nat", entry, DNAT_PRIORITY, [*_translate(frame)]),
        Chain("flows", "nat", "output", DNAT_PRIORITY, [*_flows(frame)]),
        Chain("hide", "nat", "postrouting", SNAT_PRIORITY, [*_hide(frame)]),
        Chain("hide-pods", "nat", "postrouting", _LAST_SNAT_PRIORITY, [*_hide_pods(frame)]),
        Chain("relay", "filter", "forward", _FILTER_PRIORITY, [*_relay(frame)]),
        Chain("clamp-in", "filter", "prerouting", _FILTER_PRIORITY, [*_clamp(frame, "iifname")]),
        Chain("clamp-out", "filter", "postrouting", _FILTER_PRIORITY, [*_clamp(frame, "oifname")]),
        Chain("confine", "filter", "postrouting", _FILTER_PRIORITY, [*_confine(frame)]),
        Chain("seal", "filter", "prerouting", _FILTER_PRIORITY, [*_seal(frame)]),
    ]
    return [chain for chain in every if chain.rules]


def _translate(frame: Frame) -> Iterator[Statement]:
    if frame.inbound:
        yield rule(interface("iifname", frame.interface, negated=True), RETURN)
        for network in frame.guarded + frame.relayed:
            yield rule(address("daddr", network), mark(RELAY_MARK))
    yield from _exempt(frame)
    for n in frame.families:
        yield rule(dnat_by_map(n, map_name(n), with_port=not frame.inbound))
        if frame.refuses:
            yield rule(destination_in(n, refused_name(n)), dnat_to(closed_port(n)))
    for network in frame.routed:
        yield rule(address("daddr", network), RETURN)
    for network, onto in frame.remapped:
        # Only a SYN: conntrack takes any packet of a stream that it has not seen before for a new connection.
        yield rule(address("daddr", network), mark(RELAY_MARK) if frame.inbound else SYN, dnat_prefix(onto))
    if frame.inbound:
        # A lookup that matches ends the chain, so only strays get here.
        for network in frame.guarded:
            yield rule(address("daddr", network), unmark(RELAY_MARK))
        return
    # Any other packet may hold data for the seed or for the far end, so neither may have it.
    for network in frame.closed:
        yield rule(address("daddr", network), _DIALLED_HERE, dnat_to(closed_port(network.version)))


def _exempt(frame: Frame) -> Iterator[Statement]:
    for to, number in frame.exempt:
        yield rule(
            *[address("daddr", to)] if to else [], *[port("tcp", "dport", number)] if number else [], RETURN
        )


def _flows(frame: Frame) -> Iterator[Statement]:
    for end, numbers, source in frame.balancers:
        ours = address("daddr", host_network(end.address)), port("udp", "sport", source)
        yield rule(*ours, ports("udp", "dport", numbers), dnat_to(end))


def _hide(frame: Frame) -> Iterator[Statement]:
    leaving = interface("oifname", frame.interface)
    for end, _, source in frame.balancers:
        ours = address("daddr", host_network(end.address)), port("udp", "sport", source)
        yield rule(*ours, TRANSLATED, MASQUERADE_RANDOMLY)
    if frame.guarded or frame.relayed:
        yield rule(marked(RELAY_MARK), MASQUERADE)
    if frame.masquerade:
        for network in frame.keep_sources:
            yield rule(leaving, address("saddr", network), RETURN)
        for n in frame.families:
            yield rule(family(n), leaving, MASQUERADE)


def _hide_pods(frame: Frame) -> Iterator[Statement]:
    outside = interface("oifname", frame.interface, negated=True)
    for network in frame.pod_networks:
        if (n := network.version) in frame.families:
            yield rule(address("saddr", network), outside, address_in("daddr", n, set_name(n)), MASQUERADE)


def _relay(frame: Frame) -> Iterator[Statement]:
    arriving, leaving = interface("iifname", frame.interface), interface("oifname", frame.interface)
    if frame.path_mtu and frame.inbound:
        for n in frame.families:
            yield rule(family(n), arriving, clamp_mss(frame.mss(n)))
            yield rule(family(n), leaving, clamp_mss(frame.mss(n)))
    if frame.guarded:
        # A stream that began under the gateway before us has no mark.
        yield rule(ESTABLISHED, RETURN)
        yield rule(marked(RELAY_MARK), RETURN)
        for network in frame.guarded:
            yield rule(arriving, address("daddr", network), DROP)
        # That gateway's rules may still translate the address of a node that has gone.
        for network in frame.guarded:
            yield rule(arriving, dialled(network), DROP)
        if frame.drops_unlisted:
            yield rule(arriving, DROP)


def _clamp(frame: Frame, side: Literal["iifname", "oifname"]) -> Iterator[Statement]:
    """Our own SYN limits what the other end sends, and its answer limits what we do."""
    if frame.path_mtu and not frame.inbound:
        for n in frame.families:
            yield rule(family(n), interface(side, frame.interface), clamp_mss(frame.mss(n)))


def _confine(frame: Frame) -> Iterator[Statement]:
    """Whatever the routes say, what is mapped leaves by the interface, and what is exempt does not."""
    if not frame.confines:
        return
    outside = interface("oifname", frame.interface, negated=True)
    for _, onto in frame.remapped:
        yield rule(address("daddr", onto), outside, TRANSLATED, DROP)
    yield rule(ESTABLISHED, RETURN)
    yield rule(TRANSLATED, RETURN)
    for network in frame.routed:
        yield rule(address("daddr", network), interface("oifname", frame.interface), RETURN)
    for network, _ in frame.remapped:
        yield rule(address("daddr", network), interface("oifname", frame.interface), DROP)
    # An invalid packet is never translated, so it would go to whatever has its address in the seed.
    yield from _exempt(frame)
    for network in frame.closed:
        yield rule(address("daddr", network), _DIALLED_HERE, INVALID, DROP)
    # Elsewhere data must pass: it may be that of a stream with the seed, of which conntrack has lost track.
    yield rule(outside, _DIALLED_HERE, CLOSING, INVALID, DROP)


def _seal(frame: Frame) -> Iterator[Statement]:
    if frame.sealed:
        arriving = interface("iifname", frame.interface)
        yield rule(arriving, ESTABLISHED, RETURN)
        yield rule(arriving, DROP)
