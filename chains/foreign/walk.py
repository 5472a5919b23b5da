"""Following a packet through chains, whichever tool wrote them."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from chains.addresses import Address
from chains.foreign.packet import Packet, all_of

# nf_tables allows 16. The legacy tables have no limit, but Python's stack has.
_MOST_JUMPS = 100

Test = Callable[[Packet], bool | None]


class Action(Enum):
    ACCEPT = auto()
    DROP = auto()
    DNAT = auto()
    SNAT = auto()
    UNTRACK = auto()
    OURS = auto()  # or a masquerade, since anybody's does what ours would
    RETURN = auto()
    JUMP = auto()
    GOTO = auto()
    MARK = auto()


class Rule(NamedTuple):
    """One that can end or divert the walk, or mark the packet. Those that only count or log are left out."""

    text: str
    action: Action
    tests: Sequence[Test] = ()
    target: str = ""
    # Known only on iptables: the address of a DNAT, and the interface if it is a masquerade's only match.
    sends_to: Address | None = None
    masquerades_all_into: str = ""


class BaseChain(NamedTuple):
    """A chain that the kernel calls."""

    tool: str  # as backends are named
    families: tuple[int, ...]
    hook: str
    priority: int
    is_nat: bool
    name: str
    rules_of: Callable[[str], Sequence[Rule]]  # each chain of its table
    drop_policy: Rule | None


# Each way in which a walk may end, and the last rule that would end it so. One alone is a certainty.
Endings = dict[Action, Rule]

END_OF_CHAIN = Rule("", Action.RETURN)
_UNKNOWN: Endings = {Action.RETURN: END_OF_CHAIN, Action.OURS: Rule("", Action.OURS)}


def cannot_tell(_: Packet) -> None:
    """The test for whatever we do not model."""


def follow(base: BaseChain, packet: Packet) -> tuple[Endings, bool]:
    """The endings, and whether the packet is sure to be unmarked afterwards.

    Walks each chain once, however many rules lead to it.
    """
    walked: dict[str, Endings] = {}
    marks: list[Rule] = []

    def walk(name: str, depth: int) -> Endings:
        if name in walked or depth > _MOST_JUMPS:
            return walked.get(name, _UNKNOWN)
        walked[name] = _UNKNOWN  # for a jump that leads back here
        found: Endings = {}
        for rule in (*base.rules_of(name), END_OF_CHAIN):
            if (matches := all_of(test(packet) for test in rule.tests)) is False:
                continue
            if rule.action == Action.MARK:
                marks.append(rule)
                continue
            is_call = rule.action in (Action.JUMP, Action.GOTO)
            ends: Endings = dict(walk(rule.target, depth + 1)) if is_call else {rule.action: rule}
            comes_back = is_call and ends.pop(Action.RETURN, None) is not None
            found |= ends
            if comes_back and rule.action == Action.GOTO:
                found[Action.RETURN] = rule
            if matches and not (comes_back and rule.action == Action.JUMP):
                break
        walked[name] = found
        return found

    found = walk(base.name, 0)
    if marks and packet.is_unmarked:
        return follow(base, packet._replace(is_unmarked=False))
    if base.drop_policy and found.pop(Action.RETURN, None):
        found[Action.DROP] = base.drop_policy
    return found, packet.is_unmarked
