"""The router's parts that do no I/O: its readers, its plan, and the bounds on its work."""

import base64
import itertools
import json
import random
from collections import Counter
from ipaddress import ip_address
from unittest import mock

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from msgspec.structs import replace

from chains.flows import Entry
from kubeletdnat.cluster.pods import Answer, Pod, decode_pod
from kubeletdnat.doctor.fleet import SYMPTOMS
from kubeletdnat.doctor.scrape import Scrape
from kubeletdnat.plan.seed import Seed, Sidecar, State
from kubeletdnat.router.handshakes import Matcher, Result
from kubeletdnat.router.inquiry import read_answer
from tests.lab.handshake import with_macs
from tests.lab.mesh import made_up_key
from tests.lab.programs import CHECKOUT

CALLER, OTHER = ip_address("192.0.2.1"), ip_address("192.0.2.2")


def sidecar(number, key=None, created="2027"):
    pod = Pod(f"a/{number}", str(number), created, f"a/{number // 3}", (ip_address("10.0.0.1") + number,))
    return Sidecar(pod, made_up_key(number if key is None else key), 7838)


def seed_of(*sidecars):
    return Seed().updated({each.pod.name: each for each in sidecars})


def handshake(number, dice=random):
    return with_macs(b"\1\0\0\0" + dice.randbytes(112), base64.b64decode(made_up_key(number)))


def matcher(count, clock):
    (made := Matcher(clock)).follow(seed_of(*map(sidecar, range(count))).holders)
    return made


def test_a_fuzzed_packet_crashes_nothing_and_matches_only_while_its_mac_holds():
    dice, found = random.Random(21), Counter()
    reader = matcher(20, itertools.count().__next__)
    for _ in range(20_000):
        whole = handshake(number := dice.randrange(24), dice)
        packet = bytearray(whole)
        for _ in range(dice.randrange(3)):
            at = dice.randrange(len(packet) + 1)
            packet[at : at + dice.choice([0, 1, 1, 1, 200])] = dice.randbytes(dice.choice([0, 1, 1, 1, 1500]))
        holds = number < 20 and len(packet) == 148 and packet[:132] == whole[:132]
        assert reader.find(bytes(packet), CALLER) == (sidecar(number) if holds else Result.UNKNOWN)
        found[holds] += 1
    assert min(found[True], found[False]) > 5000


@mock.patch("kubeletdnat.router.handshakes._WINDOW", 1)
def test_a_flood_spends_its_sources_share_then_all_and_hides_no_new_or_known_control_plane():
    now = itertools.count(1, 0.002)  # a search takes a tick
    reader = matcher(100, now.__next__)

    def flood(source):
        assert [reader.find(handshake("nobody"), source) for _ in range(9)][-1] == Result.SHED

    flood(CALLER)
    assert reader.find(handshake(0), CALLER) == Result.SHED
    assert reader.find(handshake(0), OTHER) == sidecar(0)
    flood(OTHER)
    assert [reader.find(handshake(n), OTHER) for n in (1, 3)] == [sidecar(1), Result.SHED]
    assert [reader.find(handshake(n), OTHER + 1) for n in (0, 99)] == [Result.SHED, sidecar(99)]
    for _ in range(500):
        next(now)
    assert reader.find(handshake(0), CALLER, may_search=False) == Result.SHED
    assert reader.find(handshake(0), CALLER) == sidecar(0)


@given(st.lists(st.tuples(st.integers(0, 5), st.none() | st.integers(0, 2))))
def test_the_oldest_pod_has_a_key_whatever_the_history(changes):
    seed, present = Seed(), {}
    for number, key in changes:
        present[number] = None if key is None else sidecar(number, key, created=str(9 - number))
        seed = seed.updated({f"a/{number}": present[number]})
    claims = [each for _, each in sorted(present.items()) if each]
    assert seed.holders == {each.key: each for each in claims}
    assert sum(seed.state(each) == State.ROUTED for each in claims) == len(seed.holders)


@given(st.lists(st.tuples(st.integers(0, 3), st.booleans()), max_size=60))
def test_flows_are_bounded_and_the_greedy_and_the_unanswered_give_way(flows):
    pods = list(map(sidecar, range(4)))
    entries = [
        Entry(bytes([n]), pods[to].pod.addresses[0].packed, pods[to].tag, is_answered)
        for n, (to, is_answered) in enumerate(flows)
    ]
    with mock.patch("kubeletdnat.plan.seed.MOST_FLOWS", 12):
        kept, surplus = seed_of(*pods[:3]).sort_flows(entries)
    assert sorted([*itertools.chain(*kept.values()), *surplus]) == entries
    assert len(entries) - len(surplus) == min(12, sum(to < 3 for to, _ in flows))
    for number in range(3):
        own, stay = [answered for to, answered in flows if to == number], kept.get(f"a/{number}", [])
        assert len(stay) >= min(len(own), 4)
        assert sum(entry.is_answered for entry in stay) == min(len(stay), sum(own))


