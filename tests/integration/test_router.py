"""One UDP address for every tenant, with real WireGuard at both ends."""

import json
import os
import socket
import time
from functools import partial

import pytest

from tests.lab import consistently, eventually
from tests.lab.handshake import is_answered
from tests.lab.mesh import INTERFACE, PATIENCE, made_up_key
from tests.lab.release import OLD
from tests.lab.routed import RoutedSeed, handshake_for

# Rekeying takes two minutes, so CI forces one. Set this to wait for WireGuard's own.
DEAD_SECONDS = int(os.environ.get("ROUTER_DEAD_SECONDS", 0))


@pytest.fixture
def seed(lab, api):
    return RoutedSeed(lab, api)


def started(seed, *names, **counts):
    tenants = [seed.add_tenant(name, **counts) for name in names]
    machines = [*seed.routers, *(each for tenant in tenants for each in tenant.gateways + tenant.replicas)]
    for agent in [machine.start() for machine in machines]:
        agent.wait_ready()
    for tenant in tenants:
        tenant.wait_connected()
    return tenants


def doctor(router):
    report = json.loads(router.command("doctor", "-o", "json", check=False))
    return report["broken"]


def pods(router):
    return {each["name"]: each for each in json.loads(router.command("status", "-o", "json"))["pods"]}


def test_tenants_with_the_same_addresses_share_one_port_behind_any_balancer(lab, api, streams):
    seed = RoutedSeed(lab, api, routers=2)
    one, other = tenants = started(seed, "one", "other", replicas=2)
    assert one.workers[0].address == other.workers[0].address
    assert one.workers[0].name != other.workers[0].name
    opened = [each for tenant in tenants for replica in tenant.replicas for each in streams(tenant, replica)]

    def reconnects():
        seed.forget_flows()
        for router in seed.routers:
            router.host.run("conntrack", "--flush")
        assert all(stream.echoes(timeout=20) for stream in opened)
        assert one.unreached() == other.unreached() == []

    seed.balance(affinity=True)
    reconnects()
    # A NodePort also hides the callers' addresses.
    seed.balancer.host.nft("add rule ip lab_nat leaving ct status dnat masquerade fully-random\n")
    seed.balance()
    reconnects()
    assert all("198.51.100." not in flow for router in seed.routers for flow in router.flows())


def test_a_gateway_gets_nothing_from_another_tenants_replica_or_from_the_router(seed):
    one, other = started(seed, "one", "other")
    (gateway,), (own,), (victim,) = one.gateways, one.replicas, other.replicas
    host, port = seed.balancer.endpoint.split(":")
    call = partial(is_answered, gateway.host, gateway.wg("show", INTERFACE, "private-key"))
    eventually(lambda: call(own.key, (host, int(port))))
    consistently(lambda: not call(victim.key, (host, int(port))))
    assert any(victim.address in flow and "UNREPLIED" in flow for flow in seed.routers[0].flows())
    assert gateway.known_key not in victim.peers()
    assert [gateway.host.ask(address) for address in (victim.address, *victim.tunnel_addresses())] == [
        None
    ] * 2

    with gateway.host.socket(socket.AF_INET, socket.SOCK_DGRAM) as udp:
        udp.connect((host, int(port)))  # so that an ICMP error would show
        udp.settimeout(0.3)
        for packet in (b"", b"hello", b"\4\0\0\0" + bytes(144), handshake_for(made_up_key("nobody"))):
            udp.send(packet)
        with pytest.raises(TimeoutError):
            udp.recv(2000)


def test_no_stream_is_lost_when_routers_are_killed_removed_or_rolled(lab, api, streams):
    seed = RoutedSeed(lab, api, routers=2)
    (tenant,) = started(seed, "one", replicas=2, gateways=2)
    opened = [stream for replica in tenant.replicas for stream in streams(tenant, replica)]

    def survives():
        assert all(stream.echoes(timeout=20) for stream in opened)
        tenant.wait_connected()

    for router in seed.routers:
        router.agent.kill()
    survives()
    seed.start_routers()
    survives()

    # With no word to the balancer, as when a node dies.
    busiest = max(seed.routers, key=lambda router: len(router.flows()))
    busiest.set_cable("down")
    survives()
    seed.remove_router(busiest)

    for _ in range(2):
        old = seed.routers[0]
        seed.add_router().start().wait_ready()
        assert old.agent.stop() == 0
        seed.remove_router(old)
        survives()


