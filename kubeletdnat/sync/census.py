"""The router's step `conntrack`: a flow ends with its pod, and no replica may crowd the others out."""

import time

from chains.flows import Flows
from kubeletdnat.plan.desired import Desired
from kubeletdnat.sync.outcomes import Outcome, Scope

_PERIOD = 5.0


class Census:
    def __init__(self) -> None:
        self.answered = self.unanswered = 0
        self._flows, self._seen = Flows(), set[int]()

    def take(self, desired: Desired, scope: Scope) -> Outcome:
        # The older first, since a busy WireGuard answers a flood's handshakes too, with cookies.
        entries = sorted(self._flows.entries(), key=lambda entry: hash(entry.name) not in self._seen)
        kept, surplus = desired.seed.sort_flows(entries)
        self._seen = {hash(entry.name) for flows in kept.values() for entry in flows}
        answers = [entry.is_answered for flows in kept.values() for entry in flows]
        self.answered, self.unanswered = answers.count(True), answers.count(False)
        return Outcome(forgotten=self._flows.forget(surplus), poll_at=time.monotonic() + _PERIOD)
