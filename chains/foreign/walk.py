"""Following the first packet of a TCP connection through chains, whichever tool wrote them."""

from collections.abc import Iterable, Mapping
from enum import Enum, auto
from ipaddress import ip_network
from typing import NamedTuple

from chains.addresses import Destination

_MOST_JUMPS = 16


class Packet(NamedTuple):
    destination: Destination
    arrives_by: str | None = None  # None where we cannot tell
    leaves_by: str | None = None

    def is_for(self, network: str) -> bool | None:
        try:
            return self.destination.address in ip_network(network, strict=False)
        except ValueError:
            return None


class Action(Enum):
    NONE = auto()
    ACCEPT = auto()
    DROP = auto()
    TRANSLATE = auto()
    RETURN = auto()
    JUMP = auto()
    OURS = auto()


class Rule(NamedTuple):
    """A rule, judged for one packet."""

    text: str
    matches: bool | None  # None if it tests something that we do not model
    action: Action
    target: str = ""


class Fate(NamedTuple):
    rule: Rule
    is_certain: bool


def all_of(tests: Iterable[bool | None]) -> bool | None:
    results = set(tests)
    return False if False in results else None if None in results else True


def negate(result: bool | None, inverted: bool) -> bool | None:
    return None if result is None else result != inverted


def is_interface(actual: str | None, pattern: str) -> bool | None:
    if actual is None:
        return None
    return actual.startswith(pattern[:-1]) if pattern.endswith(("+", "*")) else actual == pattern


def fate(chains: Mapping[str, list[Rule]], start: str, policy: Rule) -> Fate:
    """The first rule that surely ends the walk. It is not certain if an earlier one might have."""
    is_certain = True

    def visit(name: str, depth: int) -> Rule | None:
        nonlocal is_certain
        for rule in chains.get(name, ()) if depth < _MOST_JUMPS else ():
            if rule.action == Action.OURS:
                return rule
            if rule.matches is False or rule.action == Action.NONE:
                continue
            if rule.matches is None:
                is_certain = False
            elif rule.action == Action.JUMP:
                if ending := visit(rule.target, depth + 1):
                    return ending
            else:
                return None if rule.action == Action.RETURN and depth else rule
        return None

    ending = visit(start, 0) or policy
    return Fate(ending, is_certain)