@pytest.mark.timeout(300 + DEAD_SECONDS)
def test_traffic_and_rekeying_need_neither_the_process_nor_the_seeds_api_server(seed, streams):
    (tenant,) = started(seed, "one")
    (router,), (replica,), (gateway,) = seed.routers, tenant.replicas, tenant.gateways
    opened = streams(tenant, replica)

    router.filter("output", f"ip daddr {seed.api.address} meta l4proto tcp reject with tcp reset")
    router.host.run("conntrack", "--flush")
    assert all(stream.echoes(timeout=20) for stream in opened), "it still knows the keys"
    assert doctor(router) == "api"

    router.agent.kill()
    handshakes, began = {replica.peers()[gateway.key].handshake}, time.monotonic()
    while time.monotonic() < began + DEAD_SECONDS:
        assert all(stream.echoes() for stream in opened)
        assert tenant.unreached() == []
        handshakes.add(replica.peers()[gateway.key].handshake)
        time.sleep(5)
    assert len(handshakes) > DEAD_SECONDS // 130

    time.sleep(1)  # a handshake's time has whole seconds
    peer = gateway.peers()[replica.key]
    gateway.wg("set", INTERFACE, "peer", replica.key, "remove")
    again = "endpoint", peer.endpoint, "allowed-ips", ",".join(peer.allowed), "persistent-keepalive", 25
    gateway.wg("set", INTERFACE, "peer", replica.key, *again)
    eventually(lambda: replica.peers()[gateway.key].handshake > max(handshakes), 20)
    assert all(stream.echoes(timeout=20) for stream in opened)

    # A router that cannot list the pods takes none for gone.
    assert not router.start().ready()
    consistently(lambda: opened[0].echoes())
    assert not router.agent.ready()


def test_a_new_key_is_learned_before_the_pod_shows_it_and_a_dead_replica_starves_no_other(seed):
    (tenant,) = started(seed, "one", replicas=3)
    *dead, live = tenant.replicas
    for replica in dead:
        replica.filter("input", "udp dport 7838 drop")
    old_key = live.key
    assert live.agent.stop() == 0
    live.host.kubeletdnat("cleanup")
    live.start().wait_ready()
    assert live.key != old_key
    eventually(lambda: tenant.unreached(*dead), 20, equals=[])

    tenant.add_gateway().start()
    eventually(lambda: tenant.answering(live), 20, equals=2)
    eventually(lambda: doctor(seed.routers[0]), 20, equals="flows")


def test_the_older_pod_keeps_a_key_and_a_flow_ends_with_its_pod(seed):
    (router,) = seed.routers
    first, second = seed.add_stand_ins(["first", "second"])
    seed.serve_stand_ins()
    time.sleep(1)  # a pod's age has whole seconds
    seed.add_pod("a-thief", "copy", [first])
    router.start().wait_ready()
    found = pods(router)
    assert [each["state"] for each in found.values()] == ["key-taken", "routed", "routed"]
    assert doctor(router) == "keys"
    assert router.agent.metrics().value("kubeletdnat_router_pods", state="key-taken") == 1

    host, port = seed.balancer.endpoint.split(":")
    for address in (first, second):
        with seed.internet.switch.host.socket(socket.AF_INET, socket.SOCK_DGRAM) as udp:
            udp.sendto(handshake_for(made_up_key(address)), (host, int(port)))
    eventually(lambda: len(router.flows()), equals=2)
    assert [each["unansweredFlows"] for each in pods(router).values()] == [0, 1, 1]

    # Another tenant's pod has that address by the time that the router looks.
    router.agent.kill()
    seed.delete_pod(*list(found)[1].split("/"))
    router.start().wait_ready()
    (flow,) = router.flows()
    assert f"src={second} " in flow
    seed.delete_pod(*list(found)[2].split("/"))
    eventually(router.flows, 3, equals=[])


