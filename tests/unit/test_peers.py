import random
from ipaddress import ip_network

import pytest

from kubeletdnat.cluster.member import Member, decode_member
from kubeletdnat.cluster.node import Announcement, Node, NodeAddress
from kubeletdnat.config import Config
from kubeletdnat.config.role import ROLES
from kubeletdnat.plan.planner import Planner
from kubeletdnat.plan.topology import is_key
from tests.lab.mesh import made_up_key
from tests.unit import reference
from tests.unit.observing import observed

PODS, ACCESS, MEMBERS = map(ip_network, ("10.244.0.0/16", "10.254.0.0/16", "198.19.0.0/16"))


def new_planner(role="control-plane", own_key=None, **flags):
    own_name = "n0" if role == "node" else None
    config = Config(
        role=ROLES[role],
        wireguard=True,
        access_networks=(ACCESS,),
        cluster_cidrs=(PODS,),
        node_name=own_name,
        **flags,
    )
    return Planner(config, own_key)


def a_node(name, internal, *cidrs, key=None, external=None, endpoint="", port="", created="1", ready=True):
    listed = [
        NodeAddress("InternalIP", internal),
        *([NodeAddress("ExternalIP", external)] if external else []),
    ]
    said = Announcement(made_up_key(name) if key is None else key, endpoint, port)
    return Node(name, created, ready, tuple(listed), 0, cidrs, said)


def planned(*nodes, members=(), **options):
    return new_planner(**options).update(observed(nodes, members))


def view(peers):
    return {
        key: (peer.name, set(map(str, peer.allowed)), endpoint and str(endpoint))
        for key, peer in peers.items()
        for endpoint in peer.balancers[:1] or [peer.endpoint]
    }


def reasons(plan, name):
    return [str(problem.reason) for problem in plan.problems.get(name, ())]


@pytest.mark.parametrize(
    ("said", "endpoint", "problems"),
    [
        ({}, "10.1.1.1:7838", []),
        ({"external": "192.0.2.1"}, "192.0.2.1:7838", []),
        ({"external": "192.0.2.1", "port": "51820"}, "192.0.2.1:51820", []),
        ({"external": "192.0.2.1", "endpoint": "[2001:db8::1]:9"}, "[2001:db8::1]:9", []),
        ({"endpoint": "203.0.113.1", "port": "9"}, "203.0.113.1:9", []),
        ({"port": "65536"}, "10.1.1.1:7838", ["bad-endpoint"]),
        *(
            ({"endpoint": text}, "10.1.1.1:7838", ["bad-endpoint"])
            for text in ("vpn.example:1", "127.0.0.1:1", "10.244.0.1:1", "198.19.0.1", "1.1.1.1:1\n[Peer]")
        ),
    ],
)
def test_the_endpoint_is_the_announced_one_else_external_else_internal(said, endpoint, problems):
    plan = planned(a_node("a", "10.1.1.1", "10.244.1.0/24", **said))
    assert view(plan.peers) == {made_up_key("a"): ("a", {"10.244.1.0/24", "10.254.1.1/32"}, endpoint)}
    assert reasons(plan, "a") == problems


@pytest.mark.parametrize(
    ("guard", "endpoint", "problems"),
    [
        ({}, "10.96.3.3:7838", []),
        ({"node_cidrs": (ip_network("10.1.0.0/16"),)}, "10.1.1.1:7838", ["bad-endpoint"]),
        ({"exclude_cidrs": (ip_network("10.96.0.0/12"),)}, "10.1.1.1:7838", ["bad-endpoint"]),
    ],
)
def test_an_endpoint_that_the_flags_rule_out_cannot_displace_a_route(guard, endpoint, problems):
    nodes = a_node("a", "10.1.1.1", external="10.96.3.3"), a_node("b", "10.1.1.2", endpoint="203.0.113.1")
    plan = planned(*nodes, routes=(ip_network("10.96.0.0/16"),), **guard)
    assert (str(plan.peers[made_up_key("a")].endpoint), reasons(plan, "a")) == (endpoint, problems)
    assert (str(plan.peers[made_up_key("b")].endpoint), reasons(plan, "b")) == ("203.0.113.1:7838", [])


