"""What `doctor` and `status` say of a mesh."""

import json
from functools import partial

from tests.integration.patient import Diagnosis, Patient
from tests.lab import eventually, node
from tests.lab.mesh import ENDPOINT, KEY, PATIENCE, Mesh, made_up_key


def test_each_reason_for_which_a_node_is_no_peer(lab):
    me = Mesh(lab).add_worker("me")
    me.host.ip("route delete default")  # so that no connect is waited for

    def other(name, number, key=None, pod_cidrs=(), **notes):
        notes |= {KEY: key or made_up_key(name)}
        return node(name, f"10.1.1.{number}", pod_cidrs=pod_cidrs, annotations=notes)

    nodes = [
        me.node(),
        other("a-holder", 1, pod_cidrs="10.244.1.0/24"),
        node("no-key", "10.1.1.2"),
        other("bad-key", 3, "nonsense"),
        other("key-taken", 4, made_up_key("a-holder")),
        other("bad-prefix", 5, pod_cidrs="192.0.2.0/24"),
        other("prefix-taken", 6, pod_cidrs="10.244.1.0/25"),
        other("bad-endpoint", 7, **{ENDPOINT: "10.244.0.9:7838"}),
    ]
    flags = "--wireguard", "--role", "node", "--cluster-cidr", "10.244.0.0/16"
    patient = Patient(me.host, *flags, nodes=nodes, programmed=False)
    for reason, remedy in {
        "no-key": "--role node --wireguard` on no-key",
        "bad-key": "Start the agent on bad-key",
        "key-taken": "a clone of a-holder",
        "bad-prefix": "--cluster-cidr",
        "prefix-taken": "Delete a-holder",
        "bad-endpoint": "--endpoint",
    }.items():
        patient.doctor(reason).blames("node", f"{reason}: {reason}: ", remedy)

    me.host.kubeletdnat("reconcile", *patient.flags)
    nodes, peers, summary = patient.status().split("\n\n")
    programmed = {row.split()[0]: row.split()[5] for row in nodes.splitlines()[1:]}
    assert [programmed[name] for name in ("a-holder", "no-key", "bad-prefix")] == ["yes", "no", "partly"]
    assert peers.splitlines()[1].split() == [
        "a-holder",
        "10.1.1.1:7838",
        "10.244.1.0/24,10.254.1.1/32",
        "never",
    ]
    assert summary.endswith("clusternet is up.\n")
    assert json.loads(patient.status("-o", "json"))["peers"][0]["handshakeAgeSeconds"] is None


def test_a_node_needs_a_handshake_with_one_control_plane(lab, api):
    mesh = Mesh(lab, api)
    worker, gone = mesh.add_worker("worker"), mesh.add_replica("gone")
    gone.command("reconcile")
    gone.set_cable("down")
    worker.start().wait_ready()
    eventually(lambda: KEY in worker.annotations(), PATIENCE)
    doctor = partial(worker.host.kubeletdnat, "doctor", "-o", "json", check=False)
    Diagnosis(doctor()).blames("peer", "no handshake with lease/", "UDP")

    mesh.add_replica("live").start().wait_ready()
    eventually(lambda: mesh.unreached(gone), PATIENCE, equals=[])
    Diagnosis(doctor()).finds_nothing()
