"""The round: observations go in, the steps that are due run, and a status comes out."""

import math
import time
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from chains.errors import KernelError
from kubeletdnat.config import Config
from kubeletdnat.plan.desired import Desired
from kubeletdnat.plan.observations import Observations
from kubeletdnat.plan.planner import Planner
from kubeletdnat.plan.seed import Sidecar
from kubeletdnat.sync.kernel import Kernel
from kubeletdnat.sync.log import RoundLog
from kubeletdnat.sync.outcomes import FOLLOWS, Outcome, Result, Scope, Step, Trigger
from kubeletdnat.sync.schedule import Schedule
from kubeletdnat.sync.status import Status

_CARRY_PACKETS = {Step.LINK, Step.ROUTES, Step.RULES, Step.PEERS}
_PROGRAM_NODES = {Step.LINK, Step.RULES, Step.PEERS}


class Round:
    """For one thread. Any other may read `desired` and `status`."""

    def __init__(self, config: Config, kernel: Kernel) -> None:
        self.public_key, self.tunnel = kernel.public_key, kernel.tunnel
        self._planner, self._kernel = Planner(config, kernel.public_key), kernel
        self._schedule, self._log = Schedule(kernel.steps), RoundLog()
        self._failures: dict[Step, str] = {}
        self.on_plan: Callable[[Desired], None] = lambda _: None
        self.desired = self._planner.update(Observations())
        self.status = Status(kernel.choice.backend.name, kernel.choice.why)
        self.observe(Observations().set(kernel.tunnel.choice))  # as an earlier process has left it

    def observe(self, observations: Observations) -> Desired:
        """Update the plan, and schedule the steps whose part of it has changed."""
        self._log.observed(observations, self.desired)
        before, self.desired = self.desired, self._planner.update(observations)
        delta = self.desired.delta
        self._kernel.note(self.desired)
        self.on_plan(self.desired)
        self._log.planned(delta)
        if self.desired.frame is not before.frame:
            self._kernel.reframe(self.desired.frame)
            self._schedule.request({Step.RULES: Scope.KERNEL})
        has_work = {
            Step.LINK: self.desired.link != before.link,
            Step.ROUTES: self.desired.routing is not before.routing,
            Step.RULES: delta.translations or delta.node_addresses,
            Step.NODE_ROUTES: delta.node_routes,
            Step.PEERS: delta.peers,
            Step.FLOWS: self.desired.balanced != before.balanced
            or (self.desired.gateways, self.desired.report) != (before.gateways, before.report),
            Step.FORWARDING: self.desired.sysctls != before.sysctls,
            Step.CONNTRACK: None in observations.of(Sidecar).values(),
        }
        self._schedule.request({step: Scope.CHANGES for step, work in has_work.items() if work})
        self.hear_tunnel()
        return self.desired

    def hear_tunnel(self) -> bool:
        """Observe what its machine has chosen, and say whether that is new."""
        if is_new := (choice := self.tunnel.choice) != self.desired.gateways.choice:
            self.observe(Observations().set(choice))
        return is_new

    def trigger(self, trigger: Trigger) -> None:
        self._schedule.request(FOLLOWS[trigger])

    def next_due(self) -> float:
        return min(self._schedule.next_due(), self._log.due)

    def run(self, now: float, *, only: Step | None = None) -> Status:
        """Run each step that is due by `now`, also those that follow from an earlier one."""
        outcomes = self._run_due(now, only) if self._schedule.next_due() <= now else {}
        before, self.status = self.status, self._status(outcomes)
        self._log.ran(before, self.status, self.desired)
        return self.status

    def read_network(self) -> None:
        self.observe(Observations().set(self._kernel.routes.read()))

    def drop_stale_routes(self) -> None:
        """Those that the flags no longer ask for may be what keeps us from the API server."""
        with self._kernel.lock:
            self.read_network()
            self._log.wrote(Step.ROUTES, self._kernel.routes.drop_stale(self.desired))

    def prepare(self, *, with_routes: bool = False) -> None:
        """Before the first list of Nodes, but knowing the API server's address: set up remote networks."""
        with self._kernel.lock:
            self.read_network()
            for step, outcome in self._kernel.prepare(self.desired, with_routes=with_routes).items():
                self._log.wrote(step, outcome)
                self._schedule.request(FOLLOWS.get((step, outcome.result), {}))

    def _run_due(self, now: float, only: Step | None) -> dict[Step, Outcome]:
        try:
            # Held throughout: two writers that took turns could each remove the other's backend.
            with self._kernel.lock:
                return {
                    step: self._record(step, self._run(step, scope)) for step, scope in self._due(now, only)
                }
        except KernelError as lock_is_held:
            failure = Outcome(Result.FAILED, error=str(lock_is_held))
            return {step: self._record(step, failure) for step, _ in self._due(now, only)}

    def _due(self, now: float, only: Step | None) -> Iterator[tuple[Step, Scope]]:
        for step in [only] if only else self._kernel.steps:
            if scope := self._schedule.scope_if_due(step, now):
                yield step, scope

    def _run(self, step: Step, scope: Scope) -> Outcome:
        try:
            if step in (Step.LINK, Step.ROUTES) or (step == Step.NODE_ROUTES and step in self._failures):
                self.read_network()
            return self._kernel.steps[step](self.desired, scope)
        except (KernelError, OSError) as error:  # the second, such as for having no descriptor left
            return Outcome(Result.FAILED, error=str(error))

    def _record(self, step: Step, outcome: Outcome) -> Outcome:
        # A step's first write undoes nobody's change.
        if outcome.is_repair and not (outcome.wrote and step in self._schedule.done_once):
            outcome = outcome._replace(is_repair=False)
        self._schedule.record(step, outcome, time.monotonic())
        self._failures.pop(step, None)
        if outcome.error:
            self._failures[step] = outcome.error
        self._log.wrote(step, outcome)
        return outcome

    def _status(self, outcomes: dict[Step, Outcome]) -> Status:
        desired, failures = self.desired, dict(self._failures)
        sound = len(desired.nodes) - sum(desired.first_problems.values())
        pending = min(sound, self._count_pending(outcomes)) if failures.keys() & _PROGRAM_NODES else 0
        # A gateway answers only from rules that are in its kernel.
        has_rules = Step.RULES not in failures and not self._schedule.scope_if_due(Step.RULES, math.inf)
        choice, (found, lost) = desired.gateways.choice, self.tunnel.flows.heard
        return self.status._replace(
            network=self._kernel.routes.network,
            refusals=desired.routing.refusals,
            is_programmed=self._schedule.done_once >= _CARRY_PACKETS & self._kernel.steps.keys(),
            failures=failures,
            outcomes=outcomes,
            rules=self.status.rules if Step.RULES in failures else desired.rules,
            nodes={**desired.first_problems, "pending": pending, "programmed": sound - pending},
            peers=len(desired.peers),
            hears=choice.health.answering | found,
            lost=lost,
            live_peers=self.tunnel.peers.live,
            gateways=desired.gateways,
            report=replace(
                choice.report, asks=desired.report.asks, maps=desired.report.maps if has_rules else ()
            ),
            why_unreached=desired.why_unreached,
        )

    def _count_pending(self, outcomes: dict[Step, Outcome]) -> int:
        """The nodes with no problem of their own, that a failing step keeps from working."""
        if not outcomes.keys() & _PROGRAM_NODES:
            return self.status.nodes.get("pending", 0)
        drift, unread = self._kernel.compare(self.desired, self._failures.keys() & {Step.RULES, Step.PEERS})
        if unread or Step.LINK in self._failures:
            return len(self.desired.nodes)
        return sum(map(bool, drift.faults(node for node in self.desired.nodes.values() if not node.problems)))
