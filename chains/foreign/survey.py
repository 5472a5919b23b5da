"""Finding the rules that take a connection before ours do, or drop it."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from chains.addresses import Address, Destination
from chains.foreign import iptables
from chains.foreign.packet import End, Packet
from chains.foreign.walk import END_OF_CHAIN, Action, BaseChain, endings
from chains.nftables import script
from chains.ruleset import Frame


class Trip(NamedTuple):
    """A connection that we mean to translate."""

    dialled: Destination
    sent_to: Address
    source: Address | None = None
    # Where routing sends it outside the tunnel: as dialled if it starts here, as translated if forwarded.
    interface: str | None = None
    is_forwarded: bool = False


class Obstacle(NamedTuple):
    rule: str
    action: Action
    hook: str
    is_for_answers: bool
    surely_matches: bool
    is_tied: bool = False  # with ours in priority, and the kernel does not tell which runs first
    is_policy: bool = False


class _Passage(NamedTuple):
    """A hook, and the packet before and after NAT there."""

    hook: str
    before: Packet
    after: Packet
    has_our_nat: bool = False


def obstacles(chains: Iterable[BaseChain], trip: Trip, frame: Frame, backend: str) -> Iterator[Obstacle]:
    for passage in _inbound(trip, frame) if frame.inbound else _outbound(trip, frame):
        for chain in chains:
            if chain.hook == passage.hook and passage.before.family in chain.families:
                if not chain.is_nat:
                    yield from _in_filter(chain, passage)
                elif passage.has_our_nat:
                    yield from _in_nat(chain, passage, backend)


def _outbound(trip: Trip, frame: Frame) -> list[_Passage]:
    client, server = End(trip.source), End(trip.sent_to, trip.dialled.port)
    dialled = Packet(trip.sent_to.version, client, End(*trip.dialled), leaves_by=trip.interface)
    # The output hook goes on seeing the interface that was chosen before the translation.
    translated = dialled._replace(destination=server, is_translated=True)
    leaving = translated._replace(leaves_by=frame.interface)
    answer = Packet(dialled.family, server, client, frame.interface, is_translated=True, is_answer=True)
    return [
        _Passage("output", dialled, translated, has_our_nat=True),
        _Passage("postrouting", leaving, leaving._replace(source=End()), has_our_nat=True),
        _Passage("prerouting", answer._replace(destination=End()), answer),
        _Passage("input", answer, answer._replace(source=dialled.destination)),
    ]


def _inbound(trip: Trip, frame: Frame) -> list[_Passage]:
    client, server = End(trip.source), End(trip.sent_to, trip.dialled.port)
    dialled = Packet(trip.sent_to.version, client, End(*trip.dialled), frame.interface)
    translated = dialled._replace(destination=server, is_translated=True)
    arrival = _Passage("prerouting", dialled, translated, has_our_nat=True)
    if not trip.is_forwarded:
        return [arrival, _Passage("input", translated, translated)]
    passing = translated._replace(leaves_by=trip.interface)
    answer = Packet(
        dialled.family, server, client, trip.interface, frame.interface, is_translated=True, is_answer=True
    )
    return [
        arrival,
        _Passage("forward", passing, passing),
        _Passage("postrouting", passing, passing, has_our_nat=True),
        _Passage("forward", answer, answer),
    ]


def _nat_priority(hook: str) -> int:
    """All NAT chains of a hook run at this one point. Their own priorities only order them there."""
    return iptables.SNAT_PRIORITY if hook in ("postrouting", "input") else iptables.PRIORITIES["nat"]


def _in_filter(chain: BaseChain, passage: _Passage) -> Iterator[Obstacle]:
    packet = passage.before if chain.priority < _nat_priority(chain.hook) else passage.after
    found = endings(chain, packet)
    for action in (Action.DROP, Action.UNTRACK):
        if rule := found.get(action):
            is_policy = rule is chain.drop_policy
            yield Obstacle(
                rule.text, action, chain.hook, packet.is_answer, len(found) == 1, is_policy=is_policy
            )


def _in_nat(chain: BaseChain, passage: _Passage, backend: str) -> Iterator[Obstacle]:
    ours = _nat_priority(chain.hook)
    if backend == "nftables":
        ours = script.SNAT_PRIORITY if chain.hook == "postrouting" else script.DNAT_PRIORITY
    if chain.priority > ours:
        return  # once we have translated, no later NAT chain runs
    # In a chain that we share, whatever ends it ahead of our rule hides that rule.
    is_shared = chain.tool == backend != "nftables"
    found = endings(chain, passage.before)
    harmful = [
        (action, rule)
        for action, rule in found.items()
        if action in (Action.DNAT, Action.SNAT, Action.DROP)
        or (is_shared and action != Action.OURS and rule is not END_OF_CHAIN)
    ]
    is_tied = chain.priority == ours and not is_shared
    for action, rule in harmful:
        yield Obstacle(rule.text, action, chain.hook, False, len(harmful) == len(found), is_tied)
