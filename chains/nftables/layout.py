"""What our table holds for a frame: its maps, its chains and their fixed rules."""

from collections.abc import Iterable, Iterator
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
    over_rate,
    packet_mark,
    port,
    ports,
    rule,
    source_over_rate,
    udp_length_is_not,
    udp_opening_is_not,
    unmark,
)
from chains.ruleset import (
    RELAY_MARK,
    TRIAL_MARK,
    Balancer,
    FixedRule,
    Frame,
    NodeFrame,
    OutboundFrame,
    Purpose,
    RelayFrame,
    RouterFrame,
    closed_port,
)

TABLE = "kubeletdnat"
# Carries the packets while the real table is loaded in stages.
SPARE_TABLE = f"{TABLE}-spare"
FLOWS = "flows"

# Just ahead of iptables' nat table (-100 and 100), as our iptables jump goes ahead of other rules.
DNAT_PRIORITY = -110
SNAT_PRIORITY = 90
_FILTER_PRIORITY = -150
# The first chain that translates a source wins, and that should be the CNI's.
_LAST_SNAT_PRIORITY = 200

# A block is a set or a chain: its heading, and the lines between its braces.
Blocks = dict[str, list[FixedRule]]


def map_name(family: int) -> str:
    return f"dnat{family}"


def refused_name(family: int) -> str:
    return f"refused{family}"


def set_name(family: int) -> str:
    return f"nodes{family}"


def sets(frame: Frame) -> list[Set]:
    if isinstance(frame, RouterFrame):
        return [Set(f"callers{n}", (f"ipv{n}_addr",), purpose=Purpose.FILTER, is_meter=True) for n in (4, 6)]
    is_outbound = isinstance(frame, OutboundFrame)
    keys = {n: (f"ipv{n}_addr", "inet_service") if is_outbound else (f"ipv{n}_addr",) for n in frame.families}
    every = [Set(map_name(n), key, f"ipv{n}_addr") for n, key in keys.items()]
    if isinstance(frame, OutboundFrame) and frame.refuses:
        every += [Set(refused_name(n), key) for n, key in keys.items()]
    return every + [Set(set_name(n), keys[n], purpose=Purpose.MASQUERADE) for n in frame.pod_families]


def chains(frame: Frame) -> list[Chain]:
    if isinstance(frame, RouterFrame):
        # The first has no rule. It only makes the kernel apply what conntrack's entries say.
        return [_dnat("translate", "prerouting", ()), _filter("admit", "input", _admit(frame))]
    every = _outbound(frame) if isinstance(frame, OutboundFrame) else _inbound(frame)
    return [chain for chain in every if chain.rules]


def blocks(frame: Frame) -> Blocks:
    every = {each.heading: [FixedRule(each.text, each.purpose, is_declaration=True)] for each in sets(frame)}
    for chain in chains(frame):
        every[chain.heading] = [
            FixedRule(chain.text, chain.purpose, is_declaration=True),
            *(FixedRule(each.text, each.purpose or chain.purpose, each.network) for each in chain.rules),
        ]
    return every


def flow_rules(balancer: Balancer) -> dict[str, Statement]:
    """By their chains."""
    end, numbers, source = balancer
    ours = address("daddr", host_network(end.address)), port("udp", "sport", source)
    return {
        FLOWS: rule(*ours, ports("udp", "dport", numbers), dnat_to(end)),
        "hide": rule(*ours, TRANSLATED, MASQUERADE_RANDOMLY, purpose=Purpose.FLOW),
    }


def _dnat(name: str, hook: str, rules: Iterable[Statement], purpose: Purpose = Purpose.JUMP) -> Chain:
    return Chain(name, "nat", hook, DNAT_PRIORITY, [*rules], purpose)


def _snat(name: str, rules: Iterable[Statement], priority: int = SNAT_PRIORITY) -> Chain:
    return Chain(name, "nat", "postrouting", priority, [*rules], Purpose.MASQUERADE)


def _filter(name: str, hook: str, rules: Iterable[Statement]) -> Chain:
    return Chain(name, "filter", hook, _FILTER_PRIORITY, [*rules], Purpose.FILTER)


def _masquerade(frame: Frame) -> Iterator[Statement]:
    for n in frame.families:
        yield rule(family(n), interface("oifname", frame.interface), MASQUERADE)


def _clamp(frame: Frame, *sides: Literal["iifname", "oifname"]) -> Iterator[Statement]:
    for n in frame.families if frame.path_mtu else ():
        for side in sides:
            yield rule(family(n), interface(side, frame.interface), clamp_mss(frame.mss(n)))


# Connections that this host dials


def _outbound(frame: OutboundFrame) -> list[Chain]:
    return [
        _dnat("translate", "output", _translate_dialled(frame)),
        _snat("hide", _masquerade(frame)),
        # Our own SYN limits what the other end sends, and its answer limits what we do.
        _filter("clamp-in", "prerouting", _clamp(frame, "iifname")),
        _filter("clamp-out", "postrouting", _clamp(frame, "oifname")),
        _filter("confine", "postrouting", _confine(frame) if frame.confines else ()),
        _filter("seal", "prerouting", _seal(frame) if frame.seal else ()),
    ]


