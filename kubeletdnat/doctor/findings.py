"""What a step of the diagnosis finds."""

from collections.abc import Sequence
from enum import StrEnum
from functools import partial
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class State(StrEnum):
    OK = "ok"
    WARNING = "warning"
    BROKEN = "broken"
    SKIPPED = "skipped"


class Finding(NamedTuple):
    state: State
    detail: str
    remedy: str = ""


ok = partial(Finding, State.OK)
warning = partial(Finding, State.WARNING)
skipped = partial(Finding, State.SKIPPED)


def broken(detail: str, remedy: str) -> Finding:
    """It alone must have a remedy."""
    return Finding(State.BROKEN, detail, remedy)


def first_of(items: Sequence[object], shown: int = 1) -> str:
    """The first, and how many are like it."""
    return "; ".join(map(str, items[:shown])) + and_more(len(items) - shown)


def and_more(number: int) -> str:
    return f" (and {number} more)" if number > 0 else ""


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def sample(items: Sequence[T], most: int) -> Sequence[T]:
    """Evenly spread, and the same each time."""
    return items[:: -(-len(items) // most) or 1]
