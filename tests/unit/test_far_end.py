"""A replica and gateways that lag or have other flags, planned side by side."""

import dataclasses
import json
import math
import random
from ipaddress import ip_address, ip_network

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from chains.errors import KernelError
from kubeletdnat.cluster.member import MOST_LISTED, Gateway, Report
from kubeletdnat.config import LONGEST_SETTINGS, shared
from kubeletdnat.config.role import CONTROL_PLANE, GATEWAY
from kubeletdnat.plan.disagreement import Disagreement
from kubeletdnat.plan.doubts import MOST_REMEMBERED, Doubts, answers
from kubeletdnat.plan.planner import Planner
from kubeletdnat.sync.outcomes import Step
from kubeletdnat.sync.round import Round
from tests.unit.observing import observed
from tests.unit.test_gateways import US, A, B, gateway, replica, tell, using
from tests.unit.test_mapping import configure, node, reasons, rules
from tests.unit.test_plan_properties import NAMES, any_config, any_events, any_node, arrival, astray
from tests.unit.test_round import ScriptedKernel

OLDER, NEWER, LONE = node("a", "10.1.7.7"), node("b", "10.2.7.7"), node("c", "10.2.0.9")
REMOTE = "--remote-network 10.0.0.0/8"


def gateway_with(number, flags=""):
    return replace(gateway(number), settings=configure(flags).shared_settings)


def replica_using(*gateways, flags=""):
    """The first is in use."""
    planner = Planner(configure(f"--wireguard {flags}"), US)
    return planner, tell(planner, replica(1, key=US), *gateways, using(A), OLDER, NEWER, LONE)


def answered(lease, plan, target):
    return replace(lease, report=Report(maps=tuple(f"{each}={target}" for each in plan.report.asks)))


def test_the_settings_are_a_format():
    flags = "--selector b=1,a --node-cidr 10.2.0.0/16,10.1.0.0/16"
    flags += " --remote-network 10.0.0.0/8,1.0.0.0/8=240.0.0.0/8"
    assert json.loads(configure(flags).shared_settings) == {
        "--node-access-network": "10.254.0.0/16",
        "--host-bits": "16",
        "--on-clash": "report",
        "--target-address-types": "InternalIP",
        "--node-cidr": "10.1.0.0/16,10.2.0.0/16",
        "--selector": "a,b=1",
        "--remote-network": "1.0.0.0/8=240.0.0.0/8,10.0.0.0/8",
    }


@pytest.mark.parametrize("seed", range(20))
def test_settings_read_back_beside_a_later_versions(seed):
    config = any_config(random.Random(seed))
    later = json.loads(config.shared_settings) | {"--lanes": [2], "--kubeconfig": "/etc/shadow"}
    parsed = shared.parse(json.dumps(later))
    assert (parsed.shared_flags, parsed.kubeconfig) == (config.shared_flags, None)


@given(st.sampled_from(list(configure().shared_flags)), st.text() | st.integers() | st.text("0129./,=:"))
def test_any_settings_are_compared_in_printable_words(flag, value):
    ours = configure(REMOTE)
    for text in (str(value), json.dumps(json.loads(ours.shared_settings) | {flag: value})):
        assert "".join(Disagreement(ours, text).differences).isprintable()


def test_settings_too_long_to_announce_still_agree_with_themselves():
    many = "--exclude-cidr " + ",".join(f"192.0.{n // 256}.{n % 256}/32" for n in range(400))
    assert len(configure(many).shared_settings) < LONGEST_SETTINGS
    assert "c" not in reasons(replica_using(gateway_with(1, many), flags=many)[1])
    assert reasons(replica_using(gateway_with(1, many))[1])["c"] == ["settings-differ"]


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        ("", "--host-bits 16 --remote-network private", {"10.1.7.7": "10.254.7.7", "10.2.0.9": "10.254.0.9"}),
        ("", "--node-cidr 10.2.0.0/16", {"10.2.0.9": "10.254.0.9"}),
        (REMOTE, "--node-cidr 10.2.0.0/16", {"10.2.0.9": "10.254.0.9"}),
        (REMOTE, "", {"10.1.7.7": "10.254.7.7", "10.2.0.9": "10.254.0.9"}),
        ("", "--selector a=b", {}),
        (
            REMOTE,
            f"{REMOTE} --selector a=b",
            {"10.1.7.7": "250.1.7.7", "10.2.7.7": "250.2.7.7", "10.2.0.9": "250.2.0.9"},
        ),
    ],
)
def test_a_replica_sends_just_what_the_gateway_maps_alike(ours, theirs, expected):
    _, plan = replica_using(gateway_with(1, theirs), flags=ours)
    assert rules(plan) == {f"{address}:10250": to for address, to in expected.items()}
    assert len(plan.translations) == 3


def test_a_transit_network_that_the_gateway_maps_elsewhere_is_not_sent_to_it():
    theirs = "--remote-network 172.16.0.0/16=250.1.0.0/16,10.2.0.0/16"
    _, plan = replica_using(gateway_with(1, theirs), flags="--remote-network 10.1.0.0/16,10.2.0.0/16")
    assert {ip_network("250.1.0.0/16"), ip_network("250.2.0.0/16")} & plan.peers[A].allowed == {
        ip_network("250.2.0.0/16")
    }
    assert "--remote-network is 10.1.0.0/16,10.2.0.0/16 here" in plan.gateways.known[0].differences


