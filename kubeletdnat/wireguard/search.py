"""A gateway's machine: finding a UDP flow to each replica behind one balancer. No I/O.

The balancer picks a replica for each flow, and only that one answers its handshake. So we offer all that are
missing on one fresh flow, and whoever is behind it keeps it.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

from kubeletdnat.wireguard import timers

# We let a turn pass now and then. Two gateways that kept step would each be dealt the same replica for ever
# by a round-robin balancer.
_TURNS = (1, 1, 2)
# Each pause is a share of the search so far. More replicas take more tries, and so get a smaller share.
_LEAST_SHARES, _SHARES_PER_REPLICA = 12, 8
# While streams wait. A random balancer then leaves a replica unfound about once in a million searches.
_TRIES_PER_REPLICA = 25
_STREAK_OF_CHECKS, _MORE_PATIENCE = 2, 3


class Pace(NamedTuple):
    look_period: float
    expects_checks: bool


GATEWAY_PACE = Pace(timers.LOOK_PERIOD, expects_checks=True)
# There may be thousands of nodes, each with thousands of peers to read.
NODE_PACE = Pace(timers.NUDGE_PERIOD, expects_checks=False)


class Orders(NamedTuple):
    """All but the last name replicas by their keys."""

    on_fresh_flow: list[str]  # one flow for all
    on_own_flow: list[str]  # the one on which each was last heard
    nudge: list[str]
    found: dict[str, int]  # with the tries that it took
    overdue: list[str]  # said once of each
    look_at: float


@dataclass
class _Replica:
    received: int = 0
    heard_at: float = -math.inf
    streak: int = _STREAK_OF_CHECKS  # how often it was heard again soon, since its checks last stopped
    patience: float = timers.PATIENCE_WITH_CHECKS
    missing_at: float = -math.inf  # until then it is left on the flow that it has
    own_flow_at: float = math.inf  # when to try that next
    offered_at: float = math.inf  # a fresh flow, if that is what it has
    tries: int = 0  # since it was last heard
    overdue_at: float = math.inf

    def hear(self, now: float, pace: Pace) -> None:
        if self.tries == 1 and self.heard_at > -math.inf:
            # Either its checks have stopped, or a balancer forgot the flow and happened to pick it again.
            self.streak, self.patience = 0, min(_MORE_PATIENCE * self.patience, timers.PATIENCE)
        elif self.tries:
            self.streak = _STREAK_OF_CHECKS
        else:
            self.streak += now - self.heard_at < timers.PATIENCE_WITH_CHECKS
        if self.streak >= _STREAK_OF_CHECKS:
            self.patience = timers.PATIENCE_WITH_CHECKS
        self.missing_at = now + (self.patience if pace.expects_checks else timers.PATIENCE)
        self.heard_at, self.own_flow_at, self.tries, self.overdue_at = now, now, 0, math.inf


class Search:
    def __init__(self, pace: Pace, dice: Random) -> None:
        self._pace, self._dice = pace, dice
        self._replicas: dict[str, _Replica] = {}
        self._began = self._tried_at = self._next_try = self._next_nudge = -math.inf
        self._answer_time = timers.FIRST_PAUSE

    @property
    def found(self) -> set[str]:
        return {key for key, replica in self._replicas.items() if replica.received}

    @property
    def lost(self) -> set[str]:
        return {key for key, each in self._replicas.items() if each.tries and each.overdue_at == math.inf}

    @property
    def is_hopeful(self) -> bool:
        """Whether some replica has not been missing for long."""
        return any(replica.overdue_at < math.inf for replica in self._replicas.values())

    def step(self, received: Mapping[str, int], now: float) -> Orders:
        """`received` has every replica's key, and its bytes since it was last offered a flow."""
        self._replicas = {key: self._replicas.get(key) or _Replica() for key in received}
        found = self._listen(received, now)
        missing = {key: replica for key, replica in self._replicas.items() if replica.missing_at <= now}
        if any(not replica.tries for replica in missing.values()):
            self._begin(now)
        fresh, own = self._try(missing, now) if missing and self._next_try <= now else ([], [])
        overdue = [key for key, replica in self._replicas.items() if replica.overdue_at <= now]
        for key in overdue:
            self._replicas[key].overdue_at = math.inf
        return Orders(fresh, own, self._nudges(now), found, overdue, self._next_look(now))

    def _listen(self, received: Mapping[str, int], now: float) -> dict[str, int]:
        found = {}
        for key, replica in self._replicas.items():
            is_heard, replica.received = received[key] > replica.received, received[key]
            if not is_heard:
                continue
            if replica.tries:
                found[key] = replica.tries
                if replica.offered_at == self._tried_at:
                    self._answer_time = min(
                        max(timers.SHORTEST_PAUSE, now - self._tried_at), timers.LONGEST_FIRST_PAUSE
                    )
                self._begin(now)
            replica.hear(now, self._pace)
        return found

    def _begin(self, now: float) -> None:
        """News ends the backoff. The flow that is being tried keeps its time to answer."""
        self._began, self._next_try = now, min(self._next_try, self._tried_at + self._answer_time)

    def _try(self, missing: Mapping[str, _Replica], now: float) -> tuple[list[str], list[str]]:
        shares = max(_LEAST_SHARES, _SHARES_PER_REPLICA * len(self._replicas))
        pause = min((now - self._began) / shares, timers.SLOW_PAUSE)
        if any(now < each.heard_at + timers.GONE for each in missing.values()):
            pause = min(pause, timers.GONE / (_TRIES_PER_REPLICA * len(self._replicas)))
        pause = max(pause, self._answer_time)
        pause = min(pause * self._dice.choice(_TURNS), timers.LONGEST_PAUSE)
        fresh, own = [], []
        for key, replica in missing.items():
            if not replica.tries:
                replica.overdue_at = now + timers.HOPEFUL
            replica.tries, replica.received = replica.tries + 1, 0
            if replica.own_flow_at <= now:  # at first, since perhaps only its controller has stopped
                own.append(key)
                replica.offered_at, replica.own_flow_at = math.inf, now + timers.OWN_FLOW_PERIOD
                replica.missing_at = now + max(pause, GATEWAY_PACE.look_period)
            else:
                fresh.append(key)
                replica.offered_at = now
        if fresh:
            self._tried_at, self._next_try = now, now + pause
        return fresh, own

    def _nudges(self, now: float) -> list[str]:
        if now < self._next_nudge:
            return []
        self._next_nudge = now + timers.NUDGE_PERIOD
        lately = now - self._pace.look_period / 2
        return [key for key, each in self._replicas.items() if not each.tries and each.heard_at < lately]

    def _next_look(self, now: float) -> float:
        looks = [now + self._pace.look_period]
        for replica in self._replicas.values():
            looks.append(
                max(replica.missing_at, self._next_try if replica.tries else now + timers.FIRST_PAUSE)
            )
            if replica.missing_at <= now:
                # At twice the last wait, which tells how far away the replicas are.
                looks.append(now + max(timers.SHORTEST_PAUSE, now - self._tried_at))
        return min(looks)
