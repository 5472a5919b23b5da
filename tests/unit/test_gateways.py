"""The choice of gateway, the verdicts of its checks, the search for a flow, and what a Lease can ask for."""

import random
from dataclasses import replace
from ipaddress import ip_address, ip_network

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chains.addresses import parse_destination
from chains.ruleset import Exemption
from kubeletdnat.cluster.member import Gateway, Member, Report, decode_member
from kubeletdnat.cluster.node import Announcement, Node, NodeAddress
from kubeletdnat.config import Config
from kubeletdnat.config.remote import remote_network
from kubeletdnat.config.role import GATEWAY, NODE
from kubeletdnat.errors import InputError
from kubeletdnat.plan.calls import calls_to
from kubeletdnat.plan.fixed import MOST_BALANCERS
from kubeletdnat.plan.gateways import MOST_GATEWAYS, Health, InUse
from kubeletdnat.plan.network import LocalNetwork
from kubeletdnat.plan.observations import Observations
from kubeletdnat.plan.planner import Planner
from kubeletdnat.plan.topology import NOWHERE
from kubeletdnat.plan.unreached import Cause
from kubeletdnat.wireguard import checks
from kubeletdnat.wireguard.flows import GATEWAY_PACE, NODE_PACE, Search
from tests.lab.mesh import made_up_key

ACCESS, MEMBERS = ip_network("10.254.0.0/16"), ip_network("198.19.0.0/16")
CARRIED = {ACCESS, ip_network("250.96.0.0/12")}
REPLICA = Config(access_networks=(ACCESS,), wireguard=True, remote_networks=(remote_network("10.96.0.0/12"),))
US, A, B, C = map(made_up_key, ("us", 1, 2, 3))
SHARED = "192.0.2.1:443"


