"""Health from end to end. No I/O.

A trial sends the same connect down both lanes. A gateway *lacks* a kubelet that answers only on the other
lane, so a dead node counts against nobody.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from kubeletdnat.plan.gateways import Lane
from kubeletdnat.plan.kubelets import Kubelet
from kubeletdnat.wireguard import timers

# In place of a kubelet: a full-size packet to the gateway itself.
FULL_SIZE = "a full-size packet"
Target = Kubelet | str

_FULL_SIZE_EVERY, _MOST_LACKED = 10, 8
# One bad node of two gives three in a row: it is tried as a suspect, in its turn, and as a suspect.
_LOSSES_OF_ISOLATION = 4


class Kubelets(Protocol):
    def next(self) -> Kubelet | None: ...

    def __contains__(self, kubelet: Kubelet) -> bool: ...


@dataclass
class Reach:
    """What trials have shown of one gateway."""

    lacks: dict[Target, None] = field(default_factory=dict)  # the one that was tried longest ago is first
    losses: int = 0  # trials of kubelets, in a row
    is_tried: bool = False  # on the lane that it has now

    @property
    def is_isolated(self) -> bool:
        return self.losses >= _LOSSES_OF_ISOLATION


@dataclass
class _Trial:
    target: Target
    attempts: int = 0
    answers: Counter[str] = field(default_factory=Counter)
    refusals: set[str] = field(default_factory=set)


class Trials:
    def __init__(self, kubelets: Kubelets) -> None:
        self.reach: dict[str, Reach] = {}
        self.due = math.inf
        self._kubelets, self._turns = kubelets, self._targets()
        self._rivals: Mapping[str, Lane] = {}
        self._trial: _Trial | None = None
        self._next_turn, self._compared_at = 0.0, math.inf

    def follow(self, rivals: Mapping[str, Lane], now: float) -> None:
        """The two gateways to compare, with their lanes, or none."""
        if rivals != self._rivals:
            self._rivals, self._trial, self._turns = rivals, None, self._targets()
            self.due = now if rivals else math.inf
        if rivals:
            self._compared_at = now
        elif now > self._compared_at + timers.GONE:  # nothing would ever clear its name
            self.reach, self._compared_at = {key: Reach() for key in self.reach}, math.inf

    def attempt(self, now: float, round_trip: float) -> list[tuple[str, Lane, Target]]:
        """The connects to make, when `due`."""
        if self._trial and self._trial.attempts == timers.ATTEMPTS:
            self._end(self._trial, now)
            return []
        if not self._trial and (target := next(self._turns)):
            self._trial = _Trial(target)
        if not (trial := self._trial):  # in step with the checks
            self.due = max(now, self._next_turn)
            self._next_turn = (self.due // timers.CHECK_PERIOD) * timers.CHECK_PERIOD + timers.TRIAL_PERIOD
            return []
        trial.attempts += 1
        self.due = now + timers.ATTEMPT_PERIOD + (round_trip if trial.attempts == timers.ATTEMPTS else 0)
        return [(key, lane, trial.target) for key, lane in self._rivals.items()]

    def hear(self, key: str, target: Target, now: float, *, is_refused: bool) -> None:
        if not (trial := self._trial) or target != trial.target or key not in self._rivals:
            return
        if is_refused:
            trial.refusals.add(key)
        else:
            trial.answers[key] += 1
        if len(self._rivals) in (len(trial.answers), len(trial.refusals)):
            self._end(trial, now)

    def _end(self, trial: _Trial, now: float) -> None:
        target, self._trial, self.due = trial.target, None, now
        # A node that came up or went down meanwhile has answered only some of the attempts.
        is_reached = self._is_current(target) and max(trial.answers.values(), default=0) > timers.ATTEMPTS / 2
        for key in self._rivals:
            reach, is_lost = self.reach[key], is_reached and not trial.answers[key]
            reach.lacks.pop(target, None)
            if is_lost and len(reach.lacks) < _MOST_LACKED:
                reach.lacks[target] = None
            if not reach.lacks or (trial.answers[key] and target != FULL_SIZE):
                reach.losses = 0
            elif is_lost and target != FULL_SIZE:
                reach.losses += 1

    def _targets(self) -> Iterator[Target | None]:
        """A None ends each turn."""
        for turn in itertools.count(1):
            if kubelet := self._kubelets.next():
                yield kubelet
            for reach in [self.reach[key] for key in self._rivals]:
                reach.is_tried = True  # or there is nothing to try
                reach.lacks = dict.fromkeys(filter(self._is_current, reach.lacks))
                reach.losses = reach.losses if reach.lacks else 0
                # For as long as they turn out well, so that a gateway that is mended is soon trusted.
                for suspect in list(reach.lacks):
                    yield suspect
                    if suspect in reach.lacks:
                        break
            if turn % _FULL_SIZE_EVERY == 0:
                yield FULL_SIZE
            yield None

    def _is_current(self, target: Target) -> bool:
        return isinstance(target, str) or target in self._kubelets