def test_a_move_to_a_gateway_that_agrees_withholds_until_the_kernel_has_moved():
    planner, _ = replica_using(gateway_with(1, "--node-cidr 10.2.0.0/16"), gateway_with(2))
    assert reasons(tell(planner, using(A)._replace(in_use=B)))["a"] == ["settings-differ"]
    assert reasons(tell(planner, gone=[gateway(1)]))["a"] == ["settings-differ"]
    assert "a" not in reasons(tell(planner, using(B)))


def test_an_inherited_address_waits_for_the_gateway_in_use_and_is_asked_about_until_all_have_answered():
    first, second = gateway_with(1), gateway_with(2)
    planner, _ = replica_using(first, second)
    asking = tell(planner, gone=[OLDER])
    assert reasons(asking) == {"b": ["unconfirmed"]}
    assert reasons(tell(planner, answered(first, asking, "10.1.7.7"))) == {"b": ["unconfirmed"]}

    plan = tell(planner, answered(first, asking, "10.2.7.7"))
    assert (reasons(plan), plan.report.asks) == ({}, asking.report.asks)
    assert reasons(tell(planner, using(B))) == {"b": ["unconfirmed"]}
    plan = tell(planner, answered(second, asking, "10.2.7.7"))
    assert (reasons(plan), plan.report.asks) == ({}, ())

    tell(planner, OLDER)
    assert reasons(tell(planner, gone=[OLDER])) == {"b": ["unconfirmed"]}, "an old answer was believed"


def test_a_new_address_a_reordered_list_and_a_released_gateway_need_no_answer():
    planner, _ = replica_using(gateway_with(1))
    for addresses in (["10.3.0.1", "10.3.0.2"], ["10.3.0.2", "10.3.0.1"]):
        assert tell(planner, node("d", *addresses)).report.asks == ()
    assert reasons(tell(replica_using(gateway(1))[0], gone=[OLDER])) == {}


def test_only_so_many_former_targets_are_remembered():
    target, first = ip_address("10.0.0.1"), ip_address("fd00::1")
    doubts = Doubts(lambda _: target)
    for number in range(MOST_REMEMBERED + 1):
        doubts.remember(first + number, target + 1)
    doubts.follow((first + number, (None, target)) for number in (0, 1))
    assert list(doubts.open) == [first + 1]


def test_a_replica_with_many_questions_crowds_out_no_other_and_gets_no_text_echoed():
    target = ip_address("10.1.0.1")
    table = {(ip_address("10.254.0.1"), 0): target}
    many = replica(1, asks=("10.254.0.1#\n", "10.254.0.2#1", *(f"10.254.0.1#{n}" for n in range(62))))
    said = answers([many, many, replica(2, asks=tuple(f"10.254.0.1#10{n}" for n in range(9)))], table)
    assert (len(said), said[0], "10.254.0.1#108=10.1.0.1" in said) == (
        MOST_LISTED,
        "10.254.0.1#100=10.1.0.1",
        True,
    )


@pytest.mark.parametrize("seed", range(40))
def test_however_a_gateway_lags_or_differs_no_call_goes_astray_and_all_settles(seed):
    rng = random.Random(seed)
    ours = any_config(rng, role=CONTROL_PLANE, wireguard=True)
    theirs = dataclasses.replace(any_config(rng, wireguard=True) if seed % 2 else ours, role=GATEWAY)
    near_end, far_end = Planner(ours, US), Planner(theirs, A)
    lease, nodes = replace(gateway(1), settings=theirs.shared_settings), {n: any_node(rng, n) for n in NAMES}

    def near_hears(changes, lease):
        return near_end.update(observed(changes).add(Gateway, {lease.name: lease}).set(using(A)))

    near, far, unheard = near_hears(nodes, lease), far_end.update(observed(nodes)), []
    for event in any_events(rng, 60):
        near, nodes = near_end.update(observed(event)), nodes | event
        unheard.append(event)
        if rng.random() < 0.3:
            far = far_end.update(observed(unheard.pop(0)))
        if rng.random() < 0.3:
            while unheard:
                far = far_end.update(observed(unheard.pop(0)))
            far = tell(far_end, replica(1, key=US, asks=near.report.asks))
            near = near_hears({}, replace(lease, report=far.report))
            fresh = Planner(ours, US).update(observed(nodes).add(Gateway, {lease.name: lease}).set(using(A)))
            assert (near.translations, near.problems) == (fresh.translations, fresh.problems)
            assert astray(near, far) == []
        assert [key for key in astray(near, far) if arrival(near.translations[key], far)] == []


def test_a_gateway_answers_only_from_rules_that_are_in_its_kernel():
    kernel = ScriptedKernel()
    sync = Round(configure("--wireguard --role gateway"), kernel)
    sync.observe(observed([NEWER], [replica(1, "", asks=("10.254.7.7#1",))]))
    kernel.script[Step.RULES] = [KernelError("broken")]
    assert sync.run(0).report.maps == ()
    assert sync.run(math.inf).report.maps == ("10.254.7.7#1=10.2.7.7",)
