"""The mapping, one rule at a time."""

from collections import Counter
from ipaddress import ip_address
from itertools import islice
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chains.addresses import is_unicast, parse_address, parse_destination
from kubeletdnat.cli import parser
from kubeletdnat.cluster.files import read_nodes
from kubeletdnat.cluster.node import Node, NodeAddress
from kubeletdnat.config import sources
from kubeletdnat.plan.mapping import MOST_ADDRESSES
from kubeletdnat.plan.planner import Planner
from kubeletdnat.plan.pool import sequence
from tests.unit.observing import observed

FIXTURES = Path(__file__).parents[1] / "fixtures"


def configure(flags="", network="10.254.0.0/16"):
    return sources.build(parser.parse(["plan", "--node-access-network", network, *flags.split()]).given, {})


def node(name, *addresses, port=10250, ready=True, created="2026-01-01T00:00:00Z"):
    """An address that starts with "x:" is an ExternalIP."""
    entries = [
        NodeAddress("ExternalIP" if a.startswith("x:") else "InternalIP", a.removeprefix("x:"))
        for a in addresses
    ]
    return Node(name, created, ready, tuple(entries), port)


def plan_for(*nodes, flags="", network="10.254.0.0/16"):
    return Planner(configure(flags, network)).update(observed(nodes))


def rules(plan):
    return {str(key): str(to) for key, to in plan.translations.items() if key not in plan.refused}


def reasons(plan):
    return {name: [problem.reason for problem in problems] for name, problems in plan.problems.items()}


def test_each_odd_shape_that_gets_less_has_its_reason():
    plan = plan_for(*read_nodes(str(FIXTURES / "odd-shapes.yaml")))
    assert {name: (problem.reason, problem.holder) for name, (problem,) in plan.problems.items()} == {
        "ipv6-first": ("unmapped-first", ""),
        "no-addresses": ("no-address", ""),
        "loopback": ("no-address", ""),
        "external-only": ("no-target", ""),
        "a-newer-behind-nat": ("address-taken", "plain"),
        "dead-holder": ("address-taken", "live-holder"),
        "a-newer-clash": ("clash", "plain"),
    }


@pytest.mark.parametrize(
    "text",
    [
        *("192.0.2.010", "192.0.2", "0x0a.1.1.1", " 10.1.1.1", "10.1.1.1\n", "10.1.1.1/32", "10.1.1.1\0"),
        *("\uff11.1.1.1", "\udcff", "::ffff:10.1.1.1", "2001:db8::1%eth0", "10.1.1.1 -j ACCEPT"),
        *(
            "0.0.0.0",
            "127.8.8.8",
            "169.254.169.254",
            "224.0.0.1",
            "255.255.255.255",
            "::",
            "::1",
            "fe80::1",
            "ff02::1",
        ),
    ],
)
def test_an_address_that_is_not_strictly_a_unicast_one_is_not_used(text):
    plan = plan_for(node("n", text), network="10.254.0.0/16,fd00::/64")
    assert (rules(plan), reasons(plan)) == ({}, {"n": ["no-address"]})
    assert plan.problems["n"][0].detail.isprintable()


@given(
    st.ip_addresses()
    | st.sampled_from(["126.0.0.0/7", "169.252.0.0/14", "192.0.0.0/2", "fe00::/7"]).flatmap(
        lambda n: st.ip_addresses(network=n)
    )
)
def test_unicast_means_what_the_standard_library_means(address):
    if parse_address(str(address)) is not None:
        special = (
            address.is_loopback or address.is_unspecified or address.is_link_local or address.is_multicast
        )
        assert is_unicast(address) == (not special and str(address) != "255.255.255.255")


@given(st.text() | st.text("0123456789abcdef.:[]"))
def test_any_text_is_a_destination_that_reads_back_or_none(text):
    found = parse_destination(text)
    assert found is None or parse_destination(str(found)) == found


@pytest.mark.parametrize(
    ("network", "flags", "target", "access"),
    [
        ("10.254.0.0/16", "", "10.1.1.11", "10.254.1.11"),
        ("10.254.9.9/16", "", "10.1.1.11", "10.254.1.11"),
        ("10.254.7.0/24", "", "10.1.1.11", "10.254.7.11"),
        ("100.64.0.0/10", "", "10.1.1.11", "100.64.1.11"),
        ("100.64.0.0/10", "--host-bits 22", "10.1.1.11", "100.65.1.11"),
        ("10.254.0.0/16", "--host-bits 8", "10.1.1.11", "10.254.0.11"),
        ("fd00:254::/64", "--host-bits 8", "2001:db8:1:2:3:4:5:6", "fd00:254::3:4:5:6"),
    ],
)
def test_the_access_address_is_the_network_plus_the_low_bits(network, flags, target, access):
    assert list(rules(plan_for(node("n", target), flags=flags, network=network)).values()) == [access]


def test_adding_external_targets_moves_no_node_that_has_an_internal_one():
    nodes = node("both", "x:192.0.2.1", "10.1.0.5"), node("external", "x:192.0.2.7")
    assert rules(plan_for(*nodes, flags="--target-address-types InternalIP,ExternalIP")) == {
        "192.0.2.1:10250": "10.254.0.5",
        "10.1.0.5:10250": "10.254.0.5",
        "192.0.2.7:10250": "10.254.2.7",
    }