def test_it_repairs_its_rules_and_doctor_names_each_fault_meanwhile(seed):
    (tenant,) = started(seed, "one")
    (router,), (replica,) = seed.routers, tenant.replicas
    host = router.host
    assert "No step is broken." in host.kubeletdnat("doctor").stdout
    assert "1 of 1 pod can be reached at UDP port 7838." in host.kubeletdnat("status").stdout
    host.dial("127.0.0.1", 7838).close()

    for step, damage in (
        ("rules", lambda: host.nft("flush ruleset\n")),
        ("forwarding", lambda: host.forward(False)),
    ):
        with router.agent.paused():
            damage()
            assert (replica.host.ask(tenant.workers[0].address), doctor(router)) == (None, step)
        eventually(tenant.unreached, PATIENCE, equals=[])
        assert router.agent.metrics().value("kubeletdnat_drift_repairs_total", step=step) == 1

    for step, hook in (("port", "input"), ("flows", "forward")):
        router.filter(hook, "meta l4proto udp drop")
        host.run("conntrack", "--flush")
        assert replica.host.ask(tenant.workers[0].address) is None
        eventually(lambda: doctor(router), 20, equals=step)
        host.nft("delete table ip lab\n")
        eventually(tenant.unreached, PATIENCE, equals=[])
    eventually(lambda: doctor(router), equals=None)

    second = host.kubeletdnat("router", *router.flags, "--metrics-address=0", check=False)
    assert (second.returncode, "cannot listen on UDP 7838" in second.stderr) == (2, True)
    assert router.agent.stop() == 0
    assert doctor(router) == "port"
    host.kubeletdnat("cleanup")
    assert host.netfilter() == {}


def test_a_router_that_reaches_no_pod_is_not_ready_and_hanging_pods_hold_up_no_new_one(seed):
    (router,), crowd = seed.routers, seed.add_stand_ins(["crowd"] * 140)
    seed.serve_stand_ins(hanging=crowd)
    router.start().process.wait_for_output("every question times out")
    consistently(lambda: not router.agent.ready())
    seed.add_stand_ins(["new"])
    router.agent.wait_ready()
    assert router.agent.metrics().value("kubeletdnat_router_pods", state="routed") == 1


def test_a_released_gateway_finds_its_replicas(seed):
    tenant = seed.add_tenant("one", replicas=2)
    tenant.gateways[0].host.version = OLD
    seed.start_routers()
    tenant.start()
    assert seed.routers[0].handshakes("routed") >= 2


def test_gateways_can_call_over_ipv6(lab, api):
    seed = RoutedSeed(lab, api)
    tenant, (router,) = seed.add_tenant("one"), seed.routers
    (replica,), address = tenant.replicas, seed.segment.addresses(router.number)[1]
    for nat, beyond in ((seed.balancer.host, tenant.cluster), (tenant.router, seed.segment)):
        nat.forward()
        nat.ip(f"route add {beyond.prefixes[1]}/64 via 2001:db8::{beyond.outside.rpartition('.')[2]}")
    replica.extra_flags = ["--endpoint", f"[{address}]:7838"]
    seed.start_routers()
    tenant.start()
    assert f"src={seed.segment.addresses(replica.number)[1]} " in router.host.sh(
        "conntrack -L -f ipv6 --dst-nat"
    )
    assert (doctor(router), pods(router)[f"one/{replica.name}"]["flows"] > 0) == (None, True)


def test_a_flood_stops_no_stream_keeps_no_replica_out_and_is_forgotten(seed, streams):
    crowd = seed.add_stand_ins(["crowd"] * 40)
    seed.serve_stand_ins()
    (tenant,) = started(seed, "one")
    (router,), (old,) = seed.routers, tenant.replicas
    opened, new = streams(tenant, old), tenant.add_replica()

    floods = [
        seed.flood(60, 3000, sources=50, key=made_up_key(crowd[0])),
        seed.flood(60, 3000, sources=1, source=tenant.gateways[0].host),
    ]
    new.start()
    eventually(tenant.unreached, 30, equals=[])
    assert all(stream.echoes() for stream in opened)
    for flood in floods:
        assert flood.running
        flood.kill()
    read = router.handshakes("unknown") + router.handshakes("shed")
    assert read > 100

    # Garbage and handshakes for nobody have left nothing.
    def untranslated():
        listed = router.host.sh("conntrack --dump --proto udp --dport 7838").splitlines()
        return sum("mark=0 " in line for line in listed)

    eventually(lambda: untranslated() < read / 2)
