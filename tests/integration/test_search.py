"""Gateways find every replica, whatever the balancer in front of them does."""

import re
import time

from tests.lab import consistently, eventually
from tests.lab.gateways import PORT, Gateways
from tests.lab.mesh import INTERFACE, PATIENCE


def test_two_new_gateways_find_two_replicas_behind_a_round_robin_balancer(lab, api):
    world = Gateways.of(lab, api, replicas=2, gateways=0)
    for agent in [replica.start() for replica in world.replicas]:
        agent.wait_ready()
    # One of the two orders never led an offer to the replica that it was for.
    for order in (world.replicas, world.replicas[::-1]):
        world.balancer.serve((each.address for each in order), in_turn=True)
        gateway = world.add_gateway()
        gateway.start()
        eventually(lambda one=gateway: len(one.agent.logs(msg="found a replica")), 15, equals=2)
    world.wait_connected()


def test_flows_that_move_to_another_replica_are_replaced_though_the_replies_keep_their_way(lab, api):
    world = Gateways.of(lab, api, replicas=2, gateways=1)
    world.start()
    (gateway,), (first, second) = world.gateways, world.replicas
    stream = first.host.stream(world.workers[0].address)
    (port,) = re.findall(rf"{re.escape(gateway.key)}\t\S+:(\d+)", first.wg("show", INTERFACE, "endpoints"))

    # After the balancer's own translation, so that conntrack still brings the first one's packets back.
    world.balancer.host.nft(
        "table ip lab_moved { chain move { type filter hook prerouting priority 0; "
        f"ip daddr {first.address} udp sport {port} ip daddr set {second.address}; }}; }}\n"
    )
    began = time.monotonic()
    with stream:
        assert not stream.echoes(timeout=1)
        eventually(lambda: first.host.ask(world.workers[0].address), PATIENCE, equals="worker")
    print(f"back after {time.monotonic() - began:.1f} s")
    assert world.unreached() == []


def test_an_endpoint_whose_lowest_address_is_dead_is_found_by_its_others(lab, api):
    world = Gateways.of(lab, api, replicas=2, gateways=1)
    dead = "198.51.100.2", "203.0.113.9"
    for replica in world.replicas:
        hosts = replica.host.directory / "hosts"
        hosts.write_text(
            "".join(f"{address} tunnel.example\n" for address in (*dead, world.balancer.address))
        )
        replica.host.run("mount", "-n", "--bind", hosts, "/etc/hosts")
        replica.extra_flags = ["--endpoint", f"tunnel.example:{PORT}"]
    world.start()
    (gateway,) = world.gateways
    assert {
        each["metadata"]["annotations"]["kubeletdnat.io/endpoint"] for each in world.leases().values()
    } == {f"{dead[0]}:{PORT}"}
    assert "No step is broken" in gateway.command("doctor")
    found = len(gateway.agent.logs(msg="found a replica"))
    consistently(lambda: world.unreached() == [], 2)
    assert len(gateway.agent.logs(msg="found a replica")) == found
