"""A failover changes the lane of new connections, and leaves the open ones where they are."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.integration.streams import is_reset
from tests.lab import LAYOUTS, consistently, eventually, find
from tests.lab.gateways import Gateways
from tests.lab.mesh import PATIENCE

FAILOVERS = "kubeletdnat_gateway_failovers_total"


def carriers(world, replica):
    """Of new connections to each node address, and by the node's view."""
    return {world.carrier(replica, address, 2) for each in world.workers for address in each.addresses}


@pytest.mark.parametrize("backend", LAYOUTS)
def test_streams_outlive_a_blink_while_new_connections_take_the_other_lane(lab, api, backend, streams):
    world = Gateways.of(lab, api, (4, 6))
    world.common_flags = ["--remote-network", "private"]  # which holds the access networks too
    world.start("--backend", backend)
    (replica,), opened = world.replicas, []
    lanes = []
    for _ in range(2):
        old, new = world.in_use_by(replica), world.standby_of(replica)
        opened += streams(world, replica)
        old.set_cable("down")
        eventually(lambda: carriers(world, replica), equals={new})
        assert world.unreached() == []
        old.set_cable("up")
        assert all(each.echoes(timeout=PATIENCE) for each in opened)
        world.wait_connected()
        lanes.append(replica.agent.metrics().value("kubeletdnat_gateway_lane", holder=new.name))
        if lanes[-1] == 1:
            check_lane_1(world, backend)
    assert sorted(lanes) == [0, 1]
    assert not replica.agent.logs(msg="a gateway misses what another reaches")
    assert all(each.echoes() for each in opened)
    for machine in (replica, *world.gateways):
        assert not machine.agent.logs(level="error")
        assert not machine.agent.metrics()["kubeletdnat_drift_repairs_total"]


def check_lane_1(world, backend):
    """The commands, a new node and a restart all take it for what it is."""
    (replica,), flags = world.replicas, ("--backend", backend)
    world.add_worker("newcomer")
    eventually(world.unreached, equals=[])
    rules = replica.host.netfilter()[backend]
    assert all(twin in rules for twin in ("244.254.", "245.96.0.0/12", "fa00:", "fb00:96::/108"))

    plan = json.loads(replica.command("plan", *flags, "--exit-code", "--output=json"))
    assert [(each["lane"], each["open"]) for each in plan["lanes"]] == [(0, False), (1, True)]
    status = json.loads(replica.command("status", *flags, "--output=json"))
    assert sorted((each["inUse"], each["lanes"], each["draining"]) for each in status["gateways"]) == [
        (False, [0], True),
        (True, [1], False),
    ]
    assert all(each["programmed"] for each in status["nodes"] + status["remoteNetworks"])
    assert "No step is broken" in (said := replica.command("doctor", *flags))
    assert "on lane 1" in " ".join(said.split())
    assert "does not get through" not in " ".join(said.split())

    replica.agent.kill()
    replica.record_wg()
    writes = replica.wg_writes(), replica.host.writes()
    replica.start(*flags).wait_ready()
    world.wait_connected()
    assert (replica.wg_writes(), replica.host.writes()) == writes


def test_streams_outlive_a_balancer_that_forgets_one_flow_or_all(lab, api, streams):
    world = Gateways.of(lab, api, replicas=3)
    world.start()
    opened = []
    for replica in (world.replicas[0], None, world.replicas[1]):
        opened += [each for one in world.replicas for each in streams(world, one)]
        world.forget_flows(replica)
        assert all(each.echoes(timeout=PATIENCE) for each in opened)
        world.wait_connected()


def test_a_pooled_connection_does_not_wait_for_a_silent_gateway_and_a_download_does(lab, api):
    world = Gateways.of(lab, api)
    world.start()
    (replica,), (worker,) = world.replicas, world.workers
    with worker.pod.socket() as server:
        server.bind(("", 8443))
        server.listen()
        (download, source), (pooled, webhook), (shared, _) = pairs = [
            (replica.host.dial(world.services(worker)[0], 8443), server.accept()[0]) for _ in range(3)
        ]
    for client, other_end in pairs:
        client.send(b"?")
        other_end.send(other_end.recv(1))
        client.recv(1)
    time.sleep(2.2)  # longer than the answer to a request takes
    source.send(b"more")
    assert download.recv(4) == b"more"
    old = world.in_use_by(replica)
    old.set_cable("down")
    shared.send(b"?")

    with pytest.raises(ConnectionAbortedError):
        pooled.recv(1)
    # As HTTP/2 does, it goes on sending requests behind the one that waits.
    with pytest.raises(ConnectionAbortedError):
        consistently(lambda: shared.send(b"?"), 5)
    old.set_cable("up")
    source.send(b"last")
    download.settimeout(PATIENCE)
    assert download.recv(4) == b"last"
    for each in (*sum(pairs, ()), webhook):
        each.close()


