"""The steps of a round, and when each is next due."""

import math
from enum import StrEnum

_FIRST_RETRY, _LAST_RETRY = 0.05, 5.0


class Step(StrEnum):
    """In the order in which they run: nothing is translated before it has a way to go."""

    LINK = "link"
    ROUTES = "routes"
    DRIFT_CHECK = "drift-check"
    RULES = "rules"
    NODE_ROUTES = "node-routes"
    PEERS = "peers"
    FORWARDING = "forwarding"
    LEFTOVERS = "leftovers"
    CONNTRACK = "conntrack"


class Agenda:
    """A step that fails backs off on its own, and holds up no other."""

    def __init__(self) -> None:
        self._due: dict[Step, float] = {}
        self._retries: dict[Step, float] = {}

    @property
    def failing(self) -> set[Step]:
        return set(self._retries)

    def ask(self, *steps: Step, at: float = 0.0) -> None:
        """Have the steps run at that time or sooner, unless they are waiting to be tried again."""
        for step in steps:
            if step not in self._retries:
                self._due[step] = min(at, self._due.get(step, math.inf))

    def next_due(self) -> float:
        return min(self._due.values(), default=math.inf)

    def take(self, step: Step, now: float) -> bool:
        if step not in self._due or self._due[step] > now:
            return False
        del self._due[step]
        return True

    def succeeded(self, step: Step) -> None:
        self._retries.pop(step, None)

    def failed(self, step: Step, now: float) -> None:
        pause = self._retries[step] = min(_LAST_RETRY, 2 * self._retries.get(step, _FIRST_RETRY / 2))
        self._due[step] = now + pause
