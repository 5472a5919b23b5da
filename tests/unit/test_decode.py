import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kubeletdnat.cluster.decode import decode_node
from kubeletdnat.cluster.node import KEY_ANNOTATION, SILENT, Announcement, Node, NodeAddress

CREATED = "2026-01-01T00:00:00Z"


def whole_node():
    return {
        "metadata": {
            "name": "a",
            "resourceVersion": "7",
            "creationTimestamp": CREATED,
            "annotations": {KEY_ANNOTATION: "key", "other": "x"},
        },
        "spec": {"podCIDR": "172.25.1.0/24", "podCIDRs": ["172.25.1.0/24", "fd00::/64"]},
        "status": {
            "addresses": [
                {"type": "ExternalIP", "address": "192.0.2.1"},
                {"type": "Hostname", "address": "a"},
                {"type": "InternalIP", "address": "10.1.0.1"},
            ],
            "conditions": [{"type": "DiskPressure", "status": "False"}, {"type": "Ready", "status": "True"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": 10351}},
        },
    }


def paths(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from paths(value[key], (*path, key))


def node_with(path, value):
    node = parent = whole_node()
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = value
    return json.dumps(node).encode()


OPTIONAL_FIELDS = [path for path in paths(whole_node()) if path not in [("metadata",), ("metadata", "name")]]


@pytest.mark.parametrize("wrap", [bytes, memoryview, msgspec.Raw])
def test_a_node_is_cut_down_to_the_fields_we_use(wrap):
    assert decode_node(wrap(json.dumps(whole_node()).encode())) == (
        "7",
        Node(
            "a",
            created=CREATED,
            ready=True,
            addresses=(NodeAddress("ExternalIP", "192.0.2.1"), NodeAddress("InternalIP", "10.1.0.1")),
            port=10351,
            pod_cidrs=("172.25.1.0/24", "fd00::/64"),
            announcement=Announcement(key="key"),
        ),
    )


def test_a_heartbeat_gives_an_equal_node():
    beat = node_with(("status", "conditions", 1, "lastHeartbeatTime"), "2026-05-05T00:00:00Z")
    assert decode_node(beat)[1] == decode_node(node_with(("metadata", "resourceVersion"), "8"))[1]


@pytest.mark.parametrize("status", ["False", "Unknown", None])
def test_only_a_true_ready_condition_is_ready(status):
    assert not decode_node(node_with(("status", "conditions", 1, "status"), status))[1].ready


@pytest.mark.parametrize("cidrs", [None, []])
def test_pod_cidrs_fall_back_to_the_older_field(cidrs):
    assert decode_node(node_with(("spec", "podCIDRs"), cidrs))[1].pod_cidrs == ("172.25.1.0/24",)


def test_nodes_share_what_they_have_in_common():
    first, second = (decode_node(node_with(("metadata", "annotations"), {"a": "b"}))[1] for _ in range(2))
    assert first.announcement is SILENT
    assert first.addresses[0].type is second.addresses[0].type


def test_any_field_but_the_name_may_be_null():
    assert {decode_node(node_with(path, None))[1].defect for path in OPTIONAL_FIELDS} == {""}


def test_a_field_of_the_wrong_type_is_a_defect_that_names_the_field_and_not_the_value():
    version, node = decode_node(node_with(("status", "daemonEndpoints", "kubeletEndpoint", "Port"), "secret"))
    assert (version, node) == ("7", Node("a", created=CREATED, defect=node.defect))
    assert "kubeletEndpoint.Port" in node.defect
    assert "secret" not in node.defect


def test_an_address_that_is_not_utf8_is_a_defect():
    raw = json.dumps(whole_node()).encode().replace(b"10.1.0.1", b"\xff")
    assert "UTF-8" in decode_node(raw)[1].defect


@pytest.mark.parametrize(
    "raw",
    [b"", b"null", b"[]", b"{}", b'{"metadata": {}}', b'{"metadata": {"name": "a"']
    + [node_with(("metadata", "name"), name) for name in ("", None, 5, {})],
)
def test_an_object_with_no_name_gives_a_node_with_none(raw):
    assert decode_node(raw)[1].name == ""


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=4,
)


@settings(derandomize=True, deadline=None, database=None, max_examples=100)
@given(st.sampled_from(OPTIONAL_FIELDS), json_values)
def test_a_named_node_decodes_whatever_its_fields_hold(path, value):
    assert decode_node(node_with(path, value))[1].name == "a"