def test_a_download_that_fills_a_deep_queue_ends(lab, api):
    """With `--route`, whose streams a mistaken verdict would reset."""
    world = Gateways.of(lab, api, remote=False)
    world.start()
    (replica,), (worker,), size = world.replicas, world.workers, 1_200_000
    slow = world.in_use_by(replica)
    slow.host.sh("tc qdisc add dev eth0 root tbf rate 2mbit burst 10k latency 4s")
    with worker.pod.socket() as server, ThreadPoolExecutor(1) as thread:
        server.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")  # it fills any queue
        server.bind(("", 8443))
        server.listen()
        with replica.host.dial(worker.pod_address, 8443, PATIENCE) as client, server.accept()[0] as source:
            thread.submit(source.sendall, bytes(size))
            with client.makefile("rb") as reader:
                assert len(reader.read(size)) == size
    assert replica.agent.metrics()[FAILOVERS] == 1, "the checks were never late"
    assert not replica.agent.logs(msg="a gateway has gone silent")


@pytest.mark.parametrize("hindrance", ["a tool hangs", "the lock is held"])
def test_a_failover_does_not_wait_for_the_rules(lab, api, hindrance, streams):
    world = Gateways.of(lab, api)
    (replica,), hold = world.replicas, world.replicas[0].host.directory / "hold"
    wait = f"for _ in $(seq 300); do [ ! -e {hold} ] || sleep 0.05; done"
    replica.host.shim("iptables-nft-restore", f'{wait}; exec {find("iptables-nft-restore")} "$@"')
    world.start("--backend", "iptables-nft")
    old, new, (stream, *_) = world.in_use_by(replica), world.standby_of(replica), streams(world, replica)

    def fail_over():
        writes = replica.host.writes()
        old.set_cable("down")
        eventually(lambda: world.carrier(replica), equals=new)
        assert world.unreached() == []
        assert (replica.host.writes(), is_reset(stream)) == (writes, True)

    if hindrance == "a tool hangs":
        hold.touch()
        fail_over()
        hold.unlink()
    else:
        with replica.host.writers_lock():
            fail_over()
    old.set_cable("up")
    world.wait_connected()
    # It has both lanes, until the old one is free for a standby again.
    eventually(
        lambda: any(
            "250.96.0.0/12" in each or "245.96.0.0/12" in each for each in [replica.allowed()[old.key]]
        ),
        20,
    )
    assert carriers(world, replica) == {new}


def test_a_seed_that_uses_the_twins_range_keeps_it_and_fails_over_on_one_lane(lab, api, streams):
    world = Gateways.of(lab, api)
    (replica,) = world.replicas
    replica.host.ip("address add 245.7.0.2/24 dev eth0")
    world.start()
    assert "244.254." not in replica.host.ip("route show proto 107")
    assert "the seed uses 245.7.0.2" in " ".join(replica.command("doctor").split())
    old, new, (stream, *_) = world.in_use_by(replica), world.standby_of(replica), streams(world, replica)
    old.set_cable("down")
    assert is_reset(stream)
    assert (carriers(world, replica), replica.agent.logs(level="error")) == ({new}, [])


def test_reconcile_fails_over_and_leaves_no_stream_hanging(lab, api, streams):
    world = Gateways.of(lab, api)
    world.start()
    (replica,) = world.replicas
    old, new, (stream, *_) = world.in_use_by(replica), world.standby_of(replica), streams(world, replica)
    replica.agent.kill()
    old.set_cable("down")
    assert replica.host.kubeletdnat("plan", *replica.flags, "--exit-code", check=False).returncode == 3
    replica.command("reconcile")
    assert (carriers(world, replica), is_reset(stream)) == ({new}, True)
    replica.command("plan", "--exit-code")