@pytest.mark.parametrize("flags", ["--node-cidr 10.1.0.0/16", "--exclude-cidr 172.17.0.0/16"])
def test_cidr_flags_rule_addresses_out(flags):
    plan = plan_for(node("n", "172.17.0.1", "10.1.0.5"), node("docker", "172.17.0.2"), flags=flags)
    assert (rules(plan), reasons(plan)) == ({"10.1.0.5:10250": "10.254.0.5"}, {"docker": ["no-address"]})


@pytest.mark.parametrize(
    ("port", "flags", "ports", "is_bad"),
    [
        (-1, "--default-kubelet-port 10255", [10255], False),
        (10250, "--extra-port 9100 --extra-port 10250", [9100, 10250], False),
        (65536, "", [], True),
        (65536, "--allowed-port any", [], True),
        (9999, "", [], True),
        (10000, "", [10000], False),
        (443, "--default-kubelet-port 443", [443], False),
        (443, "--allowed-port any", [443], False),
        (443, "--allowed-port 443", [443], False),
        (10250, "--allowed-port 443", [], True),
        (2379, "--allowed-port 10250", [], True),
        (2379, "--allowed-port 10250 --extra-port 9100", [9100], True),
    ],
)
def test_ports(port, flags, ports, is_bad):
    plan = plan_for(node("n", "10.1.0.5", port=port), flags=flags)
    assert sorted(key.port for key in plan.translations) == ports
    assert reasons(plan) == ({"n": ["bad-port"]} if is_bad else {})


def test_two_nodes_may_share_an_address_on_different_ports():
    plan = plan_for(node("a", "10.1.0.1", "x:192.0.2.1"), node("b", "10.1.0.2", "x:192.0.2.1", port=10251))
    assert (rules(plan)["192.0.2.1:10250"], rules(plan)["192.0.2.1:10251"]) == ("10.254.0.1", "10.254.0.2")
    assert not plan.problems


def test_a_node_of_unknown_age_is_the_newest():
    assert reasons(plan_for(node("a", "10.2.0.1", created=""), node("b", "10.1.0.1"))) == {"a": ["clash"]}


def test_a_malformed_node_holds_up_no_other():
    plan = plan_for(Node("broken", defect="Port is a list"), node("n", "10.1.0.5"))
    assert (len(rules(plan)), reasons(plan)) == (1, {"broken": ["malformed"]})


def test_one_node_can_cause_only_so_many_rules():
    plan = plan_for(node("n", *(str(ip_address("10.1.0.1") + n) for n in range(3000))))
    assert (len(rules(plan)), reasons(plan)) == (MOST_ADDRESSES, {"n": ["too-many-addresses"]})


def extra_ports(count):
    return "--extra-port " + ",".join(map(str, range(1, count + 1)))


def test_extra_ports_go_to_the_target_and_then_to_as_many_addresses_as_fit():
    external = [f"x:{ip_address('192.0.0.1') + n}" for n in range(1023)]
    plan = plan_for(node("n", *external, "10.1.0.1"), flags=extra_ports(50))
    ports = Counter(str(key.address) for key in plan.translations)
    assert Counter(ports.values()) == {51: 61, 1: 963}
    assert (ports["10.1.0.1"], ports["192.0.0.60"], ports["192.0.0.61"]) == (51, 51, 1)
    assert sum(key.port == 10250 for key in plan.translations) == 1024
    assert reasons(plan) == {"n": ["too-many-addresses"]}


@pytest.mark.parametrize(("addresses", "ports"), [(1024, 3), (750, 4), (8, 500), (1, 5000)])
def test_a_node_within_the_bound_or_with_one_address_gets_every_port(addresses, ports):
    listed = (str(ip_address("10.1.0.1") + n) for n in range(addresses))
    plan = plan_for(node("n", *listed), flags=extra_ports(ports))
    assert (len(plan.translations), plan.problems) == (addresses * (ports + 1), {})


def test_the_gateway_gives_further_addresses_only_what_is_free():
    older = node("older", "10.1.0.1", "10.1.0.2", "10.1.0.3", "x:192.0.2.4")
    plan = plan_for(older, node("newer", "10.2.0.2", created="2026-06-01T00:00:00Z"), flags="--role gateway")
    assert rules(plan) == {"10.254.0.1": "10.1.0.1", "10.254.0.2": "10.2.0.2", "10.254.0.3": "10.1.0.3"}
    assert not plan.problems


def test_reassign_fills_a_network_before_it_calls_it_full():
    nodes = [node(f"n{n:02}", f"10.{n}.0.1") for n in range(18)]
    planner = Planner(configure("--on-clash reassign", "10.254.0.0/28"))
    plan = planner.update(observed(nodes))
    assert len(set(rules(plan).values())) == 16
    assert reasons(plan) == {"n16": ["network-full"], "n17": ["network-full"]}

    plan = planner.update(observed({"n03": None}))
    assert reasons(plan) == {"n17": ["network-full"]}


@pytest.mark.parametrize(
    ("target", "network", "expected"),
    [
        ("10.1.1.5", "10.254.0.0/16", "10.254.1.5, 10.254.252.46, 10.254.189.109, 10.254.126.172"),
        (
            "2001:db8::5",
            "fd00:254::/64",
            "fd00:254::5, fd00:254::6502:ac59:2410:4021, fd00:254::5268:eff8:d7d7:c896, "
            "fd00:254::3fcf:3398:8b9f:510b",
        ),
    ],
)
def test_the_probe_sequence_is_the_documented_format(target, network, expected):
    tried = islice(sequence(ip_address(target), configure("--on-clash reassign", network)), 4)
    assert ", ".join(str(ip_address(number)) for number in tried) == expected
    assert expected in (Path(__file__).parents[2] / "kubeletdnat/plan/README.md").read_text()
