"""A replica's machine: which gateway holds each lane, and which lane is open. No I/O.

Events and the time go in, and orders come out. docs/architecture.md has the states.
"""

import math
from collections.abc import Sequence, Set
from typing import NamedTuple

from kubeletdnat.plan import kubelets
from kubeletdnat.plan.gateways import Choice, GatewayPeer, Lane
from kubeletdnat.wireguard import timers
from kubeletdnat.wireguard.judge import Check, Faults, Judge
from kubeletdnat.wireguard.trials import Kubelets
from kubeletdnat.wireguard.vitals import State


class Census(NamedTuple):
    """The lanes that have connections, after the chores."""

    occupied: Set[Lane] = frozenset()
    streaming: Set[Lane] = frozenset()  # with more than pooled ones at rest
    asking: Set[Lane] = frozenset()  # with one that awaits an answer


class Chores(NamedTuple):
    """For the connections of a lane that we have left."""

    reset: Lane | None = None
    thin_out: Lane | None = None  # close the pooled ones between two requests, and those that are stuck
    is_silent: bool = False  # that lane's gateway


class Steering:
    """Its driver calls `checks`, `see` if `census_at` has come, and `steer`, whenever it is `due`.

    Answers and counts of bytes go to `judge`.
    """

    def __init__(self, own_key: str, found: Choice, targets: Kubelets, *, is_patient: bool = True) -> None:
        """`found` is what the kernel has."""
        self.judge = Judge(own_key, targets, is_patient=is_patient)
        self.census_at = math.inf
        self._in_use, self._lane, self._holders = found.in_use, found.lane, list(found.holders)
        self._has_answered, self._failovers = found.has_answered, 0
        self._ruled, self._rules_patience, self._has_doubts = found, timers.RULES_PATIENCE, False
        self._moved_at = self._closed_at = self._seen_at = -math.inf
        self._census, self._chores = Census({lane for lane in Lane if found.holders[lane]}), Chores()
        self._wanted_since: dict[Lane, float] = {}  # by the gateway in use, while another that works has it

    @property
    def due(self) -> float:
        return min(self.judge.due, self.census_at)

    @property
    def is_settled(self) -> bool:
        return self.judge.has_verdicts(self._holders) and not self._wanted_since

    def choice(self) -> Choice:
        """Write its holders before anything acts on its lane."""
        health, census = self.judge.health(self._holders), self._census
        self._has_answered |= self._in_use in health.answering
        draining = frozenset(
            key
            for lane, key in self._unwanted().items()
            if lane in (census.streaming if key == self._in_use else census.occupied)
        )
        holders = tuple(self._holders)
        return Choice(
            self._in_use, self._lane, holders, draining, health, self._has_answered, self._failovers
        )

    def follow(self, known: Sequence[GatewayPeer], now: float) -> None:
        """The gateways that have a Lease. No lane changes hands until `steer`."""
        judge, before = self.judge, self.judge.known.get(self._in_use or "")
        judge.follow(known, self._holders, now)
        current = judge.known.get(self._in_use or "")
        if current and current.can_hold(self._lane):
            return

        def merit(key: str) -> tuple[Faults, bool, bytes]:
            faults, _, spread = judge.merit(key)
            return faults, key != self._holders[self._lane.other], spread

        # Even a silent one is better than none, for then a connect waits and does not fail.
        is_failover = not (current or (before and before.is_leaving))
        self._move(min(judge.known, key=merit, default=None), now, is_failover=is_failover)

    def rules_written(self, choice: Choice, count: int, now: float, *, has_doubts: bool) -> None:
        """The kernel has `count` rules that were made for this choice. Some addresses may be in doubt."""
        self._closed_at = now if choice.lane != self._ruled.lane else self._closed_at
        self._ruled, self._has_doubts = choice, has_doubts
        self._rules_patience = timers.RULES_PATIENCE + count * timers.PATIENCE_PER_RULE

    def checks(self, now: float) -> list[Check]:
        return self.judge.checks(self._in_use, self._holders, now)

    def chores(self, now: float) -> Chores:
        spare, judge = self._lane.other, self.judge
        key = self._holders[spare] or ""
        if key == self._in_use or key not in judge.known or spare not in self._census.occupied:
            return Chores()
        if (state := judge.state(key)) == State.GONE:
            return Chores(reset=spare)
        # A connection from just before the move may be in the middle of a handshake.
        if state == State.SILENT or (
            now >= self._calm_at() and (judge.is_lost(key) or judge.known[key].is_leaving)
        ):
            return Chores(thin_out=spare, is_silent=state == State.SILENT)
        return Chores()

    def see(self, census: Census, now: float) -> None:
        """With the `chores` done."""
        self._chores = self.chores(now)
        if now < self._calm_at():  # a connection may still open there
            census = census._replace(occupied={*census.occupied, self._lane.other})
        self._census, self._seen_at = census, now

    def steer(self, now: float) -> None:
        known = self.judge.known
        for lane, key in zip(Lane, self._holders, strict=True):
            if key and not (key in known and known[key].can_hold(lane)):
                self._holders[lane] = None
        if self._in_use:
            self._choose(self._in_use, now)
            self._gather_lanes(known[self._in_use], now)
            self._lend_spare_lane(now)
        self.census_at = self._next_census(now)

    def _choose(self, current: str, now: float) -> None:
        judge, standby = self.judge, self._holders[self._lane.other]
        state, faults = judge.state(current), judge.faults(current)
        others = [key for key in judge.prompt() if key != current]
        # A move to the standby breaks nothing, so a small reason will do.
        if (
            standby in others
            and standby
            and (state >= State.LATE or judge.is_proven_better(standby, current))
        ):
            self._move(
                standby, now, is_failover=not faults.is_leaving and (state >= State.LATE or faults.lacks > 0)
            )
        elif faults != Faults() and others and (best := min(others, key=judge.merit)) != standby:
            is_lost, theirs = state >= State.SILENT or faults.is_isolated, judge.faults(best)
            is_better = (theirs.is_leaving, theirs.disagrees) < (faults.is_leaving, faults.disagrees)
            # One that can hold the spare lane will get it, sooner or later.
            if is_lost or (is_better and not judge.known[best].can_hold(self._lane.other)):
                self._move(best, now, is_failover=is_lost and not faults.is_leaving)

    def _move(self, to: str | None, now: float, *, is_failover: bool) -> None:
        self._failovers += bool(to and is_failover and self._has_answered)
        self._in_use, self._has_answered, self._moved_at = to, False, now
        self._census = self._census._replace(occupied={*self._census.occupied, self._lane, Lane.ROUTED})
        if not (to and self.judge.known[to].can_hold(Lane.ONE)):
            self._lane = Lane.ZERO
        elif self._holders[self._lane.other] == to:
            self._lane = self._lane.other

    def _gather_lanes(self, current: GatewayPeer, now: float) -> None:
        """Gives it each lane on which connections open. That resets the lane's streams."""
        wanted = {self._lane, Lane.ROUTED}
        is_overdue = now > self._moved_at + self._rules_patience  # a rule tool may hang
        if (is_overdue or not self._holders[self._ruled.lane]) and current.can_hold(self._ruled.lane):
            wanted.add(self._ruled.lane)
        # It may lead an address to another node, so the rules that hold such nodes back come first.
        if (current.disagreement or self._has_doubts) and self._ruled.in_use != current.key:
            wanted.clear()
        waits, self._wanted_since = self._wanted_since, {}
        for lane in sorted(wanted):
            if (key := self._holders[lane]) == current.key:
                continue
            holder = self.judge.known.get(key or "")
            if not holder or not holder.lanes[lane] or self.judge.is_lost(holder.key):
                self._holders[lane] = current.key
            elif lane == self._lane or (lane == Lane.ROUTED and (holder.is_leaving or holder.disagreement)):
                since = waits.get(lane, now)
                is_quiet = self._seen_at >= now and lane not in self._census.asking
                if is_quiet or now > since + timers.LONGEST_WAIT_FOR_QUIET:
                    self._holders[lane] = current.key
                else:
                    self._wanted_since[lane] = since

    def _lend_spare_lane(self, now: float) -> None:
        spare, judge = self._lane.other, self.judge
        holder = self._holders[spare]
        if self._ruled.lane == spare or (holder and spare in self._census.occupied):
            return
        able = [key for key, each in judge.known.items() if key != self._in_use and each.can_hold(spare)]
        if able in ([], [holder]):
            return
        best = min(able, key=judge.merit)
        if not (holder and holder in able) or judge.merit(best)[:2] < judge.merit(holder)[:2]:
            self._holders[spare] = best
            self._census = self._census._replace(occupied=self._census.occupied - {spare})
            judge.lend(best, self._holders, now)

    def _next_census(self, now: float) -> float:
        if self._wanted_since:
            return self._seen_at + timers.QUIET_CENSUS_PERIOD
        if (chores := self.chores(now)) not in (Chores(), self._chores):
            return now
        occupied, unwanted = self._census.occupied, self._unwanted()
        keys = [key for lane, key in unwanted.items() if lane in occupied or key == self._in_use]
        if not (keys or (self._holders[self._lane.other] and self._lane.other in occupied)):
            return math.inf
        if self._seen_at < (calm_at := self._calm_at()):  # it would slow the rules down
            return min(calm_at, max(self._seen_at, self._moved_at) + self._rules_patience)
        is_awaited = chores.thin_out is not None or any(each.is_leaving for each in self.judge.known.values())
        return self._seen_at + (timers.CENSUS_PERIOD if is_awaited else timers.IDLE_CENSUS_PERIOD)

    def _unwanted(self) -> dict[Lane, str]:
        """The lanes of the gateways on which we would rather have no stream."""
        known = self.judge.known
        return {
            lane: key
            for lane, key in zip(Lane, self._holders, strict=True)
            if key and key in known and (key != self._in_use or known[key].is_leaving)
        }

    def _calm_at(self) -> float:
        """When all that was opening on the lane that we have left has opened."""
        if self._ruled.lane != self._lane:
            return math.inf
        return max(self._moved_at, self._closed_at) + timers.CHECK_PERIOD + 4 * self.judge.longest_round_trip


def first_choice(own_key: str, known: Sequence[GatewayPeer]) -> Choice:
    """What a new replica begins with, before any check."""
    steering = Steering(own_key, Choice(), kubelets.Kubelets())
    steering.follow(known, 0)
    steering.rules_written(steering.choice(), 0, 0, has_doubts=False)
    steering.steer(0)
    return steering.choice()
