"""What a replica knows of its gateways' health, and which checks it needs next. No I/O."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kubeletdnat.plan.gateways import GatewayPeer, Health, Lane
from kubeletdnat.wireguard.trials import FULL_SIZE, Kubelets, Reach, Target, Trials
from kubeletdnat.wireguard.vitals import Remedy, State, Vitals

# Of the last 64 checks, a gateway is lossy that has lost so many, and three for each that another has.
_LEAST_LOSSES, _LOSSES_PER_LOSS = 16, 3

Holders = Sequence[str | None]  # by lane


class Check(NamedTuple):
    key: str
    sent_at: float
    serial: int = 0
    target: Target | None = None  # of a trial
    lane: Lane = Lane.ZERO


class Faults(NamedTuple):
    """The worst comes first, so the lesser of two is the better gateway."""

    is_unheard: bool = False
    is_isolated: bool = False
    is_leaving: bool = False
    disagrees: bool = False
    lacks: int = 0
    has_trouble: bool = False


class Judge:
    """Gateways go by their keys."""

    def __init__(self, own_key: str, kubelets: Kubelets, *, is_patient: bool) -> None:
        """With patience, a new gateway gets the time to find us."""
        self.known: dict[str, GatewayPeer] = {}
        self.count_at = math.inf
        self._own_key, self._is_patient = own_key, is_patient
        self._vitals: dict[str, Vitals] = {}
        self._trials = Trials(kubelets)

    @property
    def due(self) -> float:
        return min(self.count_at, self._trials.due, *(each.check_at for each in self._vitals.values()))

    def follow(self, known: Sequence[GatewayPeer], holders: Holders, now: float) -> None:
        self.known, vitals, reach = {each.key: each for each in known}, self._vitals, self._trials.reach
        self._vitals = {key: vitals.get(key) or Vitals(is_patient=self._is_patient) for key in self.known}
        self._trials.reach = {key: reach.get(key) or Reach() for key in self.known}
        self._trials.follow(self._rivals(holders), now)

    def lend(self, key: str, holders: Holders, now: float) -> None:
        """This gateway has a lane that it did not have."""
        self._trials.reach[key].is_tried = False
        self._trials.follow(self._rivals(holders), now)

    def checks(self, in_use: str | None, holders: Holders, now: float) -> list[Check]:
        """Those to send now."""
        vitals, current = self._vitals, self._vitals.get(in_use or "")
        for each in vitals.values() if current and current.is_in_doubt and current.check_at <= now else ():
            each.hurry(now)
        checks = [Check(key, now, each.check(now)) for key, each in vitals.items() if each.check_at <= now]
        self.count_at = min((each.count_at for each in vitals.values()), default=math.inf)
        self._trials.follow(self._rivals(holders), now)
        while self._trials.due <= now:
            attempts = self._trials.attempt(now, self.longest_round_trip)
            checks += [Check(key, now, 0, target, lane) for key, lane, target in attempts]
        return checks

    def hear(self, check: Check, now: float, *, is_refused: bool) -> bool:
        """A gateway's own kernel answers by refusing. Returns whether that may change a verdict."""
        if check.target:
            self._trials.hear(
                check.key, check.target, now, is_refused=is_refused and check.target != FULL_SIZE
            )
            return False
        if not (vitals := self._vitals.get(check.key)):
            return False
        is_news = vitals.state != State.ANSWERING
        if is_news and all(each.state >= State.LATE for each in self._vitals.values()):
            for each in self._vitals.values():
                each.reprieve(now)
        vitals.hear(check.serial, now - check.sent_at, now)
        return is_news

    def count(self, received: Mapping[str, int], now: float) -> dict[str, Remedy]:
        """At `count_at`, take in the bytes from each peer."""
        due = {key: each for key, each in self._vitals.items() if each.count_at <= now}
        remedies = {key: each.count(received.get(key), now) for key, each in due.items()}
        self.count_at = min((each.count_at for each in self._vitals.values()), default=math.inf)
        return {key: remedy for key, remedy in remedies.items() if remedy}

    # Verdicts

    def health(self, holders: Holders) -> Health:
        silent = frozenset(key for key, each in self._vitals.items() if each.is_silent)
        lacks = {key: reach.lacks for key, reach in self._trials.reach.items() if key in holders}
        failing = {key: min(map(str, each)) for key, each in lacks.items() if each}
        return Health(frozenset(self.round_trips()), silent, failing)

    def has_verdicts(self, holders: Holders) -> bool:
        is_heard = all(each.state == State.ANSWERING or each.is_silent for each in self._vitals.values())
        return is_heard and all(self._trials.reach[key].is_tried for key in self._rivals(holders))

    def round_trips(self) -> dict[str, float]:
        """Of those that answer."""
        vitals = self._vitals.items()
        return {key: each.round_trip for key, each in vitals if each.round_trip and not each.is_silent}

    def unheard_since(self, time: float) -> set[str]:
        return {key for key, each in self._vitals.items() if each.heard_at < time}

    @property
    def longest_round_trip(self) -> float:
        return max(self.round_trips().values(), default=0.0)

    def state(self, key: str) -> State:
        """None is worse than late while nobody answers, since the fault may then be ours."""
        state = self._vitals[key].state
        return State.LATE if state > State.LATE and not self.prompt() else state

    def prompt(self) -> list[str]:
        return [key for key, each in self._vitals.items() if each.is_prompt]

    def is_lost(self, key: str) -> bool:
        """Surely, and not just for the moment."""
        return self.state(key) >= State.SILENT or bool(self._trials.reach[key].lacks)

    def faults(self, key: str) -> Faults:
        gateway, reach, is_late = (
            self.known[key],
            self._trials.reach[key],
            self._vitals[key].state >= State.LATE,
        )
        disagrees = bool(gateway.disagreement)
        return Faults(
            is_late, reach.is_isolated, gateway.is_leaving, disagrees, len(reach.lacks), gateway.has_trouble
        )

    def merit(self, key: str) -> tuple[Faults, int, bytes]:
        """The least is the best: the newest of those that work, so that a rollout moves once."""
        vitals, created = self._vitals[key], self.known[key].created
        faults = self.faults(key)._replace(is_unheard=vitals.is_silent or vitals.round_trip is None)
        newer = sum(each.created > created for each in self.known.values())
        # The hash spreads replicas over the gateways.
        return faults, newer, hashlib.sha256(f"{self._own_key}{key}".encode()).digest()

    def is_proven_better(self, key: str, other: str) -> bool:
        reach = self._trials.reach[key]
        is_lossy = self._vitals[other].losses >= _LEAST_LOSSES + _LOSSES_PER_LOSS * self._vitals[key].losses
        return (
            reach.is_tried and not reach.losses and (self.faults(key), False) < (self.faults(other), is_lossy)
        )

    def _rivals(self, holders: Holders) -> dict[str, Lane]:
        rivals = {
            key: lane
            for lane in (Lane.ZERO, Lane.ONE)
            if (key := holders[lane]) and key in self._vitals and self._vitals[key].can_be_tried
        }
        return rivals if len(rivals) == 2 else {}