def test_a_pod_on_a_dead_node_leaves_its_key_to_its_heir():
    old, heir = sidecar(1, "shared", "2026"), sidecar(2, "shared")
    leaving = old._replace(pod=replace(old.pod, is_leaving=True))
    assert [*seed_of(leaving, heir).holders.values()] == [leaving]
    assert [*seed_of(leaving._replace(silence="timed out"), heir).holders.values()] == [heir]


def test_a_flow_does_not_pass_to_the_next_pod_at_its_address():
    old = sidecar(1)
    heir = old._replace(pod=Pod("b/heir", "another", "2028", "b", old.pod.addresses))
    entry = Entry(b"", old.pod.addresses[0].packed, old.tag, True)
    assert seed_of(heir).sort_flows([entry]) == ({}, [entry])


FIELDS = "metadata", "name", "status", "podIPs", "ip", "spec", "containers", "publicKey", "listenPort"
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(FIELDS),
            inner,
        )
    ),
)


@given(st.sampled_from([b"", b"HTTP/1.1 200 OK\r\n\r\n", b"HTTP/1.0 500"]), JSON, st.binary())
def test_a_bad_answer_or_pod_loses_no_key_and_raises_nothing(head, value, noise):
    for body in (json.dumps(value).encode(), noise):
        told = read_answer(sidecar(1), head + body)
        assert (told.key, bool(told.silence)) == (sidecar(1).key, True)
        assert isinstance(decode_pod(body)[1], Pod)


def test_an_answer_gives_a_key_and_a_missing_page_takes_it_away():
    answer = str(Answer(made_up_key(2), 51820)).encode()
    assert read_answer(sidecar(1), b"HTTP/1.1 200 OK\r\n\r\n" + answer)[1:3] == (made_up_key(2), 51820)
    assert read_answer(sidecar(1), b"HTTP/1.1 404 Not Found\r\n\r\n") == Sidecar(sidecar(1).pod)


@given(st.text('kubeletdnat_nodes{}="\\, 1e9NaN\n'))
@example(" " + "9" * 400)
def test_bad_metrics_raise_only_a_value_error(text):
    try:
        total = Scrape(f"kubeletdnat_nodes{text}\n".encode(), ["nodes"]).total("nodes")
    except ValueError:
        return
    assert total is None or isinstance(total, int)


@pytest.mark.parametrize(
    ("owner", "labels", "name"),
    [
        ("kamaji-7d9f8b6c5", {"pod-template-hash": "7d9f8b6c5"}, "a/kamaji"),
        ("kmc-tenant", {}, "a/kmc-tenant"),
        (None, {}, "a"),
        ("any", {"app.kubernetes.io/name": "kubeletdnat-router"}, ""),
    ],
)
def test_a_pod_belongs_to_its_workload(owner, labels, name):
    owners = [{"name": owner, "controller": True}] if owner else []
    raw = {"metadata": {"name": "p", "namespace": "a", "labels": labels, "ownerReferences": owners}}
    assert decode_pod(json.dumps(raw))[1].control_plane == name


def test_a_pod_that_has_ended_has_no_address():
    raw = {"metadata": {"name": "p"}, "status": {"phase": "Failed", "podIPs": [{"ip": "10.0.0.1"}]}}
    assert decode_pod(json.dumps(raw))[1].addresses == ()


def test_the_dashboards_table_has_the_problems_of_fleet_in_their_order():
    table = json.loads((CHECKOUT / "manifests/chart/files/dashboard.json").read_text())["panels"][0]
    (words,) = table["fieldConfig"]["overrides"][0]["properties"][1]["value"]
    shown = [(each["text"], each["color"] == "red") for each in words["options"].values()]
    assert shown == [("no-answer", True), *((each.name, each.breaks) for each in SYMPTOMS), ("none", False)]
    _, *terms, _ = table["targets"][0]["expr"].split(" or ")
    for term, symptom in zip(terms, SYMPTOMS, strict=True):
        assert f"kubeletdnat_{symptom.metric}{{" in term
        assert ("== 0" in term, f'!="{symptom.without}"' in term) == (symptom.is_zero, bool(symptom.without))
