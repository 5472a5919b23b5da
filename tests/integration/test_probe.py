"""The probe: real connects from the sidecar, and the gauges that they feed."""

import contextlib
import re
import select
import time

from chains.addresses import parse_destination
from chains.conntrack import Conntrack
from kubeletdnat.host.netlink import Netlink
from kubeletdnat.observe.dial import CONNECTS_PER_SECOND, Attempt
from kubeletdnat.plan.calls import Call
from tests.integration.patient import INTERNAL, bypass_the_tunnel_by_port, open_a_side_door
from tests.lab import consistently, eventually, node

PATIENCE = 60


def gauges(sidecar):
    """Those that are not 0, by their reason."""
    return {
        sample.labels.get("reason", "reachable"): sample.value
        for sample in sidecar.metrics().samples
        if sample.name in ("kubeletdnat_nodes_reachable", "kubeletdnat_nodes_unreachable") and sample.value
    }


def count_connects(pod):
    pod.nft(
        "table ip lab_count { counter connects { }; chain leaving { type filter hook output priority 0; "
        "tcp dport 10250 tcp flags == syn counter name connects; }; }\n"
    )
    return lambda: int(re.search(r"packets (\d+)", pod.nft("list counter ip lab_count connects\n"))[1])


def test_the_gauges_follow_the_path(lab, topology, pod, api, flags):
    topology.add_node("worker", INTERNAL)
    topology.add_node("not-ready", "10.1.1.12", ready=False)
    sidecar = pod.sidecar(*flags, "--probe-period", "100ms").wait_ready()

    def becomes(expected):
        eventually(lambda: gauges(sidecar), PATIENCE, equals=expected)

    becomes({"reachable": 1})
    topology.listeners.unlisten(10250)
    becomes({"refused": 1})
    topology.listeners.listen(10250)
    becomes({"reachable": 1})
    topology.gateway.forward(False)
    becomes({"no-answer": 1})

    # The tunnel is still dead, but now the kubelet's address answers.
    open_a_side_door(lab, topology)
    bypass_the_tunnel_by_port(pod)
    assert pod.ask(INTERNAL) == "side door"
    becomes({"wrong-path": 1})
    assert (sidecar.get("/readyz")[0], sidecar.get("/healthz")[0]) == (200, 200)

    records = sidecar.logs(msg="probe result changed")
    assert [record["result"] for record in records] == ["refused", "reached", "no-answer", "wrong-path"], (
        records
    )
    assert "answers, but by the wrong path" in records[-1]["detail"]

    api.delete_node("worker")
    becomes({})


def test_it_keeps_its_pace_however_short_the_period(topology, pod, api, flags):
    addresses = [f"10.1.1.{number}" for number in range(1, 31)]
    topology.old_gateway.add(*addresses)
    api.add_nodes(node(f"node-{number}", address) for number, address in enumerate(addresses))
    connects = count_connects(pod)
    sidecar = pod.sidecar(*flags, "--probe-period", "1ms").wait_ready()
    eventually(lambda: gauges(sidecar), PATIENCE, equals={"reachable": 30})

    # A slow machine can only lower the rate.
    began, before = time.monotonic(), connects()
    eventually(lambda: connects() > before + 20, PATIENCE)
    assert connects() - before <= CONNECTS_PER_SECOND * (time.monotonic() - began) + 2


def test_it_is_off_by_default(topology, pod, flags):
    topology.add_node("worker", INTERNAL)
    connects = count_connects(pod)
    sidecar = pod.sidecar(*flags).wait_ready()
    consistently(lambda: connects() == 0)
    assert "kubeletdnat_nodes_reachable" not in sidecar.metrics()
    assert (pod.ask(INTERNAL), connects()) == ("worker", 1)


def test_a_reset_after_the_handshake_still_counts_as_reached(host):
    kubelet = parse_destination("127.0.0.1:10250")
    with host.enter(), contextlib.closing(Netlink()) as netlink:
        with host.socket() as listener:
            listener.bind(("127.0.0.1", 10250))
            listener.listen()
            attempt = Attempt(Call("worker", kubelet, kubelet.address, None))
            assert select.select([listener], [], [], PATIENCE)[0]
        # Closing the listener has reset the connection that it never accepted.
        assert attempt.wait(PATIENCE)
        assert attempt.finish(netlink, Conntrack()).verdict == "reached"


def test_the_path_is_not_up_before_anything_has_been_tried(topology, pod, api, flags):
    topology.add_node("worker", INTERNAL)
    topology.seed.ip(f"route replace prohibit {api.address}")
    sidecar = pod.sidecar(*flags, "--probe-period", "1h")
    sidecar.process.wait_until(lambda: sidecar.logs(msg="chose a backend"))
    assert sidecar.metrics()["kubeletdnat_path_up"] == 0

    topology.seed.ip(f"route replace {api.address} dev api0")
    eventually(lambda: sidecar.metrics()["kubeletdnat_path_up"], PATIENCE, equals=1)
    assert not sidecar.logs(msg="nodes answer the probe again")
