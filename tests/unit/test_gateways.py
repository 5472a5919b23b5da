"""What the plan makes of gateways and their lanes, and what a Lease can ask for."""

from dataclasses import replace
from ipaddress import ip_address, ip_network

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs

from chains.addresses import parse_destination
from chains.ruleset import Exemption
from kubeletdnat.cluster.member import Gateway, Member, Report, decode_member
from kubeletdnat.cluster.node import Announcement, Node, NodeAddress
from kubeletdnat.config import Config
from kubeletdnat.config.remote import remote_network
from kubeletdnat.config.role import GATEWAY, NODE
from kubeletdnat.errors import InputError
from kubeletdnat.plan.calls import calls_to
from kubeletdnat.plan.gateways import LANE_1_IS_OPEN, MOST_GATEWAYS, Choice, Health, Lane, found
from kubeletdnat.plan.network import LocalNetwork
from kubeletdnat.plan.observations import Observations
from kubeletdnat.plan.planner import Planner
from kubeletdnat.plan.topology import MOST_BALANCERS, NOWHERE
from kubeletdnat.plan.unreached import Cause
from kubeletdnat.wireguard.steering import first_choice
from tests.lab.mesh import made_up_key
from tests.unit.test_mapping import configure

ACCESS, MEMBERS = ip_network("10.254.0.0/16"), ip_network("198.19.0.0/16")
CARRIED = {ACCESS, ip_network("250.96.0.0/12")}
REPLICA = Config(access_networks=(ACCESS,), wireguard=True, remote_networks=(remote_network("10.96.0.0/12"),))
TWINS = {ip_network("244.254.0.0/16"), ip_network("245.96.0.0/12")}
US, A, B, C = map(made_up_key, ("us", 1, 2, 3))
SHARED = "192.0.2.1:443"


def gateway(number, leaving=False):
    addresses = (str(MEMBERS[number]),)
    return Gateway(
        f"g{number}",
        f"{number:04}",
        Announcement(made_up_key(number)),
        addresses,
        report=Report(leaving),
        has_lane_1=True,
    )


def replica(number, endpoint=SHARED, key=None, **report):
    announcement = Announcement(key or made_up_key(f"r{number}"), endpoint)
    return Member(
        f"r{number}", f"{number:04}", announcement, (f"198.19.9.{number}",), report=Report(**report)
    )


def tell(planner, *news, gone=()):
    observations = Observations()
    for each in news:
        observations.set(each) if isinstance(each, tuple) else observations.add(type(each), {each.name: each})
    for each in gone:
        observations.add(type(each), {each.name: None})
    return planner.update(observations)


def using(key, answering=(A, B), silent=(), has_answered=True):
    """As its machine would tell the plan."""
    health = Health(frozenset(answering), frozenset(silent))
    return Choice(key, Lane.ZERO, (key, None, key), health=health, has_answered=has_answered)


ON_LANE_1 = using(A)._replace(in_use=B, lane=Lane.ONE, holders=(A, B, B))


@pytest.fixture
def planner():
    """Gateway 1 is in use, and 2 stands by."""
    planner = Planner(REPLICA, US)
    tell(planner, using(A), replica(1, key=US), gateway(1), gateway(2))
    return planner


def test_a_change_of_lane_moves_the_rules_and_no_allowed_ip_but_an_agent_keeps_its_address(planner):
    agent = structs.replace(bare_nodes(2)[1], announcement=Announcement(C))
    before = tell(planner, using(A)._replace(holders=(A, B, A)), bare_nodes(1)[0], agent)
    after = tell(planner, ON_LANE_1)
    assert sorted(map(str, before.translations.values())) == ["10.254.1.1", "10.254.1.2"]
    assert sorted(map(str, after.translations.values())) == ["10.254.1.2", "244.254.1.1"]
    assert [str(each.to) for each in before.frame.remapped + after.frame.remapped] == [
        "250.96.0.0/12",
        "245.96.0.0/12",
    ]
    assert after.peers[A] == before.peers[A]
    assert after.peers[B].allowed - before.peers[B].allowed == {LANE_1_IS_OPEN}
    assert found(REPLICA, {key: peer.allowed for key, peer in after.peers.items()})[:2] == (B, Lane.ONE)
    assert str(tell(planner, bare_nodes(2)[1]).nodes["n2"].translations.popitem()[1]) == "244.254.1.2"


