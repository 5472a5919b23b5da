"""Replicas behind one balanced UDP port, and gateways behind NAT: being found, failover and leaving."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.integration.streams import is_reset
from tests.lab import LAYOUTS, consistently, eventually, find
from tests.lab.callers import Callers
from tests.lab.gateways import PODS, Gateways
from tests.lab.mesh import PATIENCE

FAILOVERS = "kubeletdnat_gateway_failovers_total"
ROUND_TRIP = "kubeletdnat_gateway_round_trip_seconds"


@pytest.mark.parametrize("backend", LAYOUTS)
def test_three_replicas_reach_everything_and_outlive_a_gateway(lab, api, backend, streams):
    world = Gateways.of(lab, api, (4, 6), replicas=3)
    world.start("--backend", backend)
    lost = world.in_use_by(world.replicas[0])
    (survivor,) = set(world.gateways) - {lost}
    users = [replica for replica in world.replicas if world.in_use_by(replica) is lost]
    opened = {replica: streams(world, replica) for replica in world.replicas}

    lost.set_cable("down")
    for replica in world.replicas:
        assert all(is_reset(each) if replica in users else each.echoes() for each in opened[replica])
        eventually(lambda one=replica: one.agent.metrics()[FAILOVERS], equals=replica in users)
    assert world.unreached() == []

    lost.set_cable("up")
    world.wait_connected()
    assert {world.in_use_by(replica) for replica in world.replicas} == {survivor}
    assert [each.agent.logs(level="error") for each in world.replicas + world.gateways] == [[]] * 5
    for machine in (*world.replicas, survivor):
        assert not machine.agent.metrics()["kubeletdnat_drift_repairs_total"]
    for machine in (world.replicas[0], survivor):
        machine.command("plan", "--backend", backend, "--exit-code")
        machine.agent.kill()
        machine.command("cleanup")
        assert (machine.host.netfilter(), machine.host.ip("route show proto 107")) == ({}, "")


def test_failover_and_a_new_flow_need_no_api_server(lab, private_api, streams):
    world = Gateways.of(lab, private_api, replicas=2)
    world.start()
    replica = world.replicas[0]
    lost, (stream, *_) = world.in_use_by(replica), streams(world, replica)
    seed_pod = lab.host("seed-pod")
    world.seed.plug(seed_pod, 99)
    with seed_pod.stream(replica.address) as callers_stream:
        private_api.stop()
        world.remove(lost)
        assert is_reset(stream)
        assert callers_stream.echoes()
    eventually(world.unreached, equals=[])

    # The balancer and the NAT forget their flows. The streams pause, and go on.
    opened = [each for one in world.replicas for each in streams(world, one)]
    for router in (world.balancer.host, world.router):
        router.run("conntrack", "--delete", "--proto", "udp")
    assert all(each.echoes(timeout=PATIENCE) for each in opened)
    assert replica.agent.metrics()[FAILOVERS] == 1


def test_a_connect_that_begins_before_the_replica_is_found_succeeds(lab, api):
    world = Gateways.of(lab, api, replicas=2)
    early, late = world.replicas
    world.balancer.serve([early.address])
    for agent in [machine.start() for machine in (*world.gateways, early)]:
        agent.wait_ready()
    late.start().process.wait_until(lambda: late.agent.logs(msg="chose a gateway"))
    with ThreadPoolExecutor(1) as thread:
        answer = thread.submit(late.host.ask, world.workers[0].address, timeout=PATIENCE)
        eventually(lambda: late.agent.metrics()["kubeletdnat_gateway_unreached"])
        assert not answer.done()
        world.balancer.serve([early.address, late.address])
        assert answer.result() == "worker"
    assert late.agent.metrics()[FAILOVERS] == 0


def test_no_stream_notices_a_killed_controller_at_either_end(lab, api, streams):
    world = Gateways.of(lab, api)
    world.start()
    (replica,) = world.replicas
    gateway = world.in_use_by(replica)
    with Callers([(host, to, 10250) for host, to, _ in world.paths(replica)], timeout=5) as callers:
        gateway.agent.kill()
        consistently(lambda: world.answering(replica) == 2, 1.5)
        gateway.record_wg()
        writes = gateway.wg_writes(), gateway.host.writes()
        gateway.start().wait_ready()
        assert (gateway.wg_writes(), gateway.host.writes()) == writes

        replica.agent.kill()
        replica.record_wg()
        writes = replica.wg_writes(), replica.host.writes()
        replica.start().wait_ready()
        world.wait_connected()
        assert (replica.wg_writes(), replica.host.writes()) == writes
        assert not replica.agent.logs(msg="updated routes")
        assert callers.losses() == []
    assert world.in_use_by(replica) is gateway

    # With no traffic and no checks, the gateway doubts its flow, and finds it good.
    opened = streams(world, replica)
    replica.agent.kill()
    eventually(lambda: gateway.agent.logs(msg="found a replica", tries=1))
    assert all(stream.echoes() for stream in opened)


def test_our_own_silence_is_no_failover_and_a_dead_wireguard_go_is_replaced(lab, api, streams):
    world = Gateways.of(lab, api)
    world.start()
    (replica,) = world.replicas
    # It could not fail over before the standby has its lane.
    eventually(lambda: all(len(prefixes) > 1 for prefixes in replica.allowed().values()))
    gateway, opened = world.in_use_by(replica), streams(world, replica)
    assert ROUND_TRIP in replica.agent.metrics()
    replica.signal_helper("STOP")
    # This one follows the verdicts even if a round waits for wireguard-go, so the silence stays short.
    eventually(lambda: ROUND_TRIP not in replica.agent.metrics())
    replica.signal_helper("CONT")
    world.wait_connected()
    assert world.in_use_by(replica) is gateway
    assert all(each.echoes() for each in opened)

    ports = [each.socket.getsockname()[1] for each in opened]
    for machine in (replica, gateway):
        dead = machine.helpers()
        machine.signal_helper("KILL")
        eventually(lambda one=machine, old=dead: set(one.helpers()) - set(old))
        world.wait_connected()
        if machine is replica:
            # Without its record, an open connection would hang, and its last packets would go to the seed.
            tracked = replica.host.run("conntrack", "--dump").stdout
            assert all(f"sport={port} " in tracked for port in ports)


def test_no_gateway_counts_as_answering_while_a_hung_wireguard_go_holds_up_the_round(lab, api):
    world = Gateways.of(lab, api)
    world.start()
    (replica,) = world.replicas
    replica.signal_helper("STOP")
    replica.host.ip("address add 127.0.0.2/32 dev lo")  # the round then asks wireguard-go, and waits 10 s
    eventually(lambda: world.answering(replica), equals=0, timeout=8)
    replica.signal_helper("CONT")
    world.wait_connected()
    assert world.unreached() == []


def test_a_node_with_an_agent_is_reached_directly_and_the_rest_by_a_gateway(lab, api, streams):
    world = Gateways.of(lab, api, (4, 6), replicas=3, gateways=1, remote=False)
    (plain,), (gateway,) = world.workers, world.gateways
    meshed = world.add_worker("meshed")
    world.start()
    replica = world.replicas[0]
    assert replica.agent.metrics().value("kubeletdnat_nodes", state="programmed") == 2
    to_plain, to_meshed = (each := streams(world, replica))[:6], each[6:10]

    meshed.start().wait_ready()
    assert all(map(is_reset, to_meshed))
    assert all(stream.echoes() for stream in to_plain)
    for one in world.replicas:
        for addresses in (meshed.addresses, meshed.pod_addresses):
            sources = [one.host.call(address, timeout=PATIENCE).source for address in addresses]
            assert sources == one.tunnel_addresses()
        assert [one.host.call(address).source for address in plain.addresses] == gateway.addresses
    assert gateway.key not in meshed.peers()


@pytest.mark.parametrize("backend", LAYOUTS)
def test_the_gateway_forwards_only_what_is_listed_and_only_once_it_can(lab, api, backend):
    world = Gateways.of(lab, api, (4, 6), gateways=1, remote=False)  # IPv6 needs a writable /proc/sys
    (replica,), (gateway,), (worker,) = world.replicas, world.gateways, world.workers
    stranger = lab.host("stranger")
    world.cluster.plug(stranger, 99)
    lab.listeners(stranger, "stranger")
    address = world.cluster.addresses(99)[0]
    gateway.host.run("mount", "-n", "--bind", "-o", "ro", "/proc/sys", "/proc/sys")
    replica.start("--route", f"{address}/32").wait_ready()
    agent = gateway.start("--backend", backend)
    eventually(lambda: agent.logs(level="error", step="forwarding"))
    assert (agent.ready(), world.gateway_leases()) == (False, {})

    gateway.host.forward()
    world.wait_connected()
    assert gateway.host.ask(address) == "stranger"
    assert replica.host.ask(address) is None
    # Nor does anything get in, from the gateway or through it.
    inside, _ = replica.tunnel_addresses()
    worker.host.ip(f"route add {inside} via {gateway.address}")
    assert [caller.ask(inside) for caller in (gateway.host, worker.host)] == [None, None]


def test_a_stream_that_opens_on_the_old_gateway_while_allowed_ips_move_is_reset_and_later_ones_live(lab, api):
    world = Gateways.of(lab, api, remote=False)
    world.start()
    (replica,), address = world.replicas, world.workers[0].pod_address
    old, heir, folder = world.in_use_by(replica), world.standby_of(replica), replica.host.directory
    # It waits on both sides of the write.
    replica.host.shim(
        "wg",
        f"""
        hold() {{ touch {folder}/$1; for _ in $(seq 300); do [ ! -e {folder}/$1 ] || sleep 0.05; done; }}
        [ "$1" = addconf ] || exec {find("wg")} "$@"
        input=$(cat)
        write() {{ echo "$input" | {find("wg")} "$@"; }}
        echo "$input" | sed -n '\\|={heir.key}|,/Peer/p' | grep -qF {PODS[0]} && mkdir {folder}/once ||
            {{ write "$@"; exit; }}
        hold before; write "$@"; hold after
        """,
    )
    old.set_cable("down")
    eventually((folder / "before").exists, PATIENCE)
    old.set_cable("up")
    with replica.host.stream(address, timeout=10) as stranded:
        (folder / "before").unlink()
        eventually((folder / "after").exists)
        with replica.host.stream(address, timeout=10) as later:
            (folder / "after").unlink()
            consistently(later.echoes, 3)
        assert is_reset(stranded)
