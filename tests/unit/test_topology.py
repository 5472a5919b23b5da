"""Who peers with whom, and which addresses a node's pods dial outside the mesh."""

from ipaddress import ip_address, ip_network

import pytest

from chains.addresses import parse_destination
from kubeletdnat.config import Config
from kubeletdnat.config.role import CONTROL_PLANE, NODE
from kubeletdnat.plan.claims import Rank
from kubeletdnat.plan.topology import Candidate, Peer, PeerKind, peer
from tests.unit.observing import observed
from tests.unit.test_peers import a_node, new_planner

WANTED = ip_network("10.244.1.0/24"), ip_network("10.254.1.1/32")
ENDPOINT = parse_destination("192.0.2.1:7838")
FIRST, SECOND = ip_address("10.1.1.1"), ip_address("10.1.1.2")


def peer_of(role, name, key="theirs", granted=WANTED, kind=PeerKind.NODE):
    config = Config(role=role, wireguard=True, node_name="us")
    return peer(
        config, "ours", Candidate(Rank(0, False, "1", name), key, WANTED, ENDPOINT, (), kind), granted
    )


@pytest.mark.parametrize(
    ("role", "kind"), [(CONTROL_PLANE, PeerKind.NODE), (NODE, PeerKind.NODE), (NODE, PeerKind.REPLICA)]
)
def test_nodes_peer_with_everybody(role, kind):
    assert peer_of(role, "a", kind=kind) == Peer("a", "theirs", frozenset(WANTED), ENDPOINT, (), kind)


def test_control_planes_do_not_peer_with_each_other():
    assert peer_of(CONTROL_PLANE, "a", kind=PeerKind.REPLICA) is None


@pytest.mark.parametrize("role", [CONTROL_PLANE, NODE])
@pytest.mark.parametrize("key", [None, "ours"])
def test_one_with_no_key_or_with_ours_is_no_peer(role, key):
    assert peer_of(role, "worker", key) is None


def test_our_own_node_is_no_peer_even_under_an_old_key():
    assert peer_of(NODE, "us") is None


def test_a_control_plane_peers_with_the_node_whose_name_it_was_given():
    assert peer_of(CONTROL_PLANE, "us")


@pytest.mark.parametrize("granted", [WANTED[:1], ()])
def test_a_peer_gets_what_was_granted_and_not_what_it_asked_for(granted):
    assert peer_of(NODE, "worker", granted=granted).allowed == set(granted)


def address_changes(*events, role="node"):
    planner = new_planner(role)
    return [planner.update(observed(event)).delta.node_addresses for event in events]


def test_a_node_address_comes_moves_and_goes():
    assert address_changes([a_node("a", "10.1.1.1")], [a_node("a", "10.1.1.2")], {"a": None}) == [
        {FIRST: True},
        {FIRST: False, SECOND: True},
        {SECOND: False},
    ]


def test_a_shared_address_comes_with_its_first_node_and_goes_with_its_last():
    events = [a_node("a", "10.1.1.1")], [a_node("b", "10.1.1.1")], {"a": None}, {"b": None}
    assert address_changes(*events) == [{FIRST: True}, {}, {}, {FIRST: False}]


def test_an_address_that_changes_hands_or_stays_is_no_change():
    handover = {"a": None, "b": a_node("b", "10.1.1.1")}
    events = [a_node("a", "10.1.1.1")], handover, [a_node("b", "10.1.1.1", ready=False)]
    assert address_changes(*events)[1:] == [{}, {}]


def test_an_address_among_the_pods_is_not_outside_the_mesh():
    assert address_changes([a_node("a", "10.1.1.1", external="10.244.0.9")]) == [{FIRST: True}]


def test_a_control_plane_has_no_pods_to_masquerade():
    assert address_changes([a_node("a", "10.1.1.1")], role="control-plane") == [{}]
