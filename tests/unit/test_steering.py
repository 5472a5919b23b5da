"""A replica's machine, with gateways that answer as each test says."""

from ipaddress import ip_network
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kubeletdnat.plan.gateways import Choice, GatewayPeer, Lane
from kubeletdnat.wireguard.steering import Census, Steering
from tests.simulation.network import Alarm, Clock
from tests.simulation.replica import Kubelets

SOME = frozenset([ip_network("192.0.2.0/24")])
RELEASED = {"lanes": (SOME, frozenset(), SOME)}


class Bench:
    """Gateway `a` is in use, and `b` stands by."""

    def __init__(self, round_trip=0.001, **fields):
        self.clock, self.round_trip, self.known = Clock(), round_trip, {}
        self.answers, self.writes_rules, self.occupied = lambda key: True, True, set()
        self.steering = Steering("us", Choice("a", holders=("a", None, "a"), has_answered=True), Kubelets())
        self.history, self._alarm = [], Alarm(self.clock, self._turn)
        for key in "ab":
            self.announce(key, **fields)
        self.run(5)

    def announce(self, key, **fields):
        self.known[key] = self.known.get(key, GatewayPeer(key, "", key, key, (), (SOME,) * 3))._replace(
            **fields
        )
        self.steering.follow(list(self.known.values()), self.clock.now)
        self._alarm.set(0)

    def silence(self, keys):
        self.answers = lambda key: key not in keys

    def run(self, seconds):
        self.clock.run(seconds)
        return self.steering.choice()

    def _turn(self):
        steering, now = self.steering, self.clock.now
        for check in steering.checks(now):
            if self.answers(check.key):
                self.clock.after(self.round_trip, self._hear, check)
        steering.judge.count({}, now)
        if steering.census_at <= now:
            self.occupied.discard(steering.chores(now).reset)
            steering.see(Census({*self.occupied}, {*self.occupied}), now)
        steering.steer(now)
        if not self.history or self.history[-1][1] != steering.choice():
            self.history.append((now, steering.choice()))
        if self.writes_rules:
            steering.rules_written(steering.choice(), 0, now, has_doubts=False)
        self._alarm.set(steering.due)

    def _hear(self, check):
        self.steering.judge.hear(check, self.clock.now, is_refused=not check.target)
        self._alarm.set(0)


@pytest.mark.parametrize(("round_trip", "limit"), [(0.001, 0.5), (0.15, 1.0)])
def test_a_silent_gateway_is_soon_left_and_keeps_its_lane_and_nobody_moves_back(round_trip, limit):
    bench = Bench(round_trip)
    bench.silence("a")
    assert bench.run(0.15).in_use == "a"
    assert bench.run(limit - 0.15)[:2] == ("b", Lane.ONE)
    choice = bench.run(2)
    assert (choice.holders, choice.health.silent, choice.failovers) == (("a", "b", "b"), {"a"}, 1)
    bench.silence("")
    assert (bench.run(20).in_use, bench.run(0).failovers) == ("b", 1)


def test_streams_wait_nine_seconds_for_a_silent_gateway_and_for_ever_if_all_are_silent():
    bench = Bench()
    bench.occupied.add(Lane.ZERO)
    bench.silence("ab")
    assert (bench.run(60).in_use, bench.occupied) == ("a", {Lane.ZERO})
    bench.silence("a")
    assert (bench.run(8.5).draining, bench.occupied) == ({"a"}, {Lane.ZERO})
    assert (bench.run(1.4).draining, bench.occupied) == (set(), set())


@pytest.mark.parametrize("round_trip", [0.001, 0.15])
def test_twenty_minutes_with_a_tenth_of_the_checks_lost_silence_nobody_and_move_nothing(round_trip):
    bench, dice = Bench(round_trip), Random(1)
    bench.answers = lambda key: dice.random() > 0.1
    bench.run(1200)
    assert {(each.in_use, each.health.silent) for _, each in bench.history} == {("a", frozenset())}


@given(st.floats(0, 0.1), st.floats(0, 0.1))
def test_an_outage_of_all_that_begins_and_ends_unevenly_is_no_reason_to_move(earlier, later):
    bench = Bench()
    for keys, seconds in (("a", earlier), ("ab", 3), ("a", later), ("", 2)):
        bench.silence(keys)
        bench.run(seconds)
    assert {"a", "b"} in [each.health.silent for _, each in bench.history]
    assert {each.in_use for _, each in bench.history} == {"a"}


@pytest.mark.parametrize("fields", [{}, RELEASED], ids=["with lanes", "released"])
@pytest.mark.parametrize(
    ("leaving", "silent", "in_use", "failovers"),
    [
        ("", "b", "a", 0),
        ("", "a", "b", 1),
        ("a", "", "b", 0),
        ("a", "b", "a", 0),
        ("ab", "", "a", 0),
        ("b", "a", "b", 1),
    ],
)
def test_a_replica_moves_only_to_a_better_gateway(fields, leaving, silent, in_use, failovers):
    bench = Bench(**fields)
    bench.silence(silent)
    bench.run(1)
    for key in leaving:
        bench.announce(key, is_leaving=True)
    choice = bench.run(3)
    assert (choice.in_use, choice.holders[choice.lane], choice.holders[2]) == (in_use,) * 3
    assert (choice.failovers, choice.lane) == (failovers, in_use == "b" and not fields)


def test_a_second_rollout_waits_for_the_first_ones_lane_but_a_failover_does_not():
    bench = Bench()
    bench.occupied = {Lane.ZERO, Lane.ONE}
    bench.announce("a", is_leaving=True)
    assert bench.run(2)[:2] == ("b", Lane.ONE)
    bench.announce("c")
    bench.announce("b", is_leaving=True)
    choice = bench.run(5)
    assert (choice.in_use, choice.holders[:2], choice.draining) == ("b", ("a", "b"), {"a", "b"})
    bench.occupied.discard(Lane.ZERO)
    assert bench.run(3)[:2] == ("c", Lane.ZERO)

    bench.announce("d")
    bench.run(1)
    bench.silence("bc")
    bench.known.pop("a")
    bench.announce("d")
    assert bench.run(3)[:2] == ("d", Lane.ZERO)


def test_a_lane_whose_gateway_has_vanished_does_not_wait_for_the_rules():
    bench = Bench()
    bench.writes_rules = False
    del bench.known["a"]
    bench.announce("b")
    assert bench.run(0.01).holders == ("b", "b", "b")


def test_what_has_no_twin_stays_through_a_short_blink_and_through_a_silence_of_all():
    bench = Bench()
    for keys, seconds in (("a", 0.3), ("", 2), ("ab", 5)):
        bench.silence(keys)
        bench.run(seconds)
    assert bench.run(0)[:3] == ("b", Lane.ONE, ("a", "b", "a"))


def test_a_gateway_with_other_flags_gets_no_lane_before_the_rules_that_hold_nodes_back():
    bench = Bench(**RELEASED)
    bench.announce("b", disagreement=True)
    bench.writes_rules = False
    bench.silence("a")
    assert bench.run(5)[:3] == ("b", Lane.ZERO, ("a", None, "a"))
    bench.writes_rules = True
    assert bench.run(1).holders == ("b", None, "b")