@pytest.mark.parametrize(
    "cidr", ["10.0.0.0/8", "0.0.0.0/0", "10.254.1.2/32", "198.19.0.0/24", "10.244.1.0", "x"]
)
def test_a_prefix_outside_the_cluster_is_refused(cidr):
    plan = planned(a_node("a", "10.1.1.1", cidr))
    assert view(plan.peers)[made_up_key("a")][1] == {"10.254.1.1/32"}
    assert reasons(plan, "a") == ["bad-prefix"]


def test_a_key_has_one_spelling():
    key = "hSDwCYkwp1R0i33ctD73Wg2/Og0mOBr066SpjqqbTmo="
    assert is_key(key)
    others = [
        "",
        key[:-1],
        key + "\n",
        key[:-2] + "p=",
        key.replace("/", "_"),
        "A" * 43 + "=",
        "é" * 44,
        "AAAB",
    ]
    assert not any(map(is_key, others))


def test_a_node_that_has_not_joined_yet_keeps_its_prefix_and_its_access_address():
    plan = planned(a_node("a", "10.1.1.1", "10.244.1.0/24", key=""), a_node("b", "10.1.1.1", "10.244.1.0/24"))
    assert view(plan.peers)[made_up_key("b")][1] == set()


def test_a_ready_replacement_takes_over_from_a_dead_node():
    dead = a_node("dead", "10.1.1.1", "10.244.1.0/24", ready=False)
    plan = planned(dead, a_node("new", "10.1.1.1", "10.244.1.0/24", created="2"))
    assert view(plan.peers)[made_up_key("new")][1] == {"10.244.1.0/24", "10.254.1.1/32"}


def test_no_node_is_old_enough_to_take_a_members_key():
    member = Member("m", "9", Announcement(made_up_key("m")), ("198.19.0.1",))
    plan = planned(a_node("a", "10.1.1.1", key=made_up_key("m")), members=[member], role="node")
    assert view(plan.peers) == {made_up_key("m"): ("lease/m", {"198.19.0.1/32"}, None)}
    assert reasons(plan, "a") == ["key-taken"]


def test_a_lease_of_the_first_release_can_be_read():
    lease = b"""{
        "metadata": {
            "name": "kubeletdnat-198-19-0-7", "resourceVersion": "5",
            "creationTimestamp": "2025-01-01T00:00:00Z",
            "annotations": {
                "kubeletdnat.io/public-key": "k", "kubeletdnat.io/endpoint": "192.0.2.1:1",
                "kubeletdnat.io/listen-port": "7838",
                "kubeletdnat.io/addresses": "198.19.0.7,fd6b:646e:6174::7"
            }
        },
        "spec": {"leaseDurationSeconds": 300}
    }"""
    said, addresses = Announcement("k", "192.0.2.1:1", "7838"), ("198.19.0.7", "fd6b:646e:6174::7")
    member = Member("kubeletdnat-198-19-0-7", "2025-01-01T00:00:00Z", said, addresses, 300, "5")
    assert decode_member(lease) == ("5", member)
    assert decode_member(b'{"metadata": {"name": "bare"}, "spec": null}') == ("", Member("bare"))


# The property: few keys, prefixes and addresses, so that most states hold conflicts.

KEYS = [made_up_key(number) for number in range(7)]
CIDRS = ["10.244.0.0/16", "10.244.0.0/23", "10.244.0.128/25", "10.245.0.0/24"]
CIDRS += [f"10.244.{number}.0/24" for number in range(5)]


def random_node(rng, name):
    return a_node(
        name,
        f"10.{rng.randint(1, 2)}.0.{rng.randint(1, 5)}",
        *rng.sample(CIDRS, rng.randint(0, 1)),
        key=rng.choice([*KEYS, "", "nonsense"]),
        endpoint=rng.choice(["", "", "192.0.2.1:1", "192.0.2.2:2"]),
        created=rng.choice("123"),
        ready=rng.random() < 0.7,
    )


