import itertools
import random
from collections import Counter

import pytest

from kubeletdnat.cluster.member import Member, Report
from kubeletdnat.cluster.node import Announcement
from kubeletdnat.wireguard.liveness import Liveness

TTL = 40


class World:
    """A clock, an API server and a watch, around one liveness."""

    def __init__(self):
        self.now, self.is_api_up, self.is_watch_up = 0, True, True
        self.leases, self.alive, self.news, self.buried = {}, set(), [], []
        self.lists, self.excused, self.talking, self._bytes = 0, set(), set(), Counter()
        self._versions = itertools.count()
        self._unheard = {}
        self.liveness = Liveness(self._deliver, self, 300, "ours")

    def renew(self, name, ttl=TTL):
        if self.is_api_up:
            member = Member(name, announcement=Announcement(name), ttl=ttl, version=str(next(self._versions)))
            self.leases[name] = self._unheard[name] = member
            self._watch()

    def wait(self, seconds, *renewing):
        for _ in range(seconds):
            self.now += 1
            self._bytes.update(self.talking)
            for name in renewing if self.now % (TTL // 4) == 0 else ():
                self.renew(name)
            self._watch()
            self.buried += [member.name for member in self.liveness.expire(lambda: self.now)]

    def _watch(self):
        if self._unheard and self.is_api_up and self.is_watch_up:
            self.liveness.hear(self._unheard, self.now)
            self._unheard = {}

    def _deliver(self, changes):
        self.news += changes
        self.alive = {name for name in self.alive | changes.keys() if changes.get(name, True)}

    def list_afresh(self):
        self.lists += 1
        return self.leases if self.is_api_up else None

    def received(self):
        return self._bytes

    def excuses(self, member):
        return member.name in self.excused


@pytest.fixture
def world():
    world = World()
    world.renew("a")
    return world


def test_renewals_are_no_news_and_cost_no_list(world):
    world.wait(10 * TTL, "a")
    assert (world.news, world.lists) == (["a"], 0)


@pytest.mark.parametrize(("announced", "lasts"), [(TTL, TTL), (80, 80), (0, 302)])
def test_a_member_lives_as_long_as_its_lease_says(world, announced, lasts):
    world.renew("a", announced)
    world.wait(lasts - 3)
    assert world.alive == {"a"}
    world.wait(3)
    assert (world.alive, world.buried) == (set(), ["a"])

    world.renew("a")
    assert world.alive == {"a"}


def test_the_dead_are_named_until_their_lease_goes(world):
    world.wait(3 * TTL)
    assert 1 < len(world.buried) < 10
    assert world.news == ["a", "a"]

    world.liveness.hear({"a": None}, world.now)
    world.buried.clear()
    world.wait(3 * TTL)
    assert (world.buried, world.news) == ([], ["a", "a"])


def test_we_never_expire_ourselves(world):
    world.renew("ours")
    world.wait(10 * TTL)
    assert world.alive == {"ours"}


def test_after_an_outage_a_member_has_half_its_time_to_renew(world):
    world.wait(TTL - 1)
    world.is_api_up = False
    world.wait(100 * TTL)
    world.is_api_up = True
    world.wait(TTL // 2)
    assert world.alive == {"a"}
    world.wait(TTL // 4)
    assert world.alive == set()


def test_a_silent_watch_expires_nobody(world):
    world.is_watch_up = False
    world.wait(100 * TTL, "a")
    assert world.alive == {"a"}


@pytest.mark.parametrize("sign", ["talking", "excused"])
def test_a_member_that_does_not_renew_lives_while_there_is_a_sign_of_it(world, sign):
    getattr(world, sign).add("a")
    world.wait(10 * TTL)
    assert (world.news, world.buried) == (["a"], [])
    getattr(world, sign).clear()
    world.wait(TTL)
    assert world.alive == set()


def test_a_member_whose_lease_is_deleted_stays_while_it_is_heard(world):
    world.talking.add("a")
    world.wait(1)
    world.liveness.hear({"a": None}, world.now)
    world.wait(10 * TTL)
    assert world.news == ["a"]
    world.talking.clear()
    world.wait(TTL)
    assert (world.alive, world.buried) == (set(), [])


def test_a_deleted_member_goes_at_once_if_it_was_never_heard_has_left_or_has_another_name(world):
    world.talking.update("bc")
    leaving = Member("b", announcement=Announcement("b"), report=Report(is_leaving=True))
    world.liveness.hear({"b": leaving}, world.now)
    world.renew("c")
    world.liveness.hear(dict.fromkeys("abc"), world.now)
    world.wait(1)
    assert world.alive == {"c"}
    world.liveness.hear({"d": Member("d", announcement=Announcement("c"))}, world.now)
    assert world.alive == {"d"}


@pytest.mark.parametrize("seed", range(20))
def test_whatever_fails_the_living_stay_and_in_the_end_the_dead_go(seed):
    rng, world = random.Random(seed), World()
    living = ["a", "b", "c", "d"]
    world.wait(TTL, *living)
    for _ in range(60):
        world.is_api_up, world.is_watch_up = rng.random() < 0.6, rng.random() < 0.6
        if len(living) > 1 and rng.random() < 0.05:
            living.pop()
        # Whole periods of renewal: a member that the API server turns away tries again at once.
        world.wait(rng.choice([1, 2, 3, 10]) * TTL // 4, *living)
        assert world.alive >= set(living)
        assert not set(world.buried) & set(living)
    world.is_api_up = world.is_watch_up = True
    world.wait(2 * TTL, *living)
    assert world.alive == set(living)


@pytest.mark.parametrize("remnant", [{"version": "7"}, {"posted": "then"}])
def test_what_is_left_of_a_dead_member_does_not_bring_it_back(world, remnant):
    def announce(**signs):
        world.leases["b"] = Member("b", announcement=Announcement("b"), ttl=TTL, **signs)
        world.liveness.hear({"b": world.leases["b"]}, world.now)

    announce(version="7", posted="then")
    world.wait(2 * TTL, "a")
    announce(**remnant)
    assert world.alive == {"a"}
    announce(version="7", posted="now")
    assert world.alive == {"a", "b"}
