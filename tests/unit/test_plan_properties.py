"""The incremental planner against a plain recomputation, in a world small enough to be all conflicts."""

import dataclasses
import random
from ipaddress import ip_address, ip_network

import pytest
from msgspec.structs import replace

from chains.addresses import Destination
from chains.ruleset import is_refusal, merge
from kubeletdnat.cluster.node import Node, NodeAddress
from kubeletdnat.config import Config
from kubeletdnat.config.remote import remote_network
from kubeletdnat.config.role import CONTROL_PLANE, GATEWAY
from kubeletdnat.plan.planner import Planner
from kubeletdnat.plan.pool import sequence
from kubeletdnat.plan.translations import TranslationTable
from tests.unit.observing import observed
from tests.unit.reference import recompute

CONFLICTS = {"clash", "network-full", "address-taken", "protected"}
ADDRESSES = [
    *(f"10.{a}.0.{b}" for a in (1, 2, 3) for b in range(5)),
    *(f"2001:db8:{a}::{b}" for a in (1, 2) for b in range(4)),
    *("127.0.0.1", "169.254.0.1", "fe80::1", "", "nonsense"),
]
NAMES = [f"n{number}" for number in range(14)]
SEEDS = range(60)


def any_config(rng, **fixed):
    networks = rng.choice([["10.254.0.0/29"], ["10.254.0.0/16"], ["10.254.0.0/30", "fd00::/126"]])
    config = Config(
        access_networks=tuple(map(ip_network, networks)),
        role=rng.choice([CONTROL_PLANE, GATEWAY]),
        on_clash=rng.choice(["report", "reassign"]),
        host_bits=rng.choice([None, None, 1]),
        target_types=rng.choice([("InternalIP",), ("InternalIP", "ExternalIP"), ("ExternalIP",)]),
        extra_ports=rng.choice([(), (), (9100,), (10250,)]),
        allowed_ports=rng.choice([(), (), (10250,), (0,)]),
        exclude_cidrs=rng.choice([(), (), (ip_network("10.3.0.0/30"),)]),
        remote_networks=tuple(map(remote_network, rng.choice([(), (), ("10.1.0.0/16",), ("10.0.0.0/8",)]))),
        is_kubermatic=rng.random() < 0.1,
    )
    return dataclasses.replace(config, **fixed)


def any_node(rng, name):
    return Node(
        name,
        created=f"2026-01-0{rng.randint(1, 4)}T00:00:00Z",
        ready=rng.random() < 0.7,
        addresses=tuple(
            NodeAddress(rng.choice(["InternalIP", "InternalIP", "ExternalIP"]), rng.choice(ADDRESSES))
            for _ in range(rng.randint(0, 4))
        ),
        port=rng.choice([0, 10250, 10250, 10351, 443, 70000]),
    )


def any_events(rng, count=80):
    for _ in range(count):
        names = rng.sample(NAMES, rng.choice([1, 1, 1, 2, 6]))
        yield {name: any_node(rng, name) if rng.random() < 0.75 else None for name in names}


def access_of(plan):
    return {name: {a.version: a for a in planned.access} for name, planned in plan.nodes.items()}


@pytest.mark.parametrize("seed", SEEDS)
def test_after_every_event_the_plan_is_what_a_recomputation_gives(seed):
    rng = random.Random(seed)
    config = any_config(rng)
    planner, nodes, protected, folded = Planner(config), {}, frozenset(), {}
    for event in any_events(rng):
        if rng.random() < 0.1:
            protected = frozenset([Destination(ip_address(rng.choice(ADDRESSES[:15])), 10250)])
            merge(folded, planner.update(observed(api=protected)).delta.translations)
        plan = planner.update(observed(event))
        merge(folded, plan.delta.translations)
        nodes = {name: node for name, node in (nodes | event).items() if node}

        translations, access, conflicts = recompute(nodes.values(), config, protected)
        assert plan.translations == translations
        assert folded == {key: (None, to) for key, to in translations.items()}
        assert plan.refused == {key for key, to in translations.items() if is_refusal(to)}
        assert access_of(plan) == access
        assert {
            name: {p.reason for p in plan.nodes[name].problems} & CONFLICTS for name in nodes
        } == conflicts

        # The details name a holder, and must not go stale when it changes.
        fresh = Planner(config).update(observed(nodes, api=protected))
        assert (plan.nodes, plan.holders, plan.problems) == (fresh.nodes, fresh.holders, fresh.problems)
        assert +plan.first_problems == +fresh.first_problems


@pytest.mark.parametrize("seed", SEEDS)
def test_the_two_ends_agree_whatever_order_they_hear_in(seed):
    rng = random.Random(seed)
    config = any_config(rng, role=CONTROL_PLANE)
    near_end, far_end = Planner(config), Planner(dataclasses.replace(config, role=GATEWAY))
    history = [item for event in any_events(rng, 30) for item in event.items()]
    for name, node in history:
        near = near_end.update(observed({name: node}))
    # Any interleaving that keeps each node's own events in order.
    queues = {name: [node for other, node in history if other == name] for name in NAMES}
    for name, _ in rng.sample(history, len(history)):
        far = far_end.update(observed({name: queues[name].pop(0)}))

    assert access_of(near) == access_of(far)
    assert astray(near, far) == []


def arrival(to, far):
    return far.translations.get(Destination(to)) or far.frame.remap(Destination(to))