def gateway(number, leaving=False):
    addresses = (str(MEMBERS[number]),)
    return Gateway(
        f"g{number}", f"{number:04}", Announcement(made_up_key(number)), addresses, report=Report(leaving)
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


def health(answering="", silent=""):
    return Health(*(frozenset(made_up_key(int(digit)) for digit in side) for side in (answering, silent)))


@pytest.fixture
def planner():
    """Gateway 1 is in use, and 2 stands by."""
    planner = Planner(REPLICA, US)
    tell(planner, InUse(A))
    tell(planner, replica(1, key=US), gateway(1), gateway(2), health("12"))
    return planner


@pytest.mark.parametrize(
    ("news", "in_use", "failovers"),
    [
        ([health("2", "1")], B, 1),
        ([health("2", "1"), health("12")], B, 1),
        ([health("", "12")], A, 0),
        ([health("1", "2")], A, 0),
        ([gateway(1, leaving=True)], B, 0),
        ([health("1", "2"), gateway(1, leaving=True)], A, 0),
        ([gateway(2, leaving=True), gateway(1, leaving=True)], A, 0),
        ([gateway(2, leaving=True), health("2", "1")], B, 1),
        ([gateway(3), health("123")], A, 0),
    ],
    ids=[
        "silent",
        "no move back",
        "all silent",
        "the standby is silent",
        "leaving",
        "leaving, with nowhere to go",
        "both leaving",
        "a leaving one beats a silent one",
        "a newcomer",
    ],
)
def test_a_replica_moves_only_to_a_gateway_that_is_plainly_better(planner, news, in_use, failovers):
    for each in news:
        desired = tell(planner, each)
    assert (desired.gateways.in_use, desired.gateways.failovers) == (in_use, failovers)
    assert [key for key, peer in desired.peers.items() if peer.allowed >= CARRIED] == [in_use]


def test_the_last_gateway_takes_its_route_with_it(planner):
    assert MEMBERS in {route.network for route in tell(planner, LocalNetwork()).routing.routes}
    assert tell(planner, gone=[gateway(1)]).gateways.in_use == B
    desired = tell(planner, gone=[gateway(2)])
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
    news = gateway(1), gateway(2), health("12")
    assert {tell(Planner(REPLICA, made_up_key(-n)), *news).gateways.in_use for n in range(20)} == {A, B}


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
    tell(planner, InUse(A, has_answered=False))
    tell(planner, replica(1, key=US), gateway(1), gateway(2), *bare_nodes(1))
    assert not tell(planner, news).why_unreached
    assert tell(planner, health("", "12")).why_unreached.cause == cause


def test_a_replica_that_was_found_does_not_blame_the_balancer(planner):
    desired = tell(planner, replica(2, gateway=A), health("", "12"), *bare_nodes(1))
    assert desired.why_unreached.cause == Cause.NO_UDP


def test_a_node_needs_no_agent_beside_a_gateway_and_keeps_a_prefix_that_is_all_the_pods():
    pods = ip_network("10.244.0.0/16")
    planner = Planner(replace(REPLICA, remote_networks=(), cluster_cidrs=(pods,)), US)
    node = Node("n", "1", True, (NodeAddress("InternalIP", "10.1.1.1"),), pod_cidrs=(str(pods),))
    assert tell(planner, node).first_problems["no-key"] == 1
    desired = tell(planner, gateway(1))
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
    assert [(peer.name, peer.endpoint, str(peer.balancer)) for peer in desired.peers.values()] == [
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
    assert tell(planner).gateways.in_use == A
    flood = [replica(n, f"192.0.2.{n}:443") for n in range(1, 200)]
    balancers = tell(Planner(replace(REPLICA, role=GATEWAY), A), *flood).frame.balancers
    assert [str(each.endpoint) for each in balancers] == [
        f"192.0.2.{n + 1}:443" for n in range(MOST_BALANCERS)
    ]


ADDRESSES = st.sampled_from(
    ["198.19.0.1", "198.19.0.2", "198.19.9.1", "10.96.0.10", "0.0.0.0/0", "::1", "a\n"]
)
LEASES = st.builds(
    lambda kind, name, *fields: kind(name, *fields),
    st.sampled_from([Gateway, Member]),
    st.sampled_from("abcd"),
    st.sampled_from("012"),
    st.builds(Announcement, st.sampled_from([US, A, B, C, "x"]), st.sampled_from(["", "10.96.0.10:2379"])),
    st.lists(ADDRESSES, max_size=3).map(tuple),
)


@given(st.lists(st.tuples(LEASES, st.booleans()), max_size=12))
def test_no_lease_changes_a_replicas_rules_or_gives_it_anything_outside_the_member_network(steps):
    planner = Planner(REPLICA, US)
    frame, written, present = tell(planner, LocalNetwork()).frame, {}, {}
    for lease, is_deleted in steps:
        desired = tell(planner, gone=[lease]) if is_deleted else tell(planner, lease)
        present[type(lease), lease.name] = None if is_deleted else lease
        assert desired.frame == frame
        assert all(address in MEMBERS for address in desired.link.addresses)
        assert {route.network for route in desired.routing.routes} <= CARRIED | {MEMBERS}
        for peer in desired.peers.values():
            assert peer.endpoint == NOWHERE
            assert all(each.prefixlen == 32 and each.subnet_of(MEMBERS) for each in peer.allowed - CARRIED)
            assert (peer.allowed >= CARRIED) == (peer.key == desired.gateways.in_use)
        # The deltas tell the whole story, and the order of events leaves no trace but the choice.
        assert all(written.get(key) == before for key, before in desired.delta.peers.items())
        written = {**written, **{key: desired.peers.get(key) for key in desired.delta.peers}}
        assert {key: peer for key, peer in written.items() if peer} == desired.peers
        afresh = tell(Planner(REPLICA, US), InUse(desired.gateways.in_use), *filter(None, present.values()))
        assert afresh.peers == desired.peers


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


def simulate(is_answered, seconds, round_trip=0.001):
    """Checks of gateways a and b. Yields each change of the verdicts, with its time."""
    tally, now, answers, told = checks.Tally(), 0.0, [], Health()
    tally.follow("ab")
    while now < seconds:
        began = now
        for key in "ab":
            tally.sent(key)
            answers += [(now + round_trip, key)] * is_answered(key, now)
        while True:
            if tally.health() != told:
                yield now, (told := tally.health())
            if not answers or answers[0][0] > began + tally.pause():
                break
            now, key = answers.pop(0)
            tally.answered(key, round_trip)
        now = max(now, began + tally.pause())


@pytest.mark.parametrize(("round_trip", "limit"), [(0.001, 0.75), (0.15, 1.5)])
def test_a_gateway_that_stops_answering_is_soon_silent(round_trip, limit):
    *_, (when, verdict) = simulate(lambda key, now: key == "b" or now < 5, 10, round_trip)
    assert verdict == Health({"b"}, {"a"})
    assert 5.4 < when < 5 + limit


@pytest.mark.parametrize("round_trip", [0.001, 0.15])
def test_an_hour_with_a_tenth_of_the_checks_lost_silences_nobody(round_trip):
    dice = random.Random(1)
    assert not any(
        verdict.silent for _, verdict in simulate(lambda *_: dice.random() > 0.1, 3600, round_trip)
    )


def test_when_the_first_gateway_finds_us_late_the_other_is_no_longer_taken_for_silent():
    tally = checks.Tally()
    tally.follow("ab")
    for key in "ab" * 20:
        tally.sent(key)
    assert tally.health() == Health(set(), {"a", "b"})
    tally.answered("b", 0.001)
    assert tally.health() == Health({"b"}, set())


@given(st.floats(0, 0.2), st.floats(0, 0.2))
def test_an_outage_of_all_that_begins_and_ends_unevenly_gives_no_reason_to_move(earlier, later):
    verdicts = list(
        simulate(lambda key, now: not (5 - earlier < now < 8 + later if key == "a" else 5 < now < 8), 12)
    )
    assert Health(set(), {"a", "b"}) in [verdict for _, verdict in verdicts]
    assert not any(verdict.answering and verdict.silent for _, verdict in verdicts)


@pytest.mark.parametrize("pace", [GATEWAY_PACE, NODE_PACE])
def test_tries_begin_quickly_and_slow_to_a_bounded_rate(pace):
    search, times = Search(pace), [0.0]
    for _ in range(5000):
        assert not search.begin_try(times[-1])
        times.append(search.next_try)
    assert times[10] < 1.5
    assert times[-1] - times[-2] == pytest.approx(pace.longest_pause)


def test_a_replica_that_goes_quiet_is_first_tried_on_its_own_flow_and_then_given_more_time():
    search = Search(GATEWAY_PACE)
    search.note(100, 0)
    assert search.next_try < 2
    assert search.begin_try(2)
    search.note(92, 2.1)
    assert search.next_try > 15
    for look in range(1, 4):
        search.note(92 + look, 2.1 + look * 0.4)
    assert search.next_try < 5
    assert [search.begin_try(now) for now in (5, 6)] == [True, False]


def test_our_own_address_is_that_of_the_oldest_lease_with_our_key(planner):
    forged = Member("a", "9999", Announcement(US), ("198.19.7.7",))
    assert tell(planner, forged).link.addresses == (ip_address("198.19.9.1"),)