def test_a_gateway_maps_both_lanes():
    desired = tell(Planner(replace(REPLICA, role=GATEWAY), A), *bare_nodes(1))
    assert {str(key): str(to) for key, to in desired.translations.items()} == dict.fromkeys(
        ("10.254.1.1", "244.254.1.1"), "10.1.1.1"
    )
    assert {each.network for each in desired.frame.remapped} | {*desired.frame.guarded} == CARRIED | TWINS


@pytest.mark.parametrize(
    ("flags", "twins"),
    [
        ("", "244.254.0.0/16"),
        ("--remote-network private", "244.254.0.0/16 245.0.0.0/8 246.16.0.0/12 247.168.0.0/16 248.64.0.0/10"),
        ("--remote-network 1.2.0.0/16=100.100.0.0/16", "244.254.0.0/16 249.100.0.0/16"),
        (
            "--node-access-network fd00:254::/64 --remote-network fd00:96::/108,2001:db8::/64=fd77::/64",
            "244.254.0.0/16 fa00:254::/64 fb00:96::/108 f977::/64",
        ),
        ("--remote-network 1.2.0.0/16=100.100.0.0/16,1.3.0.0/16=101.100.0.0/16", ""),
        ("--remote-network 2.0.0.0/7=4.0.0.0/7", ""),
        ("--route 244.0.0.0/8", ""),
        ("--no-routes", ""),
    ],
)
def test_the_twins_are_a_format(flags, twins):
    assert " ".join(map(str, configure(f"--wireguard {flags}").twin_networks)) == twins


def test_the_last_gateway_takes_its_route_with_it(planner):
    assert MEMBERS in {route.network for route in tell(planner, LocalNetwork()).routing.routes}
    desired = tell(planner, Choice(), gone=[gateway(1), gateway(2)])
    assert not desired.peers
    assert MEMBERS not in {route.network for route in desired.routing.routes}


def bare_nodes(count):
    return [
        Node(f"n{n}", "1", True, (NodeAddress("InternalIP", f"10.1.1.{n}"),)) for n in range(1, count + 1)
    ]


@pytest.mark.parametrize("config", [REPLICA, replace(REPLICA, remote_networks=())])
def test_missing_gateways_are_one_fault_and_none_while_there_is_no_node(config):
    planner = Planner(config, US)
    assert tell(planner, replica(1, key=US)).why_unreached is None
    desired = tell(planner, *bare_nodes(3))
    assert (desired.why_unreached.cause, desired.problems) == (Cause.NO_GATEWAY, {})


def test_the_first_agent_shows_that_the_others_are_missing_and_its_flapping_disturbs_no_other():
    planner = Planner(replace(REPLICA, remote_networks=()), US)
    first, *others = bare_nodes(3)
    agent = msgspec.structs.replace(first, announcement=Announcement(C))
    desired = tell(planner, agent, *others)
    assert (desired.why_unreached, desired.first_problems["no-key"]) == (None, 2)
    for node in (first, agent):
        assert list(tell(planner, node).delta.problems) == [first.name]


def test_replicas_spread_over_the_gateways():
    known = tell(Planner(REPLICA, US), gateway(1), gateway(2)).gateways.known
    assert {first_choice(made_up_key(-n), known).in_use for n in range(20)} == {A, B}


@pytest.mark.parametrize(
    ("news", "cause"),
    [
        (replica(1, "", key=US), Cause.NO_ENDPOINT),
        (replica(2, gateway=A), Cause.PASSED_OVER),
        (replica(2), Cause.NO_UDP),
    ],
)
def test_a_replica_that_no_gateway_has_found_names_the_likely_cause(news, cause):
    planner = Planner(REPLICA, US)
    tell(planner, using(A, (), has_answered=False))
    tell(planner, replica(1, key=US), gateway(1), gateway(2), *bare_nodes(1))
    assert not tell(planner, news).why_unreached
    assert tell(planner, using(A, (), (A, B), has_answered=False)).why_unreached.cause == cause


