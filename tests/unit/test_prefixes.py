import random
from ipaddress import ip_network

import pytest

from kubeletdnat.plan.claims import Rank
from kubeletdnat.plan.prefixes import PrefixClaims


def settled(**claims):
    """The earlier argument has the better rank."""
    index = PrefixClaims()
    for age, (name, prefix) in enumerate(claims.items()):
        index.claim(name, Rank(0, False, str(age), name), [ip_network(prefix)])
    index.settle()
    return {name: index.blocker(name, ip_network(prefix)) for name, prefix in claims.items()}


@pytest.mark.parametrize(
    "later", ["10.0.1.0/24", "10.0.1.128/25", "10.0.1.255/32", "10.0.0.0/16", "0.0.0.0/0"]
)
def test_an_equal_a_narrower_and_a_wider_prefix_are_all_refused(later):
    assert settled(first="10.0.1.0/24", later=later) == {"first": None, "later": "first"}


def test_a_refused_claim_blocks_nobody():
    assert settled(a="10.0.1.0/24", wide="10.0.0.0/16", b="10.0.2.0/24") == {
        "a": None,
        "wide": "a",
        "b": None,
    }


def test_neighbours_and_the_other_family_do_not_overlap():
    assert not any(settled(a="0.0.1.0/24", b="0.0.2.0/24", c="::100/120", d="0.0.0.255/32").values())


def random_prefix(rng):
    base, bits = rng.choice([("0.0.0.0", 32), ("255.255.255.192", 32), ("::", 128)])
    first = ip_network(base).network_address + rng.randrange(64)
    return ip_network((first, bits - rng.choice([0, 1, 2, 3, 4, 6, bits])), strict=False)


def refused(claims):
    granted, losers = [], set()
    for rank, prefixes in sorted(claims.values(), key=lambda claim: claim[0]):
        for prefix in sorted(prefixes, key=lambda net: (net.version, net)):
            if any(prefix.overlaps(other) for other in granted):
                losers.add((rank.name, prefix))
            else:
                granted.append(prefix)
    return losers


@pytest.mark.parametrize("seed", range(20))
def test_the_index_agrees_with_judging_every_claim_afresh(seed):
    rng, index, claims, before = random.Random(seed), PrefixClaims(), {}, set()
    for _ in range(100):
        names = rng.sample("abcdefgh", rng.randint(1, 3))
        for name in names:
            claims.pop(name, None)
            if rng.random() < 0.8:
                rank = Rank(0, rng.random() < 0.3, rng.choice("123"), name)
                claims[name] = rank, {random_prefix(rng) for _ in range(rng.randint(0, 3))}
            index.claim(name, *claims.get(name, (None,)))
        told, now = index.settle(), refused(claims)

        assert now == {(name, net) for name in claims for net in claims[name][1] if index.blocker(name, net)}
        assert {name for name, _ in before ^ now} <= {*told, *names}
        for name, prefix in now:
            holder = index.blocker(name, prefix)
            assert any(prefix.overlaps(net) and (holder, net) not in now for net in claims[holder][1])
        before = now