def astray(near, far):
    """The translations that do not lead to a target of their node."""
    return [
        key
        for key in near.translations.keys() - near.refused
        if arrival(near.translations[key], far) not in near.nodes[near.holders.get(key)].addressing.targets
    ]


@pytest.mark.parametrize("seed", SEEDS)
def test_whatever_each_end_believes_of_readiness_a_call_reaches_the_right_node_or_none(seed):
    rng = random.Random(seed)
    config = any_config(rng, role=CONTROL_PLANE)
    nodes = [any_node(rng, name) for name in NAMES]
    for _ in range(10):
        near, far = (
            Planner(dataclasses.replace(config, role=role)).update(
                observed([replace(node, ready=rng.random() < 0.5) for node in nodes])
            )
            for role in (CONTROL_PLANE, GATEWAY)
        )
        assert [key for key in astray(near, far) if arrival(near.translations[key], far)] == []


@pytest.mark.parametrize("seed", SEEDS)
def test_with_reassign_neither_a_newer_node_nor_readiness_moves_an_address(seed):
    rng = random.Random(seed)
    planner = Planner(any_config(rng, on_clash="reassign"))
    plan = planner.update(observed())
    for number in range(20):
        before = access_of(plan)
        newcomer = any_node(rng, f"n{99 - number}")
        plan = planner.update(observed([replace(newcomer, created=f"2026-02-01T00:00:{number:02}Z")]))
        flapping = plan.nodes[rng.choice(list(plan.nodes))].node
        plan = planner.update(observed([replace(flapping, ready=not flapping.ready)]))
        assert before.items() <= access_of(plan).items()


def test_a_change_revisits_only_the_nodes_that_it_concerns():
    rng = random.Random(0)
    table = TranslationTable(Config(access_networks=(ip_network("10.254.0.0/16"),), on_clash="reassign"))

    def scattered(name):
        address = str(ip_address("10.0.0.0") + rng.getrandbits(24))
        return Node(name, "2026-01-01T00:00:00Z", True, (NodeAddress("InternalIP", address),))

    def affected_by(*names):
        return table.apply({name: scattered(name) for name in names}, frozenset())[1]

    affected_by(*(f"n{number}" for number in range(3000)))
    assert len(set(table.translations.values())) == 3000
    assert max(len(affected_by(f"n{number}")) for number in range(300)) <= 6


def clashing(number, created="2026-01-01T00:00:00Z"):
    address = str(ip_address("10.0.0.1") + 2**16 * (number % 200) + number // 200)
    return Node(f"n{number:04}", created, True, (NodeAddress("InternalIP", address),))


def test_a_new_address_of_the_api_server_revisits_only_the_nodes_that_list_the_old_or_the_new():
    table = TranslationTable(Config(access_networks=(ip_network("10.254.0.0/16"),), on_clash="reassign"))
    table.apply({node.name: node for node in map(clashing, range(50))}, frozenset())

    def move_to(address):
        return table.apply({}, frozenset([Destination(ip_address(address), 10250)]))[1]

    assert move_to("192.0.2.1") == set()
    assert move_to("10.7.0.1") == {"n0007"}
    assert move_to("10.9.0.1") == {"n0007", "n0009"}
    assert move_to("192.0.2.1") == {"n0009"}
    assert len(table.translations) == 50


def test_a_full_network_is_known_without_probing(monkeypatch):
    tried = []
    monkeypatch.setattr(
        "kubeletdnat.plan.pool.sequence", lambda *args: tried.append(args[0]) or sequence(*args)
    )
    planner = Planner(Config(access_networks=(ip_network("10.254.0.0/26"),), on_clash="reassign"))
    plan = planner.update(observed(map(clashing, range(1000))))
    assert (len(tried), plan.first_problems["network-full"]) == (64, 936)

    plan = planner.update(observed({"n0063": None}))
    assert (len(tried), plan.delta.problems) == (65, {"n0064": ()})


@pytest.mark.parametrize("seed", range(20))
def test_a_network_that_fills_and_empties_is_handed_out_as_a_recomputation_gives(seed):
    rng = random.Random(seed)
    config = Config(access_networks=(ip_network("10.254.0.0/29"),), on_clash="reassign")
    planner, nodes = Planner(config), {}
    for _ in range(100):
        event = {
            name: replace(clashing(rng.randrange(16), f"2026-01-0{rng.randint(1, 9)}"), name=name)
            if rng.random() < 0.7
            else None
            for name in rng.sample([f"n{number}" for number in range(20)], rng.choice([1, 1, 3, 9]))
        }
        plan = planner.update(observed(event))
        nodes = {name: node for name, node in (nodes | event).items() if node}
        assert access_of(plan) == recompute(nodes.values(), config)[1]


@pytest.mark.parametrize("seed", range(8))
def test_many_extra_ports_are_cut_as_a_recomputation_gives(seed):
    rng = random.Random(seed)
    config = any_config(
        rng, role=CONTROL_PLANE, extra_ports=tuple(range(10_200, 10_200 + rng.randint(250, 500)))
    )
    node = any_node(rng, "n")
    listed = (
        NodeAddress(rng.choice(["InternalIP", "ExternalIP"]), each) for each in rng.sample(ADDRESSES, 28)
    )
    node = replace(node, addresses=(*listed, NodeAddress(config.target_types[0], "10.4.0.1")))
    plan = Planner(config).update(observed([node]))
    assert plan.translations == recompute([node], config)[0]
    assert 2048 < plan.rules <= 4096
