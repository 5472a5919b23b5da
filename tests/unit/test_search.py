"""A gateway's search for its replicas."""

import itertools
from random import Random

import pytest

from kubeletdnat.wireguard.search import GATEWAY_PACE, NODE_PACE, Search
from kubeletdnat.wireguard.timers import HOPEFUL


def unanswered(search, seconds, received, now=0.0):
    """The orders of each step, by its time."""
    steps, end = {}, now + seconds
    while now < end:
        steps[now] = search.step(received, now)
        now = steps[now].look_at
    return steps


@pytest.mark.parametrize("pace", [GATEWAY_PACE, NODE_PACE])
def test_the_missing_share_each_flow_and_flows_slow_to_one_in_five_to_ten_seconds(pace):
    search = Search(pace, Random(1))
    steps = unanswered(search, 600, {"a": 0, "b": 0})
    tries = {now: orders.on_fresh_flow for now, orders in steps.items() if orders.on_fresh_flow}
    assert all(keys == ["a", "b"] for keys in tries.values())
    assert list(tries)[10] < 1.7
    assert all(
        5.5 < later - earlier < 10 for earlier, later in itertools.pairwise(t for t in tries if t > 100)
    )
    ((said_at, overdue),) = ((now, orders.overdue) for now, orders in steps.items() if orders.overdue)
    assert (overdue, search.is_hopeful) == (["a", "b"], False)
    assert said_at == pytest.approx(HOPEFUL, abs=pace.look_period)

    assert search.step({"a": 0, "b": 0, "new": 0}, 601).on_fresh_flow == ["a", "b", "new"]


def test_a_replica_that_goes_quiet_is_first_tried_on_its_own_flow_and_then_given_more_time():
    search = Search(GATEWAY_PACE, Random(1))
    search.step({"a": 100}, 0)
    assert search.step({"a": 100}, 2)[:2] == ([], ["a"])
    assert search.step({"a": 92}, 2.1).found == {"a": 1}
    assert not any(any(orders[:2]) for orders in unanswered(search, 3, {"a": 92}, 2.2).values())
    assert search.step({"a": 92}, 6)[:2] == ([], ["a"])
    search.step({"a": 92}, 6.1)
    assert not any(any(orders[:2]) for orders in unanswered(search, 9, {"a": 92}, 6.2).values())
    for look in range(1, 5):
        search.step({"a": 92 + look}, 15 + look * 0.4)
    assert [search.step({"a": count}, now)[:2] for count, now in ((96, 18), (0, 19))] == [
        ([], ["a"]),
        (["a"], []),
    ]
