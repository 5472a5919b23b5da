"""The egress socket behind a VPN: where it leads, what it refuses, and what it survives."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from tests.lab import KUBELET_PORT, consistently, eventually
from tests.lab.egress import SOCKET, EgressSocket, read_status, request
from tests.lab.nodes import addresses
from tests.lab.product import Sidecar

NODE, PUBLIC = "10.1.1.11", "192.0.2.101"
PRIVATE = ["--remote-network", "private"]


@pytest.fixture
def egress(topology, flags):
    """With one node, and a gateway that is ready. `start` starts the sidecar."""
    topology.add_node("worker", NODE, PUBLIC)
    gateway = topology.gateway.sidecar(*flags, *PRIVATE, "--role=gateway")
    egress = EgressSocket(pod := topology.control_plane)

    def start(*more, under=()):
        process = pod.spawn(*under, pod.program(), "run", *flags, *egress.flags, *more, name="kubeletdnat")
        egress.sidecar = Sidecar(pod, process, 8090).wait_ready()
        gateway.wait_ready()
        return egress

    egress.start = start
    return egress


def count(egress, name, **labels):
    return egress.sidecar.metrics().value(f"kubeletdnat_egress_{name}", **labels)


def test_it_leads_to_any_port_of_any_address_or_name_of_a_node_and_no_rule_captures(topology, api, egress):
    topology.serve("pod", "10.244.1.2", port=8080)
    topology.listeners.listen(80)
    more = [{"type": "InternalDNS", "address": "ip-10-1-1-11.internal"}]
    api.set_status("worker", addresses=addresses("worker", [NODE, "fd00:1::11"], PUBLIC) + more)
    egress.start()

    # The first waits until the relay has the Nodes. Until then the second would go by its remote network.
    names = PUBLIC, NODE, "fd00:1::11", "worker", "Worker.", "ip-10-1-1-11.internal"
    for name in names:
        assert (egress.ask(name, timeout=5), egress.ask(name, 80, timeout=5)) == ("worker", "worker"), name
    assert egress.ask("10.244.1.2", 8080, timeout=5) == "pod"
    pod = topology.control_plane
    assert (pod.ask(NODE), pod.ask(PUBLIC), pod.ask("10.244.1.2", 8080)) == (None, None, None)
    assert count(egress, "dials_total", result="connected") == 2 * len(names) + 1
    assert count(egress, "dials_total", target="kubelet") == len(names) - 1
    assert count(egress, "dial_seconds_count") == 2 * len(names) + 1
    eventually(lambda: count(egress, "streams"), equals=0)

    api.delete_node("worker")
    eventually(lambda: egress.refusal(PUBLIC, KUBELET_PORT).startswith("403 kubeletdnat: that is no Node's"))
    assert egress.refusal("worker", KUBELET_PORT).endswith("neither an IP address nor the name of a Node")
    assert egress.refusal("10.244.1.2", 81) == "502 kubeletdnat: connection refused"


def test_a_clashs_loser_outside_the_remote_networks_is_refused_with_its_problem(topology, api, egress):
    topology.add_node("younger", "203.0.1.11")
    egress.start()
    assert "nothing leads to the Node younger: clash" in egress.refusal("203.0.1.11", KUBELET_PORT)
    assert egress.ask(NODE, timeout=5) == "worker"


def test_a_bad_long_or_slow_request_is_refused_and_disturbs_no_other(egress):
    egress.start()
    bad = {
        b"GET /healthz HTTP/1.1\r\n\r\n": "this socket takes CONNECT",
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n": "this socket takes CONNECT",
        b"CONNECT worker HTTP/1.1\r\n\r\n": "the target is not HOST:PORT",
        b"CONNECT worker:70000 HTTP/1.1\r\n\r\n": "the target is not HOST:PORT",
        b"\0" * 5000: "longer than 4096 bytes",
        request(NODE, KUBELET_PORT)[:-2] + b"A: b\r\n" * 1000: "longer than 4096 bytes",
        request(NODE, KUBELET_PORT)[:-2]: "no whole request came in 2 s",
    }
    with egress.stream(NODE, timeout=5) as stream:
        for data, reason in bad.items():
            with egress.connect() as connection:
                connection.sendall(data)
                assert (status := read_status(connection)).startswith("400 "), data
                assert reason in status
            assert stream.echoes()

        with ExitStack() as stack:
            idle = [stack.enter_context(egress.connect()) for _ in range(400)]
            assert egress.ask(NODE, timeout=5) == "worker"
            assert {read_status(each)[:3] for each in idle} == {"400"}
        assert stream.echoes()
    assert count(egress, "dials_total", result="bad-request") == len(bad) + 400


def test_a_call_past_the_limit_is_refused_until_another_ends(egress):
    egress.start(under=["prlimit", "--nofile=592"])
    with ExitStack() as stack:
        streams = [stack.enter_context(egress.stream(NODE, timeout=5)) for _ in range(20)]
        assert egress.refusal(NODE, KUBELET_PORT).endswith("20 connections are open, which is the limit")
        assert count(egress, "dials_total", result="too-many") == 1
        assert all(stream.echoes() for stream in streams)
        streams[0].close()
        eventually(lambda: egress.ask(NODE), equals="worker")


def test_a_stalled_stream_holds_up_no_other_loses_no_byte_and_ends_with_its_caller(egress):
    egress.start()
    data = os.urandom(1_000_003) * 200  # each of four receive buffers can grow to 32 MiB
    with egress.stream(NODE, timeout=5) as stalled, egress.stream(NODE, timeout=5) as abandoned:
        sent = [fill(each.socket, data) for each in (stalled, abandoned)]
        assert max(sent) < len(data)
        abandoned.close()
        with egress.stream(NODE, timeout=5) as other:
            assert other.echoes(4 << 20)

        # The listener echoes to the end, and so shows that it was told of ours.
        stalled.socket.settimeout(30)
        stalled.socket.shutdown(socket.SHUT_WR)
        with stalled.socket.makefile("rb") as echo:
            assert echo.read() == data[: sent[0]]
    eventually(lambda: count(egress, "streams"), 20, equals=0)


def fill(connection, data):
    """Returns how much it took before every buffer on the way there and back was full."""
    sent = 0
    connection.settimeout(1)
    with suppress(TimeoutError):
        while sent < len(data):
            sent += connection.send(data[sent : sent + 65536])
    return sent


def test_a_call_waits_for_a_tunnel_that_is_down_and_is_told_why_it_failed(topology, egress):
    egress.start()
    topology.tunnel.down()
    assert egress.refusal(NODE, KUBELET_PORT).endswith("in 8 s: the interface tun0 is down")
    assert topology.control_plane.kubeletdnat("doctor", check=False).returncode == 1
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(egress.ask, NODE, timeout=15)
        consistently(lambda: not waiting.done(), 0.3)
        topology.tunnel.up()
        assert waiting.result() == "worker"
    assert topology.leaked() == 0


def test_a_dead_relay_or_a_deleted_socket_is_replaced_and_the_relay_ends_with_the_sidecar(topology, egress):
    egress.start()
    pod, (relay,) = topology.control_plane, egress.relays()
    pod.sh(f"kill -KILL {relay}")
    assert egress.ask(NODE, timeout=15) == "worker"  # it queues meanwhile
    assert egress.sidecar.metrics().value("kubeletdnat_failures_total", step="relay") == 1

    pod.file(SOCKET).unlink()
    assert count(egress, "up") == 0
    assert "Broken at socket" in pod.kubeletdnat("doctor", check=False).stdout
    eventually(lambda: egress.ask(NODE), 30, equals="worker")

    egress.sidecar.kill()
    eventually(egress.relays, equals=[])
    assert egress.start().ask(NODE, timeout=5) == "worker"


def test_a_path_that_is_taken_is_refused_and_left_alone(topology, flags, egress):
    egress.start()
    pod, other = topology.control_plane, [*flags, "--metrics-address=0", "--egress-socket"]
    (file := pod.directory / "file").write_text("mine")
    for path, reason in (
        (SOCKET, "another program serves"),
        (file, "is no socket"),
        (file / "a", "cannot listen"),
    ):
        result = pod.kubeletdnat("run", *other, path, check=False)
        assert (result.returncode, reason in result.stderr) == (2, True), result.stderr
    assert (file.read_text(), egress.ask(NODE, timeout=5)) == ("mine", "worker")


def test_it_is_healthy_and_listens_before_its_kubeconfig_is_there(topology, api, egress, flags):
    pod = topology.control_plane
    late = pod.directory / "late"
    sidecar = pod.sidecar(*flags, *egress.flags, "--kubeconfig", late)
    sidecar.process.wait_for_output("waiting for the kubeconfig")
    assert (sidecar.get("/healthz")[0], sidecar.ready()) == (200, False)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(egress.ask, PUBLIC, timeout=15)
        consistently(lambda: not waiting.done(), 0.3)
        late.symlink_to(flags[1])
        assert waiting.result() == "worker"
