"""What rounds say in the log. Each thing is said when it changes, and not again."""

import logging
import math
import time

from kubeletdnat.cluster.node import Node
from kubeletdnat.errors import FailureLog
from kubeletdnat.plan.desired import Delta, Desired
from kubeletdnat.plan.explain import field_changes
from kubeletdnat.plan.network import LocalNetwork
from kubeletdnat.plan.observations import Observations
from kubeletdnat.plan.problems import Problem
from kubeletdnat.plan.unreached import Unreached
from kubeletdnat.sync.outcomes import Outcome, Step
from kubeletdnat.sync.status import Status

_SUBJECTS = {Step.LINK: "the interface", Step.NODE_ROUTES: "routes", Step.LEFTOVERS: "other backends"}
_TIME_TO_BE_FOUND = 8.0

log = logging.getLogger(__name__)


def _say(level: int, message: str, /, **fields: object) -> None:
    log.log(level, message, extra={"fields": {name: it for name, it in fields.items() if it not in ([], "")}})


class RoundLog:
    def __init__(self) -> None:
        self._problems: dict[str, tuple[Problem, ...]] = {}  # not yet told: the write comes first
        self._tunnel_state = "up"
        self.due = math.inf  # when there is something to say, even if nothing happens
        self._unreached: Unreached | None = None  # as last told
        self._failures = {
            step: FailureLog("a step failed; trying again", "the step works again", logging.ERROR, step=step)
            for step in Step
        }

    def observed(self, observations: Observations, before: Desired) -> None:
        for name, node in observations.of(Node).items() if log.isEnabledFor(logging.DEBUG) else ():
            if node and (known := before.nodes.get(name)):
                _say(logging.DEBUG, "node changed", node=name, changes=field_changes(known.node, node))
            else:
                _say(logging.DEBUG, "node added" if node else "node deleted", node=name)

    def planned(self, delta: Delta) -> None:
        self._problems |= delta.problems

    def wrote(self, step: Step, outcome: Outcome) -> None:
        if step == Step.RULES and outcome.is_repair:
            _say(logging.WARNING, "repaired rules that somebody else changed", **outcome.details)
        elif outcome.wrote:
            details = {name: it for name, it in outcome.details.items() if name not in ("missing", "surplus")}
            _say(logging.INFO, f"updated {_SUBJECTS.get(step, step)}", **details)

    def ran(self, before: Status, status: Status, desired: Desired) -> None:
        for name, problems in sorted(self._problems.items()):
            # One line for each reason: a node can lose a thousand addresses at once.
            for reason, (_, detail, _) in {problem.reason: problem for problem in reversed(problems)}.items():
                _say(
                    logging.WARNING, "node gets less than it should", node=name, reason=reason, detail=detail
                )
            if not problems and name in desired.nodes:
                _say(logging.INFO, "node has no problem now", node=name)
        self._problems = {}
        routes = status.outcomes.get(Step.ROUTES)
        has_read_network = routes and not (routes.error and status.network == LocalNetwork())
        if has_read_network and (state := status.network.tunnel_state) != self._tunnel_state:
            level = logging.INFO if state == "up" else logging.WARNING
            _say(level, f"the VPN interface is {state}", interface=desired.frame.interface)
            self._tunnel_state = state
        self._gateways(before, status)
        for conflict in status.refusals:
            if conflict not in before.refusals:
                _say(logging.ERROR, "route refused", conflict=conflict)
        for step, outcome in status.outcomes.items():
            if outcome.error:
                self._failures[step].failed(outcome.error)
            else:
                self._failures[step].ended()

    def _gateways(self, before: Status, status: Status) -> None:
        old, new = before.gateways.choice, status.gateways.choice
        for gateway in status.gateways.known if status.gateways != before.gateways else ():
            key, names = gateway.key, {"gateway": gateway.name, "holder": gateway.holder}
            if key in new.health.answering - old.health.answering:
                _say(logging.INFO, "a gateway answers", **names)
            elif key in new.health.silent & old.health.answering:
                _say(logging.WARNING, "a gateway has gone silent", **names)
            if key in new.health.failing.keys() - old.health.failing.keys():
                _say(
                    logging.WARNING,
                    "a gateway misses what another reaches",
                    **names,
                    what=new.health.failing[key],
                )
            if gateway.disagreement and not any(
                gateway.disagreement is each.disagreement for each in before.gateways.known
            ):
                _say(logging.WARNING, "a gateway has other flags", **names, detail=gateway.differences)
            if key == new.in_use != old.in_use:
                if new.failovers > old.failovers:
                    _say(logging.WARNING, "failed over", **names, lane=new.lane)
                else:
                    _say(logging.INFO, "chose a gateway", **names, lane=new.lane)
        self._why_unreached(status.why_unreached)

    def _why_unreached(self, why: Unreached | None) -> None:
        """A replica may start a moment before its gateways, and they take another to find it."""
        if not why:
            self.due, self._unreached = math.inf, None
        elif why != self._unreached:
            self.due = min(self.due, (now := time.monotonic()) + _TIME_TO_BE_FOUND)
            if self.due <= now:
                self.due, self._unreached = math.inf, why
                _say(logging.ERROR, "no gateway reaches us", cause=str(why))
        else:
            self.due = math.inf
