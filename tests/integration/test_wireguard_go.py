"""Which link is in use, and the limits under which wireguard-go runs."""

import json
import os
import socket

import pytest

from tests.lab import debian13, eventually
from tests.lab.gateways import Gateways
from tests.lab.mesh import INTERFACE, PATIENCE, Mesh

DEBIAN_12 = "/usr/bin/wireguard-go"
DEBIAN_13 = debian13.ROOT / "usr/bin/wireguard-go"


def interface_step(machine):
    report = json.loads(machine.command("doctor", "-o", "json", check=False))
    return next(step for step in report["steps"] if step["step"] == "interface")


def limits(machine):
    (pid,) = machine.helpers()
    variables = machine.host.file(f"/proc/{pid}/environ").read_text().split("\0")
    return {variable for variable in variables if variable.startswith("GO")}


@pytest.fixture
def needs_wireguard_go(host):
    if host.run("ip", "link", "add", "trial", "type", "wireguard", check=False).returncode == 0:
        pytest.skip("this kernel has WireGuard, so wireguard-go never runs")


def test_doctor_names_the_link_and_warns_of_an_old_wireguard_go_that_still_works(
    needs_wireguard_go, lab, api
):
    world = Gateways.of(lab, api, gateways=1)
    (replica,), (gateway,) = world.replicas, world.gateways
    gateway.host.shim("wireguard-go", f'exec {DEBIAN_12} "$@"')
    world.start()

    current, old = interface_step(replica), interface_step(gateway)
    assert (current["state"], old["state"]) == ("ok", "warning")
    assert current["detail"].startswith(INTERFACE)
    assert current["detail"].endswith("on wireguard-go")
    assert "an old wireguard-go" in old["detail"]


def mixed_endpoints(lab, api, program=None):
    """IPv6 nodes, and a replica at an IPv4 endpoint. It joins last, so that the nodes have shaken hands."""
    mesh = Mesh(lab, api, families=(6,))
    workers = [mesh.add_worker(name) for name in ("sender", "left", "right")]
    if program:
        workers[0].host.shim("wireguard-go", f'exec {program} "$@"')
    for worker in workers:
        worker.start(env={"GOMAXPROCS": 1})  # each core has its own pool of addresses
    mesh.wait_connected()
    assert interface_step(workers[0])["state"] == "ok"
    replica = mesh.add_replica("replica")
    replica.host.ip(f"address delete {replica.address}/64 dev eth0")  # or it would call over IPv6
    replica.start().wait_ready()
    eventually(lambda: replica.host.ask(workers[0].address), PATIENCE, equals="sender")
    return mesh


def datagrams_arrive(mesh, timeout):
    """To each of two nodes in turn, just after an answer to the replica. TCP would hide a loss."""
    sender, *others = mesh.workers
    for other in others * 5:
        kind = socket.AF_INET6, socket.SOCK_DGRAM
        with sender.pod.socket(*kind) as near, other.pod.socket(*kind) as far:
            far.bind((other.pod_address, 0))
            far.settimeout(timeout)
            assert mesh.replicas[0].host.ask(sender.address, timeout=10) == "sender"
            near.sendto(b"once", far.getsockname())
            try:
                far.recv(4)
            except TimeoutError:
                return False
    return True


def test_the_images_wireguard_go_serves_endpoints_of_both_families(needs_wireguard_go, lab, api):
    mesh = mixed_endpoints(lab, api)
    assert datagrams_arrive(mesh, timeout=10)
    assert interface_step(mesh.workers[0])["state"] == "ok"


def test_debian_13s_loses_packets_there_and_doctor_says_why(needs_wireguard_go, lab, api):
    mesh = mixed_endpoints(lab, api, DEBIAN_13)
    assert not datagrams_arrive(mesh, timeout=1)
    step = interface_step(mesh.workers[0])
    assert (step["state"], "loses packets to IPv6 peers" in step["detail"]) == ("broken", True)


def test_wireguard_go_has_limits_that_the_environment_overrides(needs_wireguard_go, lab, api):
    world = Gateways.of(lab, api, gateways=1)
    (replica,), (gateway,), (node,) = world.replicas, world.gateways, world.workers
    started = replica.start(), node.start(), gateway.start(env={"GOMEMLIMIT": "1GiB", "GOMAXPROCS": "4"})
    for agent in started:
        agent.wait_ready()

    assert limits(replica) == {"GOGC=25", "GOMEMLIMIT=", "GOMAXPROCS=1"}
    assert limits(node) == {"GOGC=25", "GOMEMLIMIT=", "GOMAXPROCS="}
    assert limits(gateway) == {"GOGC=25", "GOMEMLIMIT=1GiB", "GOMAXPROCS=4"}
    assert "SCHED_BATCH" in replica.host.run("chrt", "--pid", *replica.helpers()).stdout
    assert os.sched_getscheduler(replica.agent.pid) == os.SCHED_OTHER
