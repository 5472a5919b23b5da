"""When each step is next due, and in what scope."""

import math
from collections.abc import Iterable, Mapping

from kubeletdnat.sync.outcomes import FOLLOWS, Outcome, Result, Scope, Step

_FIRST_RETRY, _LAST_RETRY = 0.05, 5.0
# A request may have mended the cause, or may need a part of the step that works.
_RETRY_ON_REQUEST = 0.25
# Before our first rules, these would let packets in unfiltered.
_NEED_RULES_ONCE = (Step.PEERS, Step.FORWARDING)
# While ours are in doubt, another backend's may be all that translates, and a flow would stay untranslated.
_NEED_RULES_NOW = (Step.FLOWS, Step.LEFTOVERS, Step.CONNTRACK, Step.STREAMS)


class Schedule:
    """Each step starts out due. One that fails backs off on its own."""

    def __init__(self, steps: Iterable[Step]) -> None:
        self.done_once: set[Step] = set()
        self._scopes = dict.fromkeys(steps, Scope.KERNEL)
        self._due = dict.fromkeys(self._scopes, 0.0)
        self._failures: dict[Step, tuple[float, float]] = {}  # when, and the pause that followed

    def request(self, steps: Mapping[Step, Scope]) -> None:
        """A step that this role lacks is passed over."""
        for step, scope in steps.items():
            if step in self._scopes:
                self._scopes[step] = max(scope, self._scopes[step])
                self._run_by(
                    step, self._failures[step][0] + _RETRY_ON_REQUEST if step in self._failures else 0
                )

    def next_due(self) -> float:
        return min((due for step, due in self._due.items() if not self._waits(step)), default=math.inf)

    def scope_if_due(self, step: Step, now: float) -> Scope | None:
        is_due = step in self._due and self._due[step] <= now and not self._waits(step)
        return self._scopes[step] if is_due else None

    def record(self, step: Step, outcome: Outcome, now: float) -> None:
        del self._due[step]
        if outcome.result == Result.FAILED:
            pause = min(_LAST_RETRY, 2 * self._failures[step][1]) if step in self._failures else _FIRST_RETRY
            self._failures[step] = now, pause
            self._scopes[step] = max(Scope.KERNEL, self._scopes[step])
            self._run_by(step, now + pause)
        else:
            self._failures.pop(step, None)
            self._scopes[step] = Scope.CHANGES
            self.done_once.add(step)
            self._run_by(step, min(outcome.resume_at, outcome.poll_at))
        self.request(FOLLOWS.get((step, outcome.result), {}))

    def _run_by(self, step: Step, time: float) -> None:
        if time < self._due.get(step, math.inf):
            self._due[step] = time

    def _waits(self, step: Step) -> bool:
        if step in _NEED_RULES_NOW:
            return self._scopes[Step.RULES] != Scope.CHANGES
        return step in _NEED_RULES_ONCE and Step.RULES not in self.done_once
