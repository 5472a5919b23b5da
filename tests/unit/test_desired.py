"""The steps trust the deltas, so those must add up to the state that a fresh planner gives."""

import random
from collections.abc import Mapping, Set
from ipaddress import ip_address, ip_network

import pytest

from chains.addresses import Destination
from kubeletdnat.config import Config
from kubeletdnat.config.role import CONTROL_PLANE, GATEWAY, NODE
from kubeletdnat.plan.network import Link, LocalNetwork, Route
from kubeletdnat.plan.planner import Planner
from tests.unit.observing import observed
from tests.unit.test_peers import ACCESS, KEYS, PODS, random_member, random_node, view

MESH = {"wireguard": True, "cluster_cidrs": (PODS,)}
SETUPS = {
    "control plane": {"role": CONTROL_PLANE},
    "gateway": {"role": GATEWAY},
    "mesh control plane": {"role": CONTROL_PLANE, **MESH},
    "WireGuard gateway": {"role": GATEWAY, **MESH},
    "mesh node": {"role": NODE, "node_name": "n0", **MESH},
}
TUNNEL = Link(7, "tun0", True, True, 1420, "tun", "")
NETWORKS = [
    LocalNetwork(TUNNEL),
    LocalNetwork(TUNNEL, prefixes={(4, 16): {int(ip_address("10.1.0.0"))}}),
    LocalNetwork(None, (Route(ip_network("0.0.0.0/0"), 2, 0, 3),), underlay_mtu=1400),
]
API_SERVERS = [[Destination(ip_address(text), 10250)] for text in ("10.1.0.1", "10.254.0.1", "203.0.113.1")]


class Follower:
    """Learns of the large parts from the deltas alone, as the steps do."""

    def __init__(self):
        self.translations, self.peers, self.problems = {}, {}, {}
        self.node_addresses, self.node_routes = set(), set()

    def follow(self, desired):
        delta = desired.delta
        for key, (before, after) in delta.translations.items():
            assert self.translations.pop(key, None) == before != after
            self.translations |= {key: after} if after else {}
        for key in delta.peers:
            assert self.peers.pop(key, None) != desired.peers.get(key)
            self.peers |= {key: desired.peers[key]} if key in desired.peers else {}
        for address, has_come in delta.node_addresses.items():
            assert (address in self.node_addresses) != has_come
            self.node_addresses ^= {address}
        for name, problems in delta.problems.items():
            assert self.problems.pop(name, ()) != problems
            self.problems |= {name: problems} if problems else {}
        if delta.node_routes:
            self.node_routes = set(desired.node_routes)


def any_changes(rng, prefix, count, most, make):
    names = [f"{prefix}{number}" for number in rng.sample(range(count), rng.randint(0, most))]
    return {name: make(rng, name) if rng.random() < 0.75 else None for name in names}


def any_config(setup, seed):
    return Config(
        access_networks=(ACCESS,),
        on_clash=["report", "reassign"][seed % 2],
        routes=(ip_network("192.0.2.0/30"),) if seed % 3 else (),
        **SETUPS[setup],
    )


def contents(value):
    """A copy that shares no container with the value."""
    if isinstance(value, Mapping):
        return {key: contents(each) for key, each in value.items()}
    if isinstance(value, Set):
        return set(value)
    if isinstance(value, tuple | list):
        return [contents(each) for each in value]
    assert not callable(value)
    assert not isinstance(value, Config)
    return value


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("seed", range(4))
def test_an_old_desired_state_never_changes(setup, seed):
    rng = random.Random(seed)
    planner, history = Planner(any_config(setup, seed), KEYS[0]), []
    for number in range(40):
        changes = any_changes(rng, "n", 8, 3, random_node), any_changes(rng, "m", 3, 1, random_member)
        observations = observed(*changes)
        if not number or rng.random() < 0.15:
            observations = observed(*changes, rng.choice(API_SERVERS)).set(rng.choice(NETWORKS))
        desired = planner.update(observations)
        history.append((desired, contents(desired)))
    for desired, as_it_was in history:
        assert contents(desired) == as_it_was


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("seed", range(6))
def test_the_deltas_add_up_to_what_a_fresh_planner_gives(setup, seed):
    rng, config = random.Random(seed), any_config(setup, seed)
    planner, follower, nodes, members = Planner(config, KEYS[0]), Follower(), {}, {}
    for number in range(60):
        changes = any_changes(rng, "n", 8, 3, random_node), any_changes(rng, "m", 3, 1, random_member)
        observations = observed(*changes)
        if not number or rng.random() < 0.15:
            api, network = rng.choice(API_SERVERS), rng.choice(NETWORKS)
            observations = observed(*changes, api).set(network)
        follower.follow(desired := planner.update(observations))
        nodes, members = nodes | changes[0], members | changes[1]

        fresh = Planner(config, KEYS[0]).update(observed(nodes, members, api).set(network))
        assert follower.translations == fresh.translations
        # An endpoint that two replicas have shared stays a balancer, which a fresh planner cannot know.
        assert view(follower.peers) == view(fresh.peers)
        assert follower.problems == fresh.problems
        assert (desired.holders, desired.refused) == (fresh.holders, fresh.refused)
        assert follower.node_addresses == set(fresh.node_addresses)
        assert follower.node_routes == set(fresh.node_routes)
        assert (desired.routing.routes, desired.nodes) == (fresh.routing.routes, fresh.nodes)
        # Where a route would capture several peers, the refusal may name any of them.
        assert desired.routing.conflicts.keys() == fresh.routing.conflicts.keys()
        assert (desired.has_joined, +desired.first_problems) == (fresh.has_joined, +fresh.first_problems)
        # While the cluster has forgotten us, the interface keeps its addresses.
        assert desired.link == fresh.link or not fresh.has_joined