def random_member(rng, name):
    address = rng.choice(["198.19.0.1", "198.19.0.2", "10.244.0.1"])
    said = Announcement(rng.choice(KEYS), rng.choice(["", "192.0.2.3:3"]))
    return Member(name, rng.choice("123"), said, (address,))


def lost_access(plan, name):
    return any(problem.detail.startswith("10.254.") for problem in plan.problems.get(name, ()))


def recompute(nodes, members, role, own_key):
    """Go through everybody once, best first. Gives the peers, and who lost a key or a prefix."""
    candidates = []
    for member in sorted(members.values(), key=lambda member: (member.created, member.name)):
        wanted = [net for net in map(ip_network, member.addresses) if net.subnet_of(MEMBERS)]
        candidates.append((f"lease/{member.name}", member.announcement, wanted, None))
    _, access, _ = reference.recompute(nodes.values(), Config(access_networks=(ACCESS,)))
    for node in sorted(nodes.values(), key=lambda node: (not node.ready, node.created, node.name)):
        target = node.addresses[0].address
        wanted = [net for net in map(ip_network, node.pod_cidrs) if net.subnet_of(PODS)]
        wanted += map(ip_network, access[node.name].values())
        candidates.append((node.name, node.announcement, wanted, f"{target}:7838"))

    peers, losses, keys, granted = {}, set(), set(), []
    for name, said, wanted, listed in candidates:
        allowed = [net for net in wanted if not any(map(net.overlaps, granted))]
        granted += allowed
        if allowed != wanted:
            losses.add((name, "prefix-taken"))
        if said.key in keys:
            losses.add((name, "key-taken"))
        elif said.key in KEYS:
            keys.add(said.key)
            is_like_us = name == "n0" if role == "node" else name.startswith("lease/")
            if said.key != own_key and not is_like_us:
                peers[said.key] = name, set(map(str, allowed)), said.endpoint or listed
    return peers, losses


@pytest.mark.parametrize("role", ["node", "control-plane"])
@pytest.mark.parametrize("seed", range(15))
def test_the_plan_agrees_with_a_plain_recomputation(role, seed):
    rng, planner = random.Random(seed), new_planner(role, KEYS[0])
    plan = planner.update(observed())
    nodes, members, conflicts = {}, {}, set()
    translations, node_addresses = {}, set()  # as a backend would hold them

    def some_changes(known, prefix, count, most, make):
        names = (f"{prefix}{number}" for number in rng.sample(range(count), rng.randint(0, most)))
        changes = {name: make(rng, name) if rng.random() < 0.75 else None for name in names}
        for name, value in changes.items():
            known.pop(name, None)
            known.update({name: value} if value else {})
        return changes

    for _ in range(150):
        before = dict(plan.peers)
        changed_nodes = some_changes(nodes, "n", 8, 3, random_node)
        plan = planner.update(observed(changed_nodes, some_changes(members, "m", 3, 1, random_member)))
        peers, losses = recompute(nodes, members, role, KEYS[0])

        assert view(plan.peers) == peers
        said = {(name, reason) for name in plan.problems for reason in reasons(plan, name)}
        assert {loss for loss in said if loss[1] in ("key-taken", "prefix-taken")} == losses
        assert plan.delta.peers == {key for key in KEYS if before.get(key) != plan.peers.get(key)}
        for dialled, (old, new) in plan.delta.translations.items():
            assert translations.pop(dialled, None) == old
            translations.update({dialled: new} if new else {})
        assert translations == plan.translations
        for address, came in plan.delta.node_addresses.items():
            assert (str(address) in node_addresses) != came
            node_addresses ^= {str(address)}
        if role == "node":
            assert node_addresses == {node.addresses[0].address for node in nodes.values()}
        else:
            assert not any(plan.nodes[name].translations for name in nodes if lost_access(plan, name))
        conflicts.update(reason for _, reason in losses)
    assert conflicts == {"key-taken", "prefix-taken"}