def _translate_dialled(frame: OutboundFrame) -> Iterator[Statement]:
    yield from _exempt(frame, Purpose.EXEMPTION)
    for n in frame.families:
        yield rule(dnat_by_map(n, map_name(n), with_port=True))
        if frame.refuses:
            yield rule(destination_in(n, refused_name(n), with_port=True), dnat_to(closed_port(n)))
    for network in frame.routed:
        yield rule(address("daddr", network), RETURN, purpose=Purpose.EXEMPTION)
    yield from _trials(frame, Purpose.EXEMPTION)
    for network, onto in frame.remapped:
        # Only a SYN: conntrack takes any packet of a stream that it has not seen before for a new connection.
        yield rule(address("daddr", network), SYN, dnat_prefix(onto), purpose=Purpose.PREFIX)
    # Any other packet may hold data for the seed or for the far end, so neither may have it.
    for network in frame.closed:
        yield rule(address("daddr", network), _dialled_here(frame), dnat_to(closed_port(network.version)))


def _dialled_here(frame: OutboundFrame) -> Statement:
    return ports("tcp", "sport", frame.own_ports)


def _trials(frame: OutboundFrame, purpose: Purpose) -> Iterator[Statement]:
    for network in frame.tried:
        yield rule(address("daddr", network), packet_mark(TRIAL_MARK), RETURN, purpose=purpose)


def _exempt(frame: OutboundFrame, purpose: Purpose) -> Iterator[Statement]:
    for network, number in frame.exempt:
        to = [address("daddr", network)] if network else []
        at = [port("tcp", "dport", number)] if number else []
        yield rule(*to, *at, RETURN, purpose=purpose)


def _confine(frame: OutboundFrame) -> Iterator[Statement]:
    """Whatever the routes say, what is mapped leaves by the interface, and what is exempt does not."""
    outside = interface("oifname", frame.interface, negated=True)
    for network in frame.confined:
        yield rule(address("daddr", network), outside, TRANSLATED, DROP)
    yield rule(ESTABLISHED, RETURN)
    yield rule(TRANSLATED, RETURN)
    for network in frame.routed:
        yield rule(address("daddr", network), interface("oifname", frame.interface), RETURN)
    yield from _trials(frame, Purpose.FILTER)
    for network, _ in frame.remapped:
        yield rule(address("daddr", network), interface("oifname", frame.interface), DROP)
    # An invalid packet is never translated, so it would go to whatever has its address in the seed.
    yield from _exempt(frame, Purpose.FILTER)
    for network in frame.closed:
        yield rule(address("daddr", network), _dialled_here(frame), INVALID, DROP)
    # Elsewhere data must pass: it may be that of a stream with the seed, of which conntrack has lost track.
    yield rule(outside, _dialled_here(frame), CLOSING, INVALID, DROP)


def _seal(frame: OutboundFrame) -> Iterator[Statement]:
    arriving = interface("iifname", frame.interface)
    yield rule(arriving, ESTABLISHED, RETURN)
    yield rule(arriving, DROP)


# Packets that arrive by the interface


def _inbound(frame: RelayFrame | NodeFrame) -> list[Chain]:
    flows = [flow_rules(each) for each in frame.balancers]
    translate = [rule(interface("iifname", frame.interface, negated=True), RETURN)]
    lookups = [rule(dnat_by_map(n, map_name(n), with_port=False)) for n in frame.families]
    hide, hide_pods = [each["hide"] for each in flows], []
    relay = [*_clamp(frame, "iifname", "oifname")]
    if isinstance(frame, RelayFrame):
        translate += _mark_around(lookups, frame)
        hide.append(rule(marked(RELAY_MARK), MASQUERADE))
        relay += _guard(frame)
    else:
        translate += lookups
        hide += [*_spare_pods(frame), *_masquerade(frame)]
        hide_pods = [*_hide_pods(frame)]
    return [
        _dnat("translate", "prerouting", translate),
        _dnat(FLOWS, "output", (each[FLOWS] for each in flows), Purpose.FLOW),
        _snat("hide", hide),
        _snat("hide-pods", hide_pods, _LAST_SNAT_PRIORITY),
        _filter("relay", "forward", relay),
    ]


def _mark_around(lookups: list[Statement], frame: RelayFrame) -> Iterator[Statement]:
    for network in frame.guarded + frame.relayed:
        yield rule(address("daddr", network), mark(RELAY_MARK))
    yield from lookups
    for network, onto in frame.remapped:
        yield rule(address("daddr", network), mark(RELAY_MARK), dnat_prefix(onto), purpose=Purpose.PREFIX)
    # A lookup that matches ends the chain, so only strays get here.
    for network in frame.guarded:
        yield rule(address("daddr", network), unmark(RELAY_MARK))


def _guard(frame: RelayFrame) -> Iterator[Statement]:
    arriving = interface("iifname", frame.interface)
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


def _spare_pods(frame: NodeFrame) -> Iterator[Statement]:
    for network in frame.pod_networks:
        yield rule(interface("oifname", frame.interface), address("saddr", network), RETURN)


def _hide_pods(frame: NodeFrame) -> Iterator[Statement]:
    """A node's answer to a pod would enter the tunnel from an address that no peer accepts."""
    outside = interface("oifname", frame.interface, negated=True)
    for network in frame.pod_networks:
        if (n := network.version) in frame.families:
            to_a_node = destination_in(n, set_name(n), with_port=False)
            yield rule(address("saddr", network), outside, to_a_node, MASQUERADE)


# Datagrams for the router's socket


def _admit(frame: RouterFrame) -> Iterator[Statement]:
    """What is dropped here leaves no conntrack entry. A flow that is translated never comes this way."""
    ours, admission = port("udp", "dport", frame.port), frame.admission
    yield rule(ESTABLISHED, RETURN)  # asking also turns conntrack on
    yield rule(ours, udp_length_is_not(admission.size), DROP)
    yield rule(ours, udp_opening_is_not(admission.opening), DROP)
    for n in (4, 6):
        yield rule(ours, source_over_rate(n, f"callers{n}", admission.per_source), DROP)
    yield rule(ours, over_rate(admission.in_all), DROP)
