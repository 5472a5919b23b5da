"""The steps of a round, how each can end, and what follows from that."""

import math
from collections.abc import Mapping
from enum import Enum, IntEnum, StrEnum, auto
from typing import NamedTuple

# Of a list in a log record.
EXAMPLES = 5


class Step(StrEnum):
    """In the order in which they run: nothing is translated before it has a way to go."""

    LINK = "link"
    ROUTES = "routes"
    DRIFT_CHECK = "drift-check"
    RULES = "rules"
    NODE_ROUTES = "node-routes"
    PEERS = "peers"
    FLOWS = "flows"
    FORWARDING = "forwarding"
    LEFTOVERS = "leftovers"
    CONNTRACK = "conntrack"
    STREAMS = "streams"


class Scope(IntEnum):
    """How much a step must doubt."""

    CHANGES = auto()  # the kernel is as the step left it, so only the plan's changes are written
    KERNEL = auto()  # it may not be, so it is read first
    PATH = auto()  # and connects may have left by the wrong way, or unmasqueraded


class Result(Enum):
    UNCHANGED = auto()
    WROTE = auto()
    FAILED = auto()
    TOUCHED = auto()  # somebody else has committed to our rules
    REPLACED = auto()  # the rules were read, and differed
    RESTORED = auto()  # and a fixed rule was missing


class Outcome(NamedTuple):
    result: Result = Result.UNCHANGED
    details: Mapping[str, object] = {}  # of a write, for the log
    is_repair: bool = False  # no change of the plan called for the write
    error: str = ""
    compared: bool = False  # all rules were read
    committed_at: float = 0.0
    forgotten: int = 0  # conntrack entries
    resume_at: float = math.inf  # when to go on with unfinished work
    poll_at: float = math.inf  # when to look again, with nothing unfinished

    @property
    def wrote(self) -> bool:
        return self.result in (Result.WROTE, Result.REPLACED, Result.RESTORED)


class Trigger(Enum):
    """News of the kernel, from outside the round."""

    NETWORK_CHANGED = auto()
    RULES_COMMITTED = auto()
    RESYNC = auto()  # for what nothing announces; a table that nobody has touched is not read
    FULL_READ = auto()  # for what we do not know to be unannounced


_NETWORK = dict.fromkeys((Step.LINK, Step.ROUTES, Step.FORWARDING), Scope.KERNEL)

FOLLOWS: Mapping[Trigger | tuple[Step, Result], Mapping[Step, Scope]] = {
    Trigger.NETWORK_CHANGED: {**_NETWORK, Step.STREAMS: Scope.PATH},
    Trigger.RULES_COMMITTED: {Step.DRIFT_CHECK: Scope.CHANGES},
    Trigger.RESYNC: {
        **_NETWORK,
        Step.DRIFT_CHECK: Scope.CHANGES,
        Step.PEERS: Scope.KERNEL,
        Step.STREAMS: Scope.KERNEL,
    },
    Trigger.FULL_READ: {Step.RULES: Scope.KERNEL, Step.LEFTOVERS: Scope.KERNEL},
    (Step.LINK, Result.WROTE): {Step.ROUTES: Scope.KERNEL, Step.PEERS: Scope.KERNEL},
    (Step.ROUTES, Result.UNCHANGED): {Step.NODE_ROUTES: Scope.CHANGES},
    (Step.ROUTES, Result.WROTE): {Step.NODE_ROUTES: Scope.CHANGES, Step.CONNTRACK: Scope.PATH},
    (Step.ROUTES, Result.FAILED): {Step.NODE_ROUTES: Scope.CHANGES, Step.CONNTRACK: Scope.PATH},
    (Step.DRIFT_CHECK, Result.TOUCHED): {Step.RULES: Scope.KERNEL},
    (Step.RULES, Result.WROTE): {Step.CONNTRACK: Scope.CHANGES},
    # Whoever changed our rules may have been another of us, on another backend.
    (Step.RULES, Result.REPLACED): {Step.LEFTOVERS: Scope.KERNEL, Step.CONNTRACK: Scope.KERNEL},
    (Step.RULES, Result.RESTORED): {
        Step.LEFTOVERS: Scope.KERNEL,
        Step.CONNTRACK: Scope.PATH,
        Step.STREAMS: Scope.KERNEL,
    },
    # A write that seemed to fail may have committed, and then we never see what it mended.
    (Step.RULES, Result.FAILED): {Step.LEFTOVERS: Scope.KERNEL, Step.CONNTRACK: Scope.PATH},
    (Step.PEERS, Result.WROTE): {Step.FLOWS: Scope.CHANGES},
    (Step.LEFTOVERS, Result.WROTE): {Step.CONNTRACK: Scope.KERNEL},
}
