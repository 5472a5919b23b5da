"""Finding the rules that take a connection before ours do, or drop it."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from chains.addresses import Address, Destination
from chains.foreign import iptables
from chains.foreign.packet import End, Packet
from chains.foreign.walk import END_OF_CHAIN, Action, BaseChain, Endings, follow
from chains.nftables import layout
from chains.ruleset import Frame, OutboundFrame


class Trip(NamedTuple):
    """A connection that we mean to carry. One for a pod is sent to the address that was dialled."""

    dialled: Destination
    sent_to: Address
    source: Address | None = None
    # Where routing sends it outside the tunnel: as dialled if it starts here, as translated if forwarded.
    interface: str | None = None
    is_forwarded: bool = False
    is_leaving: bool = False  # forwarded the other way: from `interface` into the tunnel

    @property
    def is_translated(self) -> bool:
        return self.sent_to != self.dialled.address


class Obstacle(NamedTuple):
    rule: str
    action: Action
    tool: str
    hook: str
    is_for_answers: bool
    surely_matches: bool
    is_tied: bool = False  # with ours in priority, and the kernel does not tell which runs first
    is_policy: bool = False
    sends_to: Address | None = None  # of a DNAT, if known


class _Passage(NamedTuple):
    """A hook, and the packet before and after NAT there."""

    hook: str
    before: Packet
    after: Packet


def obstacles(chains: Iterable[BaseChain], trip: Trip, frame: Frame, backend: str) -> Iterator[Obstacle]:
    """In the order in which they are met, and once each, however many of the packets a rule stops."""
    return iter(dict.fromkeys(_met(chains, trip, frame, backend)))


def _met(chains: Iterable[BaseChain], trip: Trip, frame: Frame, backend: str) -> Iterator[Obstacle]:
    in_order = sorted(chains, key=_place)
    unmarked = {False: True, True: True}  # the first packet, and the answer
    for hook, before, after in (
        _outbound(trip, frame) if isinstance(frame, OutboundFrame) else _inbound(trip, frame)
    ):
        for chain in in_order:
            if chain.hook != hook or before.family not in chain.families:
                continue
            if chain.is_nat and (not before.is_first or _is_behind_ours(chain, before, backend)):
                continue
            packet = before if chain.is_nat or chain.priority < _nat_priority(hook) else after
            packet = packet._replace(is_unmarked=unmarked[packet.is_answer])
            found, unmarked[packet.is_answer] = follow(chain, packet)
            yield from (
                _in_nat(chain, packet, found, backend) if chain.is_nat else _in_filter(chain, packet, found)
            )


def _outbound(trip: Trip, frame: Frame) -> list[_Passage]:
    client, server = End(trip.source), End(trip.sent_to, trip.dialled.port)
    dialled = Packet(trip.sent_to.version, client, End(*trip.dialled), leaves_by=trip.interface)
    # The output hook goes on seeing the interface that was chosen before the translation.
    translated = dialled._replace(destination=server, is_translated=trip.is_translated)
    leaving = translated._replace(leaves_by=frame.interface)
    answer = _answer(leaving)._replace(leaves_by="")
    out = [
        _Passage("output", dialled._replace(passes_ours=not trip.is_translated), translated),
        _Passage("postrouting", leaving, leaving._replace(source=End()) if trip.is_translated else leaving),
    ]
    return [
        *out,
        _Passage("prerouting", answer._replace(destination=End()) if trip.is_translated else answer, answer),
        _Passage("input", answer, answer._replace(source=dialled.destination)),
        *map(_later, out),
    ]


def _inbound(trip: Trip, frame: Frame) -> list[_Passage]:
    client, server = End(trip.source), End(trip.sent_to, trip.dialled.port)
    near, far = (trip.interface, frame.interface) if trip.is_leaving else (frame.interface, trip.interface)
    dialled = Packet(
        trip.sent_to.version, client, End(*trip.dialled), near, passes_ours=not trip.is_translated
    )
    translated = dialled._replace(destination=server, is_translated=trip.is_translated)
    arrival = _Passage("prerouting", dialled, translated)
    if not trip.is_forwarded:
        return [arrival, _Passage("input", translated, translated)]
    passing = translated._replace(leaves_by=far)
    answer = _answer(passing)
    out = [arrival, _Passage("forward", passing, passing), _Passage("postrouting", passing, passing)]
    return [
        *out,
        _Passage("prerouting", answer._replace(leaves_by=""), answer._replace(leaves_by="")),
        _Passage("forward", answer, answer),
        _Passage("postrouting", answer, answer._replace(source=dialled.destination)),
        *map(_later, out),
    ]


def _later(passage: _Passage) -> _Passage:
    hook, before, after = passage
    return _Passage(hook, before._replace(is_later=True), after._replace(is_later=True))


def _answer(packet: Packet) -> Packet:
    return packet._replace(
        source=packet.destination,
        destination=packet.source,
        arrives_by=packet.leaves_by,
        leaves_by=packet.arrives_by,
        is_answer=True,
    )


def _place(chain: BaseChain) -> tuple[int, int]:
    return _nat_priority(chain.hook) if chain.is_nat else chain.priority, chain.priority


def _nat_priority(hook: str) -> int:
    """All NAT chains of a hook run at this one point. Their own priorities only order them there."""
    return iptables.SNAT_PRIORITY if hook in ("postrouting", "input") else iptables.PRIORITIES["nat"]


def _our_priority(hook: str, backend: str) -> int:
    if backend != "nftables":
        return _nat_priority(hook)
    return layout.SNAT_PRIORITY if hook == "postrouting" else layout.DNAT_PRIORITY


def _is_behind_ours(chain: BaseChain, packet: Packet, backend: str) -> bool:
    """Once we have translated, no later NAT chain runs. One at the input hook leaves a way back."""
    is_later = chain.priority > _our_priority(chain.hook, backend)
    return chain.hook == "input" or (is_later and not packet.passes_ours)


def _in_filter(chain: BaseChain, packet: Packet, found: Endings) -> Iterator[Obstacle]:
    # What we forward without NAT does not need conntrack.
    is_tracked = not packet.passes_ours or packet.arrives_by == ""
    is_sure = len(found) == 1
    for action in (Action.DROP, Action.UNTRACK) if is_tracked else (Action.DROP,):
        if (rule := found.get(action)) and (is_sure or not packet.is_later):
            is_policy = rule is chain.drop_policy
            yield Obstacle(
                rule.text, action, chain.tool, chain.hook, packet.is_answer, is_sure, is_policy=is_policy
            )


def _in_nat(chain: BaseChain, packet: Packet, found: Endings, backend: str) -> Iterator[Obstacle]:
    # In a chain that we share, whatever ends it ahead of our rule hides that rule.
    is_shared = chain.tool == backend != "nftables" and not packet.passes_ours
    harmful = [
        (action, rule)
        for action, rule in found.items()
        if action in (Action.DNAT, Action.SNAT, Action.DROP)
        or (is_shared and action != Action.OURS and rule is not END_OF_CHAIN)
    ]
    is_tied = chain.priority == _our_priority(chain.hook, backend) and not (is_shared or packet.passes_ours)
    is_sure = len(harmful) == len(found)
    for action, rule in harmful:
        yield Obstacle(
            rule.text, action, chain.tool, chain.hook, False, is_sure, is_tied, sends_to=rule.sends_to
        )
