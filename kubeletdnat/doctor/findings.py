"""What a step of the diagnosis finds."""

from collections.abc import Sequence
from enum import StrEnum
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


def ok(detail: str) -> Finding:
    return Finding(State.OK, detail)


def warning(detail: str, remedy: str = "") -> Finding:
    return Finding(State.WARNING, detail, remedy)


def broken(detail: str, remedy: str) -> Finding:
    return Finding(State.BROKEN, detail, remedy)


def skipped(why: str) -> Finding:
    return Finding(State.SKIPPED, why)


def first_of(items: Sequence[object]) -> str:
    """The first, and how many are like it."""
    return f"{items[0]}{and_more(len(items) - 1)}"


def and_more(number: int) -> str:
    return f" (and {number} more)" if number > 0 else ""


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def sample(items: Sequence[T], most: int) -> Sequence[T]:
    """Evenly spread, and the same each time."""
    return items[:: -(-len(items) // most) or 1]