def test_a_replica_that_was_found_does_not_blame_the_balancer(planner):
    desired = tell(planner, replica(2, gateway=A), using(A, (), (A, B)), *bare_nodes(1))
    assert desired.why_unreached.cause == Cause.NO_UDP


def test_a_node_needs_no_agent_beside_a_gateway_and_keeps_a_prefix_that_is_all_the_pods():
    pods = ip_network("10.244.0.0/16")
    planner = Planner(replace(REPLICA, remote_networks=(), cluster_cidrs=(pods,)), US)
    node = Node("n", "1", True, (NodeAddress("InternalIP", "10.1.1.1"),), pod_cidrs=(str(pods),))
    assert tell(planner, node).first_problems["no-key"] == 1
    desired = tell(planner, gateway(1), using(A))
    assert (desired.problems, pods in desired.peers[A].allowed) == ({}, True)
    peers = tell(planner, msgspec.structs.replace(node, announcement=Announcement(C))).peers
    assert (pods in peers[A].allowed, pods in peers[C].allowed) == (False, True)
    assert pods in tell(planner, gone=[node]).peers[A].allowed


@pytest.mark.parametrize("pods", [(), (ip_network("10.244.0.0/16"),)])
def test_an_agent_that_carries_no_pods_does_not_miss_the_agents_that_a_gateway_stands_in_for(pods):
    config = replace(REPLICA, role=NODE, node_name="us", remote_networks=(), cluster_cidrs=pods)
    agent = Planner(config, C)
    bare = Node("n", "1", True, (NodeAddress("InternalIP", "10.1.1.1"),))
    assert "n" in tell(agent, bare, replica(1)).problems
    desired = tell(agent, replica(1, gateway=A))
    assert ("n" in desired.problems) == bool(calls_to(desired.nodes["n"], config)) == bool(pods)


def test_a_gateway_gives_each_replica_a_flow_and_a_node_only_where_an_endpoint_is_shared():
    node = Node("n", "1", True, (NodeAddress("InternalIP", "10.1.1.1"),), announcement=Announcement(C))
    desired = tell(Planner(replace(REPLICA, role=GATEWAY), A), replica(1), gateway(1), gateway(2), node)
    assert [(peer.name, peer.endpoint, *map(str, peer.balancers)) for peer in desired.peers.values()] == [
        ("lease/r1", None, SHARED)
    ]
    agent = Planner(replace(REPLICA, role=NODE, node_name="n", remote_networks=()), C)
    assert not tell(agent, node, replica(1)).frame.balancers
    assert len(tell(agent, replica(2), replica(3, "192.0.2.2:443")).balanced) == 2
    assert [each.endpoint for each in tell(agent, gone=[replica(1)]).frame.balancers] == [
        parse_destination(SHARED)
    ]


def test_a_flood_of_leases_has_a_bounded_cost_and_displaces_nobody(planner):
    assert len(tell(planner, *map(gateway, range(3, 200))).gateways.known) == MOST_GATEWAYS
    assert A in {each.key for each in tell(planner).gateways.known}
    flood = [replica(n, f"192.0.2.{n}:443") for n in range(1, 200)]
    balancers = tell(Planner(replace(REPLICA, role=GATEWAY), A), *flood).frame.balancers
    assert [str(each.endpoint) for each in balancers] == [
        f"192.0.2.{n + 1}:443" for n in range(MOST_BALANCERS)
    ]


ADDRESSES = st.sampled_from(
    ["198.19.0.1", "198.19.0.2", "198.19.9.1", "10.96.0.10", "0.0.0.0/0", "::1", "a\n"]
)
LEASES = st.builds(
    lambda kind, name, *fields: kind(name, *fields, has_lane_1=name < "c"),
    st.sampled_from([Gateway, Member]),
    st.sampled_from("abcd"),
    st.sampled_from("012"),
    st.builds(Announcement, st.sampled_from([US, A, B, C, "x"]), st.sampled_from(["", "10.96.0.10:2379"])),
    st.lists(ADDRESSES, max_size=3).map(tuple),
)


