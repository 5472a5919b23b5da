"""The inbox, on a clock of the test's own."""

import math
import os
import select
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from kubeletdnat.cluster.member import Member
from kubeletdnat.cluster.node import Node
from kubeletdnat.controller.inbox import Inbox

A, B = Node("a"), Node("b")


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = SimpleNamespace(now=100.0, monotonic=lambda: clock.now)
    monkeypatch.setattr("kubeletdnat.controller.inbox.time", clock)
    return clock


@pytest.fixture
def unlisted():
    inbox = Inbox(awaited=(Node, Member))
    yield inbox
    os.close(inbox.descriptor)


@pytest.fixture
def inbox(unlisted):
    unlisted.put(Node, {})
    unlisted.put(Member, {})
    unlisted.take()
    unlisted.acknowledge()
    return unlisted


def woke(inbox):
    if is_readable := bool(select.select([inbox.descriptor], [], [], 0)[0]):
        inbox.acknowledge()
    return is_readable


def test_nothing_is_due_until_each_awaited_kind_is_listed(unlisted):
    unlisted.put(Node, {"a": A})
    unlisted.put(Node, {"b": B})
    assert unlisted.due() == math.inf
    unlisted.put(Member, {"m": Member("m")})
    assert unlisted.due() == 100


def test_an_empty_list_is_a_list_and_the_last_one_wakes_the_loop(unlisted):
    unlisted.put(Node, {})
    woke(unlisted)
    unlisted.put(Member, {})
    assert (woke(unlisted), unlisted.due()) == (True, 100)


def test_later_an_empty_change_is_nothing(inbox):
    inbox.put(Node, {})
    assert (woke(inbox), inbox.due()) == (False, math.inf)


def test_a_single_change_is_due_at_once(inbox, clock):
    clock.now = 200
    inbox.put(Node, {"a": A})
    assert (woke(inbox), inbox.due()) == (True, 200)


def test_the_later_word_on_a_name_stands_and_kinds_stay_apart(inbox):
    inbox.put(Node, {"a": A, "b": None})
    inbox.put(Member, {"a": Member("a")})
    inbox.put(Node, {"a": None, "b": B})
    taken, _ = inbox.take()
    assert (taken.of(Node), taken.of(Member)) == ({"a": None, "b": B}, {"a": Member("a")})


def test_a_kind_that_it_has_never_heard_of_passes_through(inbox):
    inbox.put(int, {"answer": 42})
    assert (inbox.due(), inbox.take()[0].of(int)) == (100, {"answer": 42})


def test_what_is_taken_has_the_time_of_the_oldest_change(inbox, clock):
    for clock.now in (200, 201):
        inbox.put(Node, {"a": A})
    assert inbox.take()[1] == 200
    assert inbox.due() == math.inf


def test_what_arrives_during_a_write_goes_into_the_next(inbox):
    inbox.put(Node, {"a": A})
    woke(inbox)
    first, _ = inbox.take()
    inbox.put(Node, {"b": B})
    assert woke(inbox)
    assert (first.of(Node), inbox.take()[0].of(Node)) == ({"a": A}, {"b": B})


def test_a_burst_is_held_back_and_wakes_the_loop_once(inbox, clock):
    wakings = 0
    for number in range(50):
        clock.now += 0.001
        inbox.put(Node, {f"n{number}": A})
        wakings += woke(inbox)
    assert wakings == 1
    assert clock.now < inbox.due() <= clock.now + 0.02


def test_waking_makes_nothing_due(inbox):
    inbox.wake()
    inbox.wake()
    assert (woke(inbox), woke(inbox), inbox.due()) == (True, False, math.inf)


def test_no_change_is_lost_or_repeated_between_threads(inbox):
    def put_many(source):
        for number in range(2000):
            inbox.put(Node, {f"{source}{number}": A})

    names = []
    with ThreadPoolExecutor() as pool:
        sources = [pool.submit(put_many, source) for source in "abc"]
        while not all(source.done() for source in sources):
            names += inbox.take()[0].of(Node)
    names += inbox.take()[0].of(Node)
    assert len(names) == len(set(names)) == 6000
