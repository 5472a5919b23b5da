"""The egress socket's parser, and the ways that the plan gives it."""

import json
import random
from ipaddress import ip_address, ip_network

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kubeletdnat.cluster.node import Node, NodeAddress
from kubeletdnat.config.sources import build
from kubeletdnat.egress.protocol import LONGEST_HEAD, RefusalError, Result, parse_request
from kubeletdnat.errors import InputError
from kubeletdnat.install import objects
from kubeletdnat.plan.planner import Planner
from kubeletdnat.plan.ways import find
from tests.unit.observing import observed

PIECES = [
    b"CONNECT ",
    b"GET /",
    b" HTTP/1.1",
    b"\r\n",
    b"\n",
    b"10.0.0.1",
    b"[::1]",
    b":",
    b"443",
    b"a" * 2000,
]


def configured(**flags):
    return build({name: [text] for name, text in flags.items()}, {})


@given(st.lists(st.sampled_from(PIECES) | st.binary(max_size=4), max_size=12).map(b"".join))
def test_any_bytes_are_a_request_a_refusal_or_too_few(data):
    try:
        request = parse_request(data)
    except RefusalError:
        return
    assert len(data) < LONGEST_HEAD if request is None else data.endswith(request.early)


@given(st.ip_addresses().map(str) | st.just("node-1.example"), st.integers(1, 65535), st.binary(max_size=9))
def test_a_request_reads_the_same_however_it_arrives(host, port, early):
    target = f"[{host}]" if ":" in host else host
    head = f"CONNECT {target}:{port} HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n".encode()
    assert [parse_request(head[:end]) for end in range(len(head))] == [None] * len(head)
    assert parse_request(head + early) == (host, port, False, early)


@given(st.text())
def test_a_tenants_text_stays_in_the_status_line(reason):
    assert RefusalError(Result.UNMAPPED, reason).response().count(b"\n") == 4


def random_node(rng, name):
    pool = ["10.1.0.1", "10.2.0.1", "11.1.0.1", "203.0.113.1", "127.0.0.1", "169.254.1.1", "fd00::1"]
    kinds = "InternalIP", "ExternalIP"
    addresses = tuple(NodeAddress(rng.choice(kinds), each) for each in rng.sample(pool, rng.randint(0, 3)))
    names = tuple(rng.sample(["a", "n0", "N1"], rng.randint(0, 2)))
    created, port = f"2024-01-0{rng.randint(1, 3)}T00:00:00Z", rng.choice([0, 2379, 10250])
    return Node(name, created, rng.random() < 0.8, addresses, port, names=names)


@pytest.mark.parametrize("seed", range(20))
def test_the_relays_copy_is_a_fresh_plans_and_leads_only_into_the_tunnel(seed):
    rng, config = (
        random.Random(seed),
        configured(egress_socket="/s", on_clash=["report", "reassign"][seed % 2]),
    )
    planner, nodes, copy = Planner(config), {}, {}
    tunnel = config.access_networks + config.transit_networks
    for _ in range(40):
        name = f"n{rng.randrange(5)}"
        nodes[name] = random_node(rng, name) if rng.random() < 0.8 else None
        desired = planner.update(observed({name: nodes[name]}))
        copy = {key: entry for key, entry in (copy | dict(desired.delta.ways)).items() if entry is not None}
        fresh = Planner(config).update(observed(list(filter(None, nodes.values()))))
        assert copy == dict(desired.ways) == dict(fresh.ways)
        assert not desired.translations
        for host in ("a", "n0", "10.1.0.1", "203.0.113.1", "127.0.0.1", "169.254.1.1", "::ffff:10.1.0.1"):
            way = find(copy, desired.outlook, host, rng.choice([80, 2379, 10250]))
            assert any(way.address in each for each in tunnel) if way.address else way.why_not or host in copy
            assert not (way.address and host.startswith(("127.", "169.")))


def test_a_node_cannot_take_anothers_name_or_a_services_other_ports():
    def listing(name, created, address, *names):
        return Node(name, created, True, (NodeAddress("InternalIP", address),), 10250, names=names)

    nodes = [listing("thief", "2020", "10.96.0.9", "owner"), listing("owner", "2024", "10.1.1.11")]
    desired = Planner(configured(egress_socket="/s")).update(observed(nodes))
    assert find(desired.ways, desired.outlook, "owner", 10250).address == ip_address("243.1.1.11")
    assert find(desired.ways, desired.outlook, "10.96.0.9", 443).address == ip_address("250.96.0.9")


def test_nor_does_it_get_a_services_calls_while_there_is_no_gateway():
    thief = Node("thief", "2020", True, (NodeAddress("InternalIP", "10.96.0.9"),), 10250)
    desired = Planner(configured(egress_socket="/s", gateway_image="image"), "key").update(observed([thief]))
    assert find(desired.ways, desired.outlook, "10.96.0.9", 443).address is None
    assert find(desired.ways, desired.outlook, "10.96.0.9", 10250).address


def test_fields_for_the_gateways_container_join_its_own():
    added = {"name": "KUBELETDNAT_MASTER", "value": "https://192.0.2.1"}
    fields = {"containers": [{"env": [added], "resources": {}}], "nodeSelector": {"a": "b"}}
    pod = objects.wanted(configured(gateway_image="image", gateway_pod=json.dumps(fields)))[-1]["spec"][
        "template"
    ]["spec"]
    (container,) = pod["containers"]
    assert (container["image"], container["resources"], pod["nodeSelector"]) == ("image", {}, {"a": "b"})
    assert container["env"][-1] == added != container["env"][0]


def test_both_ends_derive_the_same_mapping_when_nobody_names_a_network():
    """It is a stored format."""
    replica = configured(egress_socket="/s", gateway_image="image")
    gateway = configured(role="gateway", wireguard="true")
    assert replica.shared_settings == gateway.shared_settings
    assert (replica.access_networks, replica.host_bits) == ((ip_network("243.0.0.0/8"),), 24)
    assert (replica.on_clash, replica.target_types) == ("reassign", ("InternalIP", "ExternalIP"))


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"access_networks": "10.254.0.0/16,fd00:254::/64", "node_cidrs": "10.1.0.0/16"},
        {"remote_networks": "10.96.0.0/12,203.0.113.0/24=240.0.113.0/24", "selector": "a in (b, c)"},
        {"egress_socket": "", "cluster_cidrs": "10.244.0.0/16", "routes": "172.20.0.0/16"},
    ],
    ids=str,
)
def test_installed_gateways_map_as_their_replica_does(flags):
    given = {name: text for name, text in ({"egress_socket": "/s"} | flags).items() if text}
    replica = configured(gateway_image="image", **given)
    pod = objects.wanted(replica)[-1]["spec"]["template"]["spec"]
    gateway = build(
        {"role": ["gateway"]}, {each["name"]: each["value"] for each in pod["containers"][0]["env"]}
    )
    assert (gateway.shared_settings, {*gateway.twins}) == (replica.shared_settings, {*replica.twins})
    assert ("initContainers" in pod) == (6 in replica.families)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ({"egress_socket": "/" + "a" * 107}, "up to 107 bytes"),
        ({"gateway_image": "an image"}, "not an image"),
        ({"gateway_image": "image", "gateway_pod": "[]"}, "not a JSON object"),
        ({"gateway_image": "image", "gateway_pod": '{"containers": {}}'}, "not a JSON object"),
        ({"gateway_image": "image", "role": "gateway"}, "is for a control plane"),
    ],
)
def test_a_bad_flag_is_named(flags, complaint):
    with pytest.raises(InputError, match=complaint):
        configured(**flags).check()