@given(st.lists(st.tuples(LEASES, st.booleans()), max_size=12))
def test_no_lease_changes_a_replicas_rules_or_gives_it_anything_outside_the_member_network(steps):
    planner, choice = Planner(REPLICA, US), using(A)._replace(holders=(A, B, A))
    frame, written, present = tell(planner, LocalNetwork(), choice).frame, {}, {}
    for lease, is_deleted in steps:
        desired = tell(planner, gone=[lease]) if is_deleted else tell(planner, lease)
        present[type(lease), lease.name] = None if is_deleted else lease
        assert desired.frame == frame
        assert all(address in MEMBERS for address in desired.link.addresses)
        assert {route.network for route in desired.routing.routes} <= CARRIED | TWINS | {MEMBERS}
        for peer in desired.peers.values():
            own = peer.allowed - {A: CARRIED, B: TWINS}.get(peer.key, set())
            assert peer.endpoint == NOWHERE
            assert all(each.prefixlen == 32 and each.subnet_of(MEMBERS) for each in own)
            assert (peer.allowed >= CARRIED) == (peer.key == A and bool(own))
        # The deltas tell the whole story, and the order of events leaves no trace.
        written = {**written, **{key: desired.peers.get(key) for key in desired.delta.peers}}
        assert {key: peer for key, peer in written.items() if peer} == desired.peers
        assert tell(Planner(REPLICA, US), choice, *filter(None, present.values())).peers == desired.peers


@given(st.dictionaries(st.sampled_from(list(Report().annotations())), st.text() | st.from_regex(r"\d+")))
def test_any_report_decodes_and_survives_a_round_trip(notes):
    def decoded(annotations):
        return decode_member(msgspec.json.encode({"metadata": {"name": "x", "annotations": annotations}}))[
            1
        ].report

    assert decoded((report := decoded(notes)).annotations()) == report


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"role": GATEWAY, "endpoint": "auto"}, "takes no --endpoint"),
        (
            {"cluster_cidrs": (ip_network("10.96.0.0/16"),)},
            "--cluster-cidr 10.96.0.0/16 overlaps --remote-network",
        ),
        ({"member_networks": (ip_network("250.96.0.0/24"),)}, "overlaps --remote-network"),
        ({"keep_local": (Exemption(ip_network("198.19.0.7"), 5432),)}, "overlaps --member-network"),
    ],
)
def test_flags_that_do_not_fit_are_refused(fields, complaint):
    with pytest.raises(InputError, match=complaint):
        replace(REPLICA, **fields).check()


def test_each_address_of_an_endpoint_is_a_balancer_unless_it_is_unusable():
    others = "192.0.2.7:443,[2001:db8::1]:443,10.254.0.9:443,127.0.0.1:443,junk,192.0.2.7:443,192.0.2.8"
    lease = replica(1)
    lease = structs.replace(lease, announcement=structs.replace(lease.announcement, other_endpoints=others))
    for config in (
        replace(REPLICA, role=GATEWAY),
        replace(REPLICA, role=NODE, node_name="n", remote_networks=()),
    ):
        desired = tell(Planner(config, A), lease)
        (peer,) = desired.balanced
        assert list(map(str, peer.balancers)) == [SHARED, "192.0.2.7:443", "192.0.2.8:7838"]
        assert {each.endpoint for each in desired.frame.balancers} == {*peer.balancers}


def test_balancers_at_one_address_never_share_a_port():
    flood = [replica(n, f"192.0.2.{n % 3 + 1}:{n}") for n in range(1, 40)]
    balancers = tell(Planner(replace(REPLICA, role=GATEWAY), A), *flood).frame.balancers
    assert len({(each.endpoint.address, each.ports) for each in balancers}) == len(balancers) == 12


def test_our_own_address_is_that_of_the_oldest_lease_with_our_key(planner):
    forged = Member("a", "9999", Announcement(US), ("198.19.7.7",))
    assert tell(planner, forged).link.addresses == (ip_address("198.19.9.1"),)
