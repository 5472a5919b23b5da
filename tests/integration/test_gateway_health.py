"""A gateway that answers its checks and still does not work is left for one that does."""

import json

import pytest

from tests.integration.streams import is_reset
from tests.lab import KUBELET_PORT, Lab, consistently, eventually, find
from tests.lab.gateways import Gateways
from tests.lab.mesh import PATIENCE

FAILOVERS = "kubeletdnat_gateway_failovers_total"
FLAGS = "--backend", "iptables-nft"


@pytest.fixture(scope="module")
def shared_world(shared_api):
    shared_api.reset()
    with Lab() as lab:
        world = Gateways.of(lab, shared_api)
        for host in (each.host for each in world.gateways):
            tool = find("iptables-nft-restore")
            host.shim("iptables-nft-restore", f'[ ! -e {host.directory}/broken ] && exec {tool} "$@"')
        world.start(*FLAGS)
        yield world


@pytest.fixture
def world(shared_world):
    """With two gateways that work, before and after."""
    yield shared_world
    for gateway in shared_world.gateways:
        gateway.host.nft("add table ip lab\ndelete table ip lab\n")
    shared_world.wait_connected()
    eventually(lambda: shared_world.replicas[0].agent.metrics()["kubeletdnat_gateway_failing"], 30, equals=0)


def ends(world):
    (replica,) = world.replicas
    return replica, world.in_use_by(replica), world.standby_of(replica)


def test_the_checks_reach_the_kubelet_which_sees_no_connection(world):
    replica, *_ = ends(world)
    node = world.add_worker("quiet")
    node.listeners.unlisten()
    node.filter("input", f"tcp dport {KUBELET_PORT} tcp flags syn counter")
    with node.host.socket() as kubelet:
        kubelet.bind(("", KUBELET_PORT))
        kubelet.listen()
        eventually(lambda: int(node.host.nft("list table ip lab\n").split("packets ")[1].split()[0]) >= 6, 20)
        kubelet.settimeout(0.3)
        with pytest.raises(TimeoutError):
            kubelet.accept()
    node.listeners.listen()
    assert replica.agent.metrics()[FAILOVERS] == 0


def test_a_dead_node_is_no_dead_gateway(world):
    replica, gateway, _ = ends(world)
    world.workers[0].set_cable("down")
    consistently(lambda: world.in_use_by(replica) is gateway, 3)
    world.workers[0].set_cable("up")
    assert not replica.agent.logs(msg="a gateway misses what another reaches")


@pytest.mark.parametrize("verdict", ["drop", "reject"])
def test_a_gateway_that_loses_the_nodes_is_left(world, verdict):
    replica, old, new = ends(world)
    old.filter("forward", f"tcp dport {KUBELET_PORT} {verdict}")
    eventually(lambda: world.carrier(replica), equals=new)
    # The rules come first, and the metrics just after them.
    eventually(
        lambda: replica.agent.metrics().value("kubeletdnat_gateway_failing", holder=old.name), equals=1
    )
    steps = json.loads(replica.command("doctor", *FLAGS, "--output=json"))["steps"]
    (step,) = (each for each in steps if each["step"] == "gateways")
    assert (step["state"], "does not get through to the kubelet of" in step["detail"]) == ("warning", True)


def test_a_standby_that_misses_the_nodes_gives_up_its_lane_to_a_third(world):
    replica, _, standby = ends(world)
    third = world.add_gateway()
    third.filter("forward", "drop")
    third.start(*FLAGS, "--drain-timeout=5m").wait_ready()
    eventually(lambda: len(replica.allowed().get(third.known_key, ())) > 1, 20)
    eventually(lambda: len(replica.allowed()[standby.key]) > 1)
    assert third.agent.stop() == 0
    world.remove(third)


def test_a_stream_that_is_stuck_at_such_a_gateway_is_reset_and_one_that_works_is_not(world):
    replica, old, _ = ends(world)
    (node, *_), pod = world.workers, world.workers[0].pod_address
    with replica.host.stream(node.address) as stuck, replica.host.stream(pod) as working:
        old.filter("forward", f"ip daddr {node.address} drop")
        assert not stuck.echoes(timeout=0.1)
        assert is_reset(stuck, PATIENCE)
        assert working.echoes()


def test_a_frozen_gateway_is_left_once_it_lacks_a_node(world):
    replica, old, new = ends(world)
    with old.agent.process.paused():
        node = world.add_worker("newcomer")
        eventually(lambda: world.carrier(replica, node.address), PATIENCE, equals=new)


def test_a_gateway_that_cannot_repair_its_rules_is_left(world):
    replica, old, new = ends(world)
    (broken := old.host.directory / "broken").touch()
    # Only Services are lost, which no kubelet shows.
    for rule in old.host.run("iptables-nft", "-t", "nat", "-S").stdout.splitlines():
        if "NETMAP --to 10.96." in rule:
            old.host.run(find("iptables-nft"), "-t", "nat", "-D", *rule.split()[1:])
    eventually(lambda: world.in_use_by(replica), equals=new)
    eventually(world.unreached, equals=[])
    broken.unlink()
    eventually(lambda: old.agent.logs(msg="the step works again"), 20)


def test_a_gateway_that_loses_only_full_size_packets_is_left(world):
    replica, old, new = ends(world)
    old.filter("input", "udp length > 1200 drop")
    eventually(lambda: replica.agent.logs(what="a full-size packet", holder=old.name), 60)
    eventually(lambda: world.carrier(replica), equals=new)


# Late, since the losses are remembered for a while.
def test_a_gateway_that_loses_packets_is_left(world):
    replica, old, new = ends(world)
    old.filter("input", "meta l4proto udp numgen inc mod 3 0 drop")
    eventually(lambda: world.in_use_by(replica), 30, equals=new)


def test_a_gateway_that_lacks_a_remote_network_is_left(world):
    replica, old, new = ends(world)
    old.agent.kill()
    flags = [str(each).replace("10.96.0.0/12,", "") for each in old.flags]
    old.agent = old.host.sidecar(*flags, *FLAGS).wait_ready()
    eventually(lambda: world.in_use_by(replica), equals=new)
    eventually(world.unreached, equals=[])
